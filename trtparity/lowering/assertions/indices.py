"""Tests and clamps indices. In an engine, a read out of range gives zero, and such a write is undefined."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from trtparity.graph.marks import TESTED_FOR
from trtparity.graph.nodes import dtype_of, number_of, packet, value_of
from trtparity.graph.positions import from_the_start
from trtparity.graph.range_op import IN_RANGE
from trtparity.graph.views import REARRANGEMENTS
from trtparity.lowering.assertions.bounds import Bounds, as_expression
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.lowering.sizes.read_numbers import as_tensor
from trtparity.registry import Refusal

aten = torch.ops.aten

_BAGS = (aten._embedding_bag, aten._embedding_bag_forward_only)
_UNPOOLINGS = (aten.max_unpool2d, aten.max_unpool3d)
_READS = (*_BAGS, aten.embedding, aten.index, aten.index_select, aten.gather, aten.take, aten.select)
_WRITES = (
    *(aten.index_put, aten.index_copy, aten.index_add, aten.index_reduce),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
)
_INDEXING = {*_READS, *_WRITES, *_UNPOOLINGS}
_INDEX_TYPES = (torch.int32, torch.int64)


class Indexing(NamedTuple):
    """An argument of a node, whose values must be less than a size."""

    indices: Node
    size_of: Callable[[Any], Any]
    source: Any
    """The argument that `size_of` takes."""
    from_the_end: bool = False
    """Whether eager counts a negative index from the end. Otherwise it raises."""

    @property
    def size(self) -> Any:
        return self.size_of(map_arg(self.source, value_of))

    def clamped(self, indices: Any, source: Any) -> Tensor:
        size = self.size_of(source)
        indices = from_the_start(indices, size) if self.from_the_end else indices
        if is_constant(indices):  # Torch-TensorRT's clamp fails on a constant beside a number
            return indices.clamp(min=0).clamp(max=size - 1)
        return indices.clamp(0, size - 1)


def length_along(dim: int, x: Tensor) -> Any:
    return x.shape[dim] if x.dim() else 1


def takes_indices(node: Node) -> bool:
    return packet(node) in _INDEXING and (packet(node) is not aten.select or isinstance(node.args[2], Node))


def writes_to_indices(node: Node) -> bool:
    return packet(node) in _WRITES


def _indexings(node: Any) -> dict[int, Indexing]:
    """By their position among the node's arguments, or in its list of indices."""
    op, (x, second) = packet(node), node.args[:2]

    def along(dim: int, indices: Node, from_the_end: bool = False) -> Indexing:
        return Indexing(indices, functools.partial(length_along, dim), x, from_the_end)

    if op is aten.select:  # a guard tests an index that is no tensor's value
        is_read = free_unbacked_symbols(number_of(node, "index"))
        return {2: along(second, node.args[2], from_the_end=True)} if is_read else {}
    if op in (aten.index, aten.index_put):
        given = ((at, axis) for at, axis in enumerate(_axes(second)) if dtype_of(second[at]) in _INDEX_TYPES)
        found = {at: along(axis, second[at], from_the_end=True) for at, axis in given}
    elif op is aten.embedding:
        found = {1: along(0, second)}
    elif op is aten.take:
        found = {1: Indexing(second, Tensor.numel, x, from_the_end=True)}
    elif op in _BAGS:  # an empty bag may start at the very end
        found = {1: along(0, second), 2: Indexing(node.args[2], lambda ids: ids.shape[0] + 1, second)}
    elif op in _UNPOOLINGS:
        found = {1: Indexing(second, math.prod, node.args[2])}
    else:
        found = {2: along(second, node.args[2])}
    is_empty = any(statically_known_true(value_of(each.indices).numel() == 0) for each in found.values())
    return {} if is_empty else found


def _axes(indices: Any) -> Iterator[int]:
    """The first axis that each index applies to. A mask covers as many axes as it has."""
    axis = 0
    for index in indices:
        yield axis
        axis += 1 if index is None or dtype_of(index) in _INDEX_TYPES else value_of(index).dim()


def _possibly_out_of_range(node: Node, bounds: Bounds) -> dict[int, Indexing]:
    return {at: x for at, x in _indexings(node).items() if not bounds.fits(x.indices, x.size, x.from_the_end)}


def out_of_range(op: str, size: Any, from_the_end: bool = False) -> str:
    if not isinstance(size, int):
        return f"an index of {op} is out of range for its dynamic axis"
    return f"an index of {op} is out of range; it must be from {-size if from_the_end else 0} to {size - 1}"


def _behind_rearrangements(index: Any) -> Node:
    """So that the layers of a model share one test, and that test reads each index once."""
    while index.target in (*REARRANGEMENTS, aten._reshape_copy.default):
        index = index.args[0]
    base: Node = index
    return base


def assert_indices(graph: Lowering) -> None:
    """Adds an assertion for each index that may be out of range."""
    bounds, tests = Bounds(graph), dict[Any, Node]()
    for node in list(filter(takes_indices, graph.gm.graph.nodes)):
        for each in _possibly_out_of_range(node, bounds).values():
            index, size = _behind_rearrangements(each.indices), each.size
            if (key := (index, as_expression(size), each.from_the_end)) not in tests:
                try:
                    tests[key] = _test(graph, node, each._replace(indices=as_tensor(graph, node, index)))
                except Refusal:  # a number that only PyTorch can compute, so the op stays there and raises
                    continue
                message = out_of_range(_name(node), size, each.from_the_end)
                with graph.gm.graph.inserting_before(node):
                    graph.gm.graph.call_function(aten._assert_async.msg, (tests[key], message))
            tests[key].meta.setdefault(TESTED_FOR, []).append(node.name)


def _name(node: Node) -> str:
    return "embedding_bag" if packet(node) in _BAGS else str(packet(node).__name__)


def _test(graph: Lowering, node: Node, indexing: Indexing) -> Node:
    size = graph.emit(node, indexing.size_of, indexing.source)
    return graph.call(node, IN_RANGE, indexing.indices, size, indexing.from_the_end)


def clamp_write_indices(graph: Lowering) -> None:
    """Keeps writes inside their tensor: an assertion fails only afterwards, and a bare engine has none."""
    bounds = Bounds(graph)
    for node in filter(graph.converts, list(filter(writes_to_indices, graph.gm.graph.nodes))):
        for at, each in _possibly_out_of_range(node, bounds).items():
            inside = graph.emit(node, each.clamped, each.indices, each.source)
            if packet(node) is aten.index_put:
                indices: Any = node.args[1]
                node.update_arg(1, [*indices[:at], inside, *indices[at + 1 :]])
            else:
                node.update_arg(at, inside)
