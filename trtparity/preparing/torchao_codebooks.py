"""Linear layers whose weight is looked up in a codebook. torchao's own lookup does not export."""

from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.linear_subclass import take_weight
from trtparity.preparing.origins import is_from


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


def applies_to(module: torch.nn.Module) -> bool:
    return any(
        is_from(each, "torchao", "CodebookQuantizedTensor") and "scales" in vars(each)
        for each in module._parameters.values()
    )


def prepared(module: Any) -> torch.nn.Module:
    weight = take_weight(module, CodebookLinear, "a codebook weight")
    module.weight_dtype = weight.dtype
    module.register_buffer("codes", getattr(weight.codes, "get_plain", weight.codes.clone)())
    module.register_buffer("codebook", weight.codebook.clone())
    module.register_buffer("scales", weight.scales.clone())
    return module
