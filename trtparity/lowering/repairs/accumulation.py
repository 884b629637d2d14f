"""Scatters that accumulate. TensorRT's keeps one of the writes to a place, so these compare and reduce."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from trtparity._host import releases
from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.sizes import is_dynamic, largest
from trtparity.lowering.repairs.operands import wrapped
from trtparity.lowering.repairs.positions import positions
from trtparity.lowering.repairs.writes import as_rows, cropped
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

MOST_PAIRS = 2**28
"""How many pairs of elements one comparison may have. The builder need not fuse it with its reduction."""
_MOST_PARTS = 64
_REDUCTIONS: dict[str, Any] = {
    "sum": (torch.sum, torch.add),
    "prod": (torch.prod, torch.mul),
    "amax": (torch.amax, torch.maximum),
    "amin": (torch.amin, torch.minimum),
}


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduce == "amax" else math.inf
    return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max


def _reduced_into(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """For each place of `x`, the reduction of the elements of `source` that go there."""
    count = index.shape[dim]
    parts = -(-largest(count) * largest(x.numel()) // MOST_PAIRS)
    if parts > (1 if is_dynamic(count) else _MOST_PARTS):
        raise Refusal("TensorRT's scatter cannot accumulate, and this one is too large to compare all pairs")
    length = -(-count // parts) if parts > 1 else None
    pairs = (
        zip(index.split(length, dim), source.split(length, dim), strict=True) if length else [(index, source)]
    )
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
def scatter_by_comparing(
    node: Node,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    """Torch-TensorRT unrolls it over the example's length, and rounds a mean."""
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
    new = _REDUCTIONS[kind][1](old, new) if include_self else new
    if reduce == "mean" or not include_self:
        counts = _reduced_into(old, dim, index, (index >= 0).float(), "sum").to(wide)
        if reduce == "mean":
            mode = None if x.is_floating_point() else "floor"
            new = new.div((counts + int(include_self)).clamp(min=1), rounding_mode=mode)
        new = new if include_self else torch.where(counts > 0, new, old)
    for axis in range(whole.dim()):  # the index may be shorter than `x` on the other axes
        if not statically_known_true(shape[axis] == whole.shape[axis]):
            shape[axis] = whole.shape[axis]
            new = torch.slice_scatter(cropped(whole, shape), new, axis - whole.dim(), 0, new.shape[axis])
    return wrapped(new.reshape(x.shape), x.dtype)


def _masks(node: Node) -> list[Node]:
    indices: Any = node.args[1]
    return [each for each in indices if dtype_of(each) == torch.bool]


def _accumulates(node: Node) -> bool:
    return bool(argument(node, "accumulate")) and not _masks(node)


# Older releases accept such a node, and add only one of the writes to a place.
@node_repair(aten.index_put.default, when=lambda node: _accumulates(node) and releases.is_before(2, 14))
@node_repair(aten.index_put.default, when=_accumulates, scope="unconverted")
def add_rows(node: Node, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """Torch-TensorRT accumulates only with a plugin, which TensorRT-RTX lacks."""
    matrix, rows, values, restored = as_rows(x, indices, values)
    rows = rows.reshape([-1, *[1] * (matrix.dim() - 1)]).expand(values.shape)
    return restored(matrix.scatter_add(0, rows, values))


def _fills_one_mask(node: Node) -> bool:
    indices: Any = node.args[1]
    is_alone = len(_masks(node)) == len(list(filter(None, indices))) == 1
    return is_alone and not free_unbacked_symbols(value_of(node.args[2]))


@node_repair(aten.index_put.default, when=_fills_one_mask, scope="unconverted")
def fill_by_mask(
    node: Node, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    """Torch-TensorRT lists the mask's positions, which TensorRT-RTX cannot."""
    first, mask = next((axis, each) for axis, each in enumerate(indices) if each is not None)
    rank = x.dim() - mask.dim() + 1
    values = values.reshape([*[1] * rank, *values.shape][-rank:]).to(x.dtype)
    before, count, after = values.shape[:first], values.shape[first], values.shape[first + 1 :]
    if statically_known_true(count == 0):
        return x
    if statically_known_true(count == 1):
        values = values.reshape([*before, *[1] * mask.dim(), *after])
    else:  # the nth place that is set gets the nth value
        values = values.index_select(first, (mask.flatten().cumsum(0) - 1).clamp(min=0))
        values = values.reshape([*before, *mask.shape, *after])
    return torch.where(mask[(..., *[None] * len(after))], x + values if accumulate else values, x)
