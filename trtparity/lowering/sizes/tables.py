"""A float that Python computes from sizes, as a table of its value at each size. TensorRT has no float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.graph.nodes import is_number
from trtparity.graph.sizes import formula, least_size, size_range
from trtparity.lowering.rewriter.context import Lowering

_MAX_ENTRIES = 2**17 + 1


def from_a_table(graph: Lowering, number: Node) -> Node | None:
    """The number as a 0-d fp32 tensor. None if its sizes have too many values."""
    # `h * w` has fewer values than its two sizes have pairs, and `n` fewer than `n` and `n + 1` do.
    for is_known in (_is_whole, _is_read_from_a_shape):
        sizes = _sources(number, is_known)
        ranges = [_values(each) for each in sizes.values()]
        if all(ranges) and math.prod(map(len, ranges)) <= _MAX_ENTRIES:
            values = [_entry(number, dict(zip(sizes, x, strict=True))) for x in itertools.product(*ranges)]
            table = torch.tensor(values, dtype=torch.float64, device="cpu").float()
            return graph.emit(number, _look_up, table, ranges, *sizes.values())
    return None


def _is_whole(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.SymInt) or _is_read_from_a_shape(node)


def _is_read_from_a_shape(node: Node) -> bool:
    """True also for an integer argument of the model."""
    return node.op != "call_function" or not all(map(is_number, node.all_input_nodes))


def _formula(node: Node) -> Any:
    return formula(node.meta["val"])


def _sources(node: Node, is_known: Callable[[Node], bool]) -> dict[Any, Node]:
    if is_known(node):
        return {_formula(node): node}
    return {key: x for each in node.all_input_nodes for key, x in _sources(each, is_known).items()}


def _values(size: Node) -> range:
    """All values of the size. Empty if it has no maximum, or may be negative."""
    value = size.meta["val"]
    if not isinstance(value, torch.SymInt) or not formula(value).is_nonnegative:
        return range(0)
    most = size_range(value)[1]
    return range(0) if most is None else range(least_size(value, 0), most + 1)


def _entry(number: Node, sizes: dict[Any, int]) -> float:
    """Runs the model's own operations, since PyTorch's formula reorders them and so rounds differently."""

    def compute(node: Node) -> Any:
        if isinstance(node.meta["val"], torch.SymInt) and _formula(node) in sizes:
            return sizes[_formula(node)]
        step: Any = node.target
        return step(*map_arg(node.args, compute))

    try:
        return float(compute(number))
    except (ArithmeticError, TypeError, ValueError):  # the model has no result at this size
        return math.nan


def _look_up(table: Tensor, ranges: Sequence[range], *sizes: Any) -> Tensor:
    place: Any = 0
    for size, values in zip(sizes, ranges, strict=True):
        place = place * len(values) + (size - values.start)
    return table.index_select(0, torch.zeros(1, dtype=torch.int64) + place).reshape(())
