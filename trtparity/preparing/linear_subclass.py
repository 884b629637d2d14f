"""Turns an `nn.Linear` with one of torchao's weights into a layer that decodes that weight itself."""

from typing import Any

import torch


def take_weight(module: torch.nn.Module, new_class: type[torch.nn.Linear], kind: str) -> Any:
    """Changes the module's class in place, which keeps its hooks, and returns the weight that it had."""
    if type(module).forward is not torch.nn.Linear.forward:
        raise ValueError(
            f"a {type(module).__name__} has {kind}, and only nn.Linear's use of one is known; "
            "leave it out of quantize_ with a filter_fn"
        )
    vars(module).pop("extra_repr", None)  # torchao's version reads the weight, which is removed
    module.__class__ = new_class
    return module._parameters.pop("weight")
