"""Judges the floats of one node, whose inputs are known exactly.

A value may be off by its dtype's tolerance, plus what eager's own result moves when the node's inputs move by
their rounding. That follows the terms of each sum, and so ignores large values that the value never met.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.running.source import Compute
from trtparity.checking.verdict.bias import STEADY_SHARE, find_bias
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    gap,
    locate,
    precision_of,
    tolerance_rule,
    tolerated,
    widened,
)
from trtparity.checking.verdict.rounding import is_step_function, moved
from trtparity.checking.verdict.shadow import Segment
from trtparity.graph.layers import layer_kind
from trtparity.graph.nodes import packet
from trtparity.graph.views import VIEWS
from trtparity.report import Difference

aten = torch.ops.aten

_MOVES = {**TOLERANCES, torch.float32: 2e-5, torch.float64: 2e-5}
"""The largest share by which an input is moved."""
_MOST_RERUNS = 24
_ROUNDED_ONCE = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.abs, aten.sqrt, aten.reciprocal, aten.relu),
    *(aten.exp, aten.log, aten.sin, aten.cos, aten.tan, aten.tanh, aten.sigmoid, aten.erf),
    *(aten.ceil, aten.floor, aten.round, aten.sign, aten.trunc, aten._to_copy),
}
"""On tensors of one type, each is a single layer, and so has no excuse for more than the tolerance."""


class Reruns:
    """Eager's results for a segment, with its values moved."""

    def __init__(self, segment: Segment, compute: Compute, noise: Mapping[Node, float], constant: set[Node]):
        self._segment, self._compute, self._noise = segment, compute, noise
        self._generator = torch.Generator().manual_seed(0)
        floats = {node: value for node, value in segment.given.items() if precision_of(value)}
        has_layer = any(map(layer_kind, segment.steps))
        # Moving a layer's input moves every term of its sums, so its large weight can stay.
        is_fed = has_layer and not constant.issuperset(segment.given)
        self._movable = {n: x for n, x in floats.items() if not (is_fed and n in constant and x.dim() > 1)}
        self.sums_products = has_layer
        self.own_noise = noise.get(segment.steps[-1], 0.0) if segment.steps[-1].target not in VIEWS else 0.0

    def is_rounded_once(self) -> bool:
        node, given = self._segment.steps[-1], self._segment.given
        if len(self._segment.steps) > 1 or packet(node) not in _ROUNDED_ONCE:
            return False
        types = {
            getattr(given[each], "dtype", None) if isinstance(each, Node) else None for each in node.args
        }
        is_plain = not {"alpha", "rounding_mode"} & node.kwargs.keys()
        return is_plain and len(types) == 1 and types <= TOLERANCES.keys() - {torch.float64}

    def precision(self, wanted: Tensor) -> torch.dtype:
        """The coarsest type that the segment rounds to. Mostly, that is its one node's."""
        computed = (each for each in self._segment.steps if each.target not in VIEWS)
        types = [precision_of(wanted), *(precision_of(each.meta.get("val")) for each in computed)]
        return max(filter(None, types), key=TOLERANCES.__getitem__)

    def _moves(self, wanted: Tensor, changed: dict[Node, Any], compute: Compute) -> Tensor:
        with suppress(RuntimeError, IndexError):  # moved values may index or assert differently
            if (result := widened(self._segment.run(compute, changed))).shape == wanted.shape:
                return (result - wanted).abs_().nan_to_num_(0, 0, 0)
        return torch.zeros_like(wanted)

    def _moved(self, node: Node, value: Any) -> Any:
        precision = precision_of(value)
        return (
            moved(value, _MOVES[precision], self._noise.get(node, 0), self._generator) if precision else value
        )

    def at_random(self, wanted: Tensor) -> Iterator[Tensor]:
        """How far each value moves, in one rerun after another."""
        last = self._segment.steps[-1]

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            value = self._compute(node, args, kwargs)
            return value if node is last or node.target in VIEWS else self._moved(node, value)

        for _ in range(_MOST_RERUNS):
            changed = {node: self._moved(node, value) for node, value in self._movable.items()}
            moves = self._moves(wanted, changed, compute)
            if is_step_function(last):  # its inputs are exact, so a jump, which goes one way only, is a fault
                opposite = {node: value + (value - changed[node]) for node, value in self._movable.items()}
                moves = moves.minimum(self._moves(wanted, opposite, self._compute))
            yield moves

    def steady_sizes(self, wanted: Tensor) -> Tensor:
        """Each value's magnitude or, where inputs cancel, most of the largest part that one has in it."""
        sizes = wanted.abs()
        for node, value in self._movable.items():
            share = _MOVES[value.dtype.to_real()]
            part = self._moves(wanted, {node: value * (1 + share)}, self._compute) / share
            sizes = sizes.maximum(part * 2 / 3)
        return sizes


def _typical(wanted: Tensor) -> Tensor:
    """In a matmul, a value's terms are about as large as the smaller of its row and its column."""
    sizes = torch.atleast_2d(wanted.abs().nan_to_num_(0, 0, 0)).flatten(0, -2)
    return torch.minimum(sizes.mean(0, keepdim=True), sizes.mean(1, keepdim=True)).reshape(wanted.shape)


def compare_floats(where: str, got: Tensor, wanted: Tensor, reruns: Reruns) -> Difference | None:
    precision = reruns.precision(wanted)
    got, wanted = widened(got), widened(wanted)
    apart, own = gap(got, wanted), tolerated(wanted, precision).add_(reruns.own_noise)

    def is_plainly_right(allowed: Tensor) -> bool:
        share = float((apart / allowed).max()) if apart.numel() else 0.0
        return share <= STEADY_SHARE or (share <= 1 and not find_bias(got, wanted, allowed, precision))

    # The estimate for a matmul only spares the reruns, each of which costs as much as the layer.
    if is_plainly_right(
        own.add(_typical(wanted), alpha=_MOVES[precision] / 2) if reruns.sums_products else own
    ):
        return None
    allowed, sizes = own, wanted.abs()
    if not reruns.is_rounded_once():
        for moves in reruns.at_random(wanted):
            if is_plainly_right(allowed := allowed.maximum(own + moves)):
                return None
        sizes = reruns.steady_sizes(wanted)
    if difference := locate(where, tolerance_rule(precision), got, wanted, apart > allowed):
        return difference
    bias = find_bias(got, wanted, allowed, precision, sizes)
    return bias and locate(where, bias.rule, got, wanted, bias.elements)
