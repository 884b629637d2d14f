"""Linear layers whose weight is looked up in a codebook. torchao's own lookup does not export."""

from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.linear_subclass import take_weight


class CodebookLinear(torch.nn.Linear):
    codes: Tensor
    codebook: Tensor
    """A block of the weight for each code."""
    scales: Tensor
    weight_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        blocks = self.codebook[self.codes.int()].permute(0, 2, 1, 3)
        scaled = blocks.reshape(self.out_features, self.scales.shape[-2], -1) * self.scales
        return scaled.reshape(self.out_features, self.in_features).to(self.weight_dtype)


def weights_of(module: torch.nn.Module) -> list[Any]:
    """By name, so that torchao is not imported."""
    named = (each for each in module._parameters.values() if type(each).__name__ == "CodebookQuantizedTensor")
    return [each for each in named if "scales" in vars(each)]


def applies_to(module: torch.nn.Module) -> bool:
    return bool(weights_of(module))


def prepared(module: Any) -> torch.nn.Module:
    weight = take_weight(module, CodebookLinear, "a codebook weight")
    module.weight_dtype = weight.dtype
    module.register_buffer("codes", getattr(weight.codes, "get_plain", weight.codes.clone)())
    module.register_buffer("codebook", weight.codebook.clone())
    module.register_buffer("scales", weight.scales.clone())
    return module
