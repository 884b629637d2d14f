"""Which ops have one exact answer, and small inputs on which a wrong element of theirs shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.marks import REWRITTEN
from trtparity.graph.nodes import arguments_of, dtype_of, is_integral, is_pointwise, packet, schema, value_of
from trtparity.graph.sizes import Point, shape_at

aten = torch.ops.aten

_MOVES = {
    *(aten._to_copy, aten.clone, aten.copy, aten.cat, aten.flip, aten.roll, aten.repeat, aten.tile),
    *(aten._reshape_copy, aten._unsafe_view, aten.pixel_shuffle, aten.pixel_unshuffle, aten.tril, aten.triu),
    *(aten.constant_pad_nd, aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
    *(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, aten.where, aten.masked_fill),
    *(aten.embedding, aten.gather, aten.index, aten.index_select, aten.index_copy, aten.index_put),
    *(aten.scatter, aten.select_scatter, aten.slice_scatter, aten.full, aten.full_like),
}
_WITHOUT_ROUNDING = {aten.floor, aten.ceil, aten.trunc, aten.abs, aten.neg, aten.amax, aten.amin}
_ON_INTEGERS = {aten.arange, aten.sum, aten.any}
_RANKINGS = {aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort}
_WITHOUT_TIES = (torch.int32, torch.int64, torch.float32)
"""A sample in any other type repeats values, among which a ranking's indices are open."""
_WRITES = {aten.index_copy, aten.index_put, aten.scatter}
_TELLING, _MOST_DRAWS = 12, 4


class NoSample(Exception):
    """No inputs of these sizes have one right result."""


def is_exact(node: Node) -> bool:
    """An integer `pow` is not: whether it has an answer depends on its operands' signs."""
    if packet(node) in _MOVES or packet(node) in _WITHOUT_ROUNDING:
        return True
    if packet(node) in _RANKINGS and not is_pointwise(node):
        return dtype_of(node.args[0]) in _WITHOUT_TIES and arguments_of(node).get("sorted", True)
    if any(each.alias_info for each in schema(node).returns):
        return packet(node) is not aten.as_strided  # which reads the storage, and not the tensor
    results = pytree.tree_leaves(node.meta["val"])
    is_whole = all(is_integral(getattr(each, "dtype", None)) for each in results)
    return is_whole and packet(node) is not aten.pow and (is_pointwise(node) or packet(node) in _ON_INTEGERS)


def draws(node: Node, point: Point) -> int:
    """How many samples it takes for a tiny pointwise op to meet the values that matter."""
    if not _computes(node):
        return 1
    count = math.prod(shape_at(value_of(node), point))
    return min(_MOST_DRAWS, -(-_TELLING // max(count, 1)))


def sample(node: Node, operand: Node, point: Point, generator: torch.Generator, draw: int) -> torch.Tensor:
    shape, dtype = shape_at(value_of(operand), point), value_of(operand).dtype
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if (indexed := _indexed_axis(node, operand)) is not None:
        table, axis = indexed
        length = shape_at(value_of(table), point)[axis]
        return _indices(node, shape, axis, length, generator).to(dtype)
    if _computes(node):
        return _with_ties(node, operand, shape, draw)
    if dtype.is_floating_point and packet(node) not in _RANKINGS:
        return (8 * torch.randn(shape, generator=generator)).to(dtype)
    distinct = torch.randperm(math.prod(shape), generator=generator).reshape(shape) - 2
    if dtype.is_floating_point:
        return (distinct / 4).to(dtype)
    is_a_cast = packet(node) in (aten._to_copy, aten.copy)
    is_large = distinct % 2 if is_a_cast or packet(node) in _ON_INTEGERS else 1
    is_wide = dtype == dtype_of(node) == torch.int64 and REWRITTEN not in node.meta
    return (distinct + 2 ** (40 if is_wide else 24) * is_large).to(dtype)  # past what int32 or fp32 holds


def _computes(node: Node) -> bool:
    return packet(node) not in _MOVES and is_pointwise(node)


def _with_ties(node: Node, operand: Node, shape: Sequence[int], draw: int) -> torch.Tensor:
    """The operands are equal in every other place, and meet each other's values in the rest."""
    values, count = _telling_values(node, value_of(operand).dtype), math.prod(shape)
    places = torch.arange(count) + draw * count
    tensors = [each for each in node.all_input_nodes if torch.is_tensor(each.meta["val"])]
    if len(tensors) > 1:
        places = places // 2 + tensors.index(operand) * (places % 2) * (1 + places // (2 * len(values)))
    return values[places % len(values)].reshape(shape)


def _telling_values(node: Node, dtype: torch.dtype) -> torch.Tensor:
    """The node's own numbers first. A node of ours may count on small positive integers, or on no NaN."""
    is_open = REWRITTEN not in node.meta and "shift" not in str(node.target)
    numbers = [x for x in node.args if isinstance(x, int | float) and abs(x) < 2**31 - 1]
    if dtype.is_floating_point:
        odd = [math.nan, *(-x for x in numbers), math.inf, 2049.0] if is_open else []
        return torch.tensor([*numbers, -1.5, *odd, 0, 2, 0.5, -2, 1, -0.5, 1.5, -1], dtype=dtype)
    if not is_open:
        return torch.tensor([3, 1, 7, 4, 2, 6, 5], dtype=dtype)
    own = [int(x) + step for x in numbers for step in (0, 1, -1)]
    wide = [2**24 + 1, 2**24, *([2**31 + 5, -(2**40) - 3] if dtype == torch.int64 else [])]
    values = [*own, *wide, -3, *(-x for x in own[:1]), 40001, 1, 7, -4, 2, -6, 5, -1]
    may_divide = len(node.all_input_nodes) > 1
    return torch.tensor([x for x in values if x or not may_divide], dtype=dtype)


def _indexed_axis(node: Node, operand: Node) -> tuple[Node, int] | None:
    given = arguments_of(node)
    if packet(node) is aten.embedding:
        return (given["weight"], 0) if operand is given["indices"] else None
    if operand in given.get("indices", ()):
        return given["self"], given["indices"].index(operand)
    return (given["self"], given["dim"]) if operand is given.get("index") else None


def _indices(node: Node, shape: Sequence[int], axis: int, length: int, generator: torch.Generator) -> Any:
    if not length:
        raise NoSample
    if packet(node) not in _WRITES:
        indices = torch.randint(length, shape, generator=generator)
        indices.view(-1)[:1] = length - 1
        if packet(node) is aten.index and REWRITTEN not in node.meta:
            indices.view(-1)[1::2] -= length
        return indices
    # Two writes to one place have no order.
    if packet(node) is aten.scatter and shape and shape[axis] <= length:
        every = [*shape]
        every[axis] = length
        return torch.rand(every, generator=generator).argsort(axis).narrow(axis, 0, shape[axis])
    if math.prod(shape) > length:
        raise NoSample
    return torch.randperm(length, generator=generator)[: math.prod(shape)].reshape(shape)
