"""The least and the greatest value that an integer tensor can hold, as formulas of the dynamic sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch
from sympy import oo
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from trtparity.graph.nodes import argument, dtype_of, maker_of, packet, value_of
from trtparity.graph.sizes import called_range
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

_KEEP_VALUES = (aten._to_copy, aten.repeat, aten.flip, aten.split_with_sizes, aten.amax, aten.amin)
_GATHERS = (aten.index, aten.index_select, aten.gather, aten.embedding)
_VALUES_AND_INDICES = (aten.topk, aten.sort, aten.max, aten.min, aten.cummax, aten.cummin)
_MAX_DEPTH = 50
"""How many nodes upstream are followed. An unrolled loop would exhaust Python's stack."""


class Interval(NamedTuple):
    """Both ends are included."""

    low: Any = -oo
    high: Any = oo


def as_expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Bounds:
    """Trusts the ranges of the inputs' sizes, which an engine's profile holds, and no assertion."""

    def __init__(self, graph: Lowering) -> None:
        self._graph, self._known = graph, dict[Node, Interval]()

    def fits(self, index: Any, size: Any, from_the_end: bool = False) -> bool:
        """Whether every index is sure to lie on an axis of that size."""
        (low, high), size = self.of(index), as_expression(size)
        return self.is_at_most(-size if from_the_end else 0, low) and self.is_at_most(high, size - 1)

    def is_at_most(self, a: Any, b: Any) -> bool:
        if a in (-oo, oo) or b in (-oo, oo):
            return bool(a == -oo or b == oo)
        gap = sympy.expand(b - a)
        return bool(bound_sympy(gap, {each: self._range(each) for each in gap.free_symbols}).lower >= 0)

    def _range(self, symbol: Any) -> Any:
        sizes: Any = self._graph.fake_mode.shape_env
        if free_unbacked_symbols(symbol):
            return ValueRanges.unknown_int()
        return called_range(sizes.var_to_range[symbol])

    def of(self, x: Any, depth: int = 0) -> Interval:
        """The interval of a node or a number."""
        value = x.meta.get("val") if isinstance(x, Node) else x
        if isinstance(value, int | torch.SymInt):
            return Interval(as_expression(value), as_expression(value))
        if dtype_of(x) == torch.bool:
            return Interval(sympy.S.Zero, sympy.S.One)
        if dtype_of(x) not in (torch.int32, torch.int64) or depth > _MAX_DEPTH:
            return Interval()
        if x not in self._known:
            is_constant = self._graph.constants.is_known(x)
            self._known[x] = self._of_constant(x) if is_constant else self._of_op(x, depth + 1)
        return self._known[x]

    def _of_constant(self, node: Node) -> Interval:
        values = self._graph.constants.value(node)
        return (
            Interval(*(as_expression(int(end)) for end in values.aminmax())) if values.numel() else Interval()
        )

    def _of_op(self, node: Any, depth: int) -> Interval:
        maker, of = maker_of(node), functools.partial(self.of, depth=depth)
        op, args = packet(maker), maker.args
        is_picked = node is not maker and op in _VALUES_AND_INDICES
        if op in (aten.argmax, aten.argmin) or (is_picked and node.args[1] == 1):
            x, dim = value_of(args[0]), argument(maker, "dim")
            size = x.numel() if dim is None or not x.dim() else x.shape[dim]
            return Interval(sympy.S.Zero, as_expression(size) - 1)
        if is_picked or op in _KEEP_VALUES or node.target in (*VIEWS, aten._reshape_copy.default):
            return of(args[0])
        if op in _GATHERS:  # an engine reads zero for an index that is out of range
            return self._union([of(args[0]), of(0)])
        if op is aten.cat:
            return self._union(map(of, args[0]))
        if node.target is aten.where.self:
            return self._union(map(of, args[1:]))
        if op in (aten.full, aten.full_like):
            return of(args[1])
        if node.target is aten.arange.start_step and self.is_at_most(1, of(argument(node, "step")).low):
            return Interval(of(args[0]).low, of(args[1]).high - 1)
        if op in (aten.clamp, aten.clamp_min, aten.maximum):
            least = argument(node, "min") if op is aten.clamp else args[1]
            most = argument(node, "max") if op is aten.clamp else None
            raised = of(args[0]) if least is None else self._maximum(of(args[0]), of(least))
            return raised if most is None else self._minimum(raised, of(most))
        if op in (aten.clamp_max, aten.minimum):
            return self._minimum(of(args[0]), of(args[1]))
        return self._of_arithmetic(node, *map(of, args)) if len(args) == 2 else Interval()

    def _of_arithmetic(self, node: Node, a: Interval, b: Interval) -> Interval:
        op, is_floored = packet(node), node.kwargs.get("rounding_mode") == "floor"
        if op in (aten.add, aten.sub) and node.kwargs.get("alpha", 1) == 1:
            b = _negated(b) if op is aten.sub else b
            return Interval(a.low + b.low, a.high + b.high)
        if not self.is_at_most(1, b.low) or b.high == oo:
            return Interval()
        if op is aten.remainder:
            return Interval(sympy.S.Zero, b.high - 1)
        if not self.is_at_most(0, a.low) or a.high == oo:
            return Interval()
        if op is aten.fmod:
            return Interval(sympy.S.Zero, b.high - 1)
        if op is aten.mul:
            return Interval(*map(operator.mul, a, b))
        if (op is aten.floor_divide or is_floored) and b.low.is_Integer:
            # With this form, the greatest of `arange(k * n) // k` is n - 1.
            whole = sympy.expand((a.high + 1) / b.low)
            return Interval(sympy.S.Zero, whole - 1 if whole.is_integer else a.high)
        return Interval()

    def _least(self, a: Any, b: Any, otherwise: Any) -> Any:
        if self.is_at_most(a, b):
            return a
        return b if self.is_at_most(b, a) else otherwise

    def _minimum(self, a: Interval, b: Interval) -> Interval:
        return Interval(self._least(a.low, b.low, -oo), self._least(a.high, b.high, b.high))

    def _maximum(self, a: Interval, b: Interval) -> Interval:
        return _negated(self._minimum(_negated(a), _negated(b)))

    def _union(self, intervals: Iterable[Interval]) -> Interval:
        return functools.reduce(
            lambda a, b: Interval(self._minimum(a, b).low, self._maximum(a, b).high), intervals
        )


def _negated(interval: Interval) -> Interval:
    return Interval(-interval.high, -interval.low)
