"""Which ops have one exact answer, and small inputs on which a wrong element of theirs shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.marks import REWRITTEN
from trtparity.graph.nodes import arguments_of, is_integral, is_pointwise, packet, schema, value_of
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
_ON_INTEGERS = {aten.arange, aten.sum, aten.amax, aten.amin, aten.any}
_WRITES = {aten.index_copy, aten.index_put, aten.scatter}


class NoSample(Exception):
    """No inputs of these sizes have one right result."""


def is_exact(node: Node) -> bool:
    """An integer `pow` is not: whether it has an answer depends on its operands' signs."""
    if packet(node) in _MOVES:
        return True
    if any(each.alias_info for each in schema(node).returns):
        return packet(node) is not aten.as_strided  # which reads the storage, and not the tensor
    results = pytree.tree_leaves(node.meta["val"])
    is_whole = all(is_integral(getattr(each, "dtype", None)) for each in results)
    return is_whole and packet(node) is not aten.pow and (is_pointwise(node) or packet(node) in _ON_INTEGERS)


def sample(node: Node, operand: Node, point: Point, generator: torch.Generator) -> torch.Tensor:
    shape, dtype = shape_at(value_of(operand), point), value_of(operand).dtype
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if (indexed := _indexed_axis(node, operand)) is not None:
        table, axis = indexed
        length = shape_at(value_of(table), point)[axis]
        return _indices(node, shape, axis, length, generator).to(dtype)
    if packet(node) not in _MOVES and is_pointwise(node):
        return _with_ties(shape, dtype, REWRITTEN not in node.meta, generator)
    if dtype.is_floating_point:
        return (8 * torch.randn(shape, generator=generator)).to(dtype)
    distinct = torch.randperm(math.prod(shape), generator=generator).reshape(shape) - 2
    is_moved = packet(node) not in (aten._to_copy, aten.copy, *_ON_INTEGERS)
    return (distinct + 2**24 * is_moved).to(dtype)  # past the whole numbers that fp32 holds


def _with_ties(shape: Sequence[int], dtype: torch.dtype, is_signed: bool, generator: torch.Generator) -> Any:
    """Integers are not 0, and positive in a node of our own, which may count on that."""
    if dtype.is_floating_point:
        return (torch.randint(-4, 5, shape, generator=generator) / 2).to(dtype)
    signs = 1 - 2 * torch.randint(2 if is_signed else 1, shape, generator=generator)
    return (signs * torch.randint(1, 8, shape, generator=generator)).to(dtype)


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
        return torch.randint(length, shape, generator=generator)
    # Two writes to one place have no order.
    if packet(node) is aten.scatter and shape and shape[axis] <= length:
        every = [*shape]
        every[axis] = length
        return torch.rand(every, generator=generator).argsort(axis).narrow(axis, 0, shape[axis])
    if math.prod(shape) > length:
        raise NoSample
    return torch.randperm(length, generator=generator)[: math.prod(shape)].reshape(shape)
