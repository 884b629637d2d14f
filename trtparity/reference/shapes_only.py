"""Runs a network for its shapes: tensors of data are on the meta device, and tensors of sizes stay real."""

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_ELEMENTS = 2**16
"""A tensor that the network makes from sizes alone, such as a mask, has no data beyond this."""


class ShapesOnly(TorchDispatchMode):
    """Enter it around `Evaluator.run`. A layer that must read its data, as a gather does, raises."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if op.overloadpacket is torch.ops.aten.arange and max(args) > _MOST_ELEMENTS:
            kwargs = {**kwargs, "device": torch.device("meta")}
        elif any(each.is_meta for each in tensors) or _may_be_large(op, tensors):
            args, kwargs = pytree.tree_map_only(torch.Tensor, _without_data, (args, kwargs))
        return op(*args, **kwargs)


def _may_be_large(op: Any, tensors: list[torch.Tensor]) -> bool:
    if torch.Tag.pointwise in op.tags:
        return math.prod(torch.broadcast_shapes(*(each.shape for each in tensors))) > _MOST_ELEMENTS
    return any(each.numel() > _MOST_ELEMENTS for each in tensors)


def _without_data(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_meta else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
