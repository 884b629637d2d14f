"""`scatter`, `scatter_add` and `scatter_reduce`.

TensorRT's scatter keeps one of the writes to a place, so those that accumulate compare and reduce.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import dtype_of, value_of
from trtparity.graph.positions import positions
from trtparity.graph.sizes import is_dynamic, largest
from trtparity.lowering.repairs.operands import cropped, wrapped
from trtparity.lowering.repairs.shared import (
    MOST_PAIRS,
    has_a_0d_operand,
    unsqueeze_0d_operands,
    write_int8_in_int32,
    writes_an_int8_constant,
    writes_more_than_its_axis_holds,
)
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_MOST_PARTS = 64
_REDUCTIONS: dict[str, Any] = {
    "sum": (torch.sum, torch.add),
    "prod": (torch.prod, torch.mul),
    "amax": (torch.amax, torch.maximum),
    "amin": (torch.amin, torch.minimum),
}


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("sum", "prod"):
        return 1 if reduce == "prod" else 0
    if dtype.is_floating_point:
        return -math.inf if reduce == "amax" else math.inf
    return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max


def _reduced_into(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """For each place of `x`, the reduction of the elements of `source` that go there."""
    count = index.shape[dim]
    parts = -(-largest(count) * largest(x.numel()) // MOST_PAIRS)
    if parts > (1 if is_dynamic(count) else _MOST_PARTS):
        raise Refusal("TensorRT's scatter cannot accumulate, and this one is too large to compare all pairs")
    pairs = [(index, source)]
    if parts > 1:
        length = -(-count // parts)
        pairs = list(zip(index.split(length, dim), source.split(length, dim), strict=True))
    along, combine = _REDUCTIONS[reduce]
    neutral = torch.full(
        [1] * (x.dim() + 1), _neutral(reduce, source.dtype), dtype=source.dtype, device=x.device
    )
    places, result = positions(x, dim).unsqueeze(dim + 1), None
    for where, what in pairs:
        part = along(torch.where(where.unsqueeze(dim) == places, what.unsqueeze(dim), neutral), dim + 1)
        result = part if result is None else combine(result, part)
    assert result is not None
    return result


@node_repair(
    aten.scatter_add.default,
    aten.scatter_reduce.two,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    scope="unconverted",
)
def scatter_reduce_as_comparisons(
    node: Node,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    """Torch-TensorRT unrolls a reducing scatter over the example input's length, and rounds a mean."""
    if statically_known_true(index.numel() == 0):
        return x
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    wide = torch.float32 if x.is_floating_point() else torch.int64
    if not isinstance(source, Tensor):
        source = torch.full([1] * index.dim(), source, dtype=wide, device=x.device).expand(index.shape)
    whole, index, source = torch.atleast_1d(x.to(wide), index, source.to(wide))
    dim %= whole.dim()
    shape = [size if axis == dim else index.shape[axis] for axis, size in enumerate(whole.shape)]
    old, kind = cropped(whole, shape), "sum" if reduce == "mean" else reduce
    new = _reduced_into(old, dim, index, cropped(source, index.shape), kind)
    if include_self:
        new = _REDUCTIONS[kind][1](old, new)
    if reduce == "mean" or not include_self:
        counts = _reduced_into(old, dim, index, (index >= 0).float(), "sum").to(wide)
        if reduce == "mean":
            mode = None if x.is_floating_point() else "floor"
            new = new.div(counts + 1 if include_self else counts.clamp(min=1), rounding_mode=mode)
        if not include_self:
            new = torch.where(counts > 0, new, old)
    for axis in range(whole.dim()):  # the index may be shorter than `x` on the other axes
        if not statically_known_true(shape[axis] == whole.shape[axis]):
            shape[axis] = whole.shape[axis]
            new = torch.slice_scatter(cropped(whole, shape), new, axis - whole.dim(), 0, new.shape[axis])
    return wrapped(new.reshape(x.shape), x.dtype)


@node_repair(aten.scatter.src, aten.scatter.value, when=writes_more_than_its_axis_holds)
def lengthen_scatter_destination(node: Node, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """The builder refuses a scatter whose index is longer than the axis that it writes to."""
    spare = list(x.shape)
    spare[dim] = index.shape[dim]
    longer = torch.cat([x, x.narrow(dim, 0, 1).expand(spare)], dim)
    return longer.scatter(dim, index, source).narrow(dim, 0, x.shape[dim])


def _scatters_another_shape(node: Node) -> bool:
    index, source = node.args[2:4]
    if not dtype_of(source):
        return True
    pairs = zip(value_of(index).shape, value_of(source).shape, strict=False)
    return any(statically_known_true(ours < theirs) for ours, theirs in pairs)


@node_repair(aten.scatter.src, aten.scatter.value, when=_scatters_another_shape)
def fit_scatter_source(node: Node, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """TensorRT's scatter needs a source tensor with the index's shape and the destination's type."""
    if not isinstance(source, Tensor):
        number = torch.zeros([1] * index.dim(), dtype=x.dtype, device=x.device)
        source = (number + source if is_dynamic(source) else number.fill_(source)).expand(index.shape)
    return x.scatter(dim, index, cropped(source, index.shape))


node_repair(aten.scatter, when=writes_an_int8_constant)(write_int8_in_int32)
node_repair(aten.scatter, when=has_a_0d_operand)(unsqueeze_0d_operands)
