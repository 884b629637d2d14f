"""Compares the floats of one node with eager in float64, on the same inputs that the node got.

A value may be off by its dtype's tolerance, or by twice eager's own error. A sum that cancels has the
rounding of its terms, so it may also be off by what it moves when its inputs move by that tolerance.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.verdict.bias import STEADY_SHARE, find_bias
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    gap,
    identical,
    is_finite,
    locate,
    precision_of,
    same,
    tolerance_rule,
    tolerated,
    typical,
    widened,
)
from trtparity.checking.verdict.rounding import FP32_NOISE, moved
from trtparity.checking.verdict.shadow import Segment
from trtparity.graph.bits import LARGE, flat_views
from trtparity.graph.layers import layer_kind
from trtparity.graph.nodes import dtype_of, is_pointwise
from trtparity.report import Difference

_MOVES = {**TOLERANCES, torch.float32: 2e-5, torch.float64: 2e-5}
"""The largest share by which an input is moved."""
_MOST_RERUNS = 24
_NEARBY, _NEARBY_RERUNS = 0.02, 12
_FLOAT64_NOISE = torch.finfo(torch.float64).eps
_MOST_SHARED_ERROR = 1e-3
"""As a share of the largest value. A larger error of eager's is a jump at a tie, and no rounding."""
_PROBE_SIZE = 256
_SLICE = 2**17
_MOST_IN_DOUBT = 1 / 4


def is_cast_or_copy(segment: Segment, wanted: Tensor) -> bool:
    """A copy is a node that returns no numbers but its operands': in eager, and when fed random ones."""
    steps, tensors = segment.computed, [x for x in segment.given.values() if isinstance(x, Tensor)]
    if len(steps) != 1:
        return not steps
    if len(tensors) == 1 and tensors[0].dtype != wanted.dtype:
        return tensors[0].is_complex() == wanted.is_complex() and identical(
            tensors[0].to(wanted.dtype), wanted
        )
    node, floats = steps[0], _floats_of(segment)
    if layer_kind(node) or "_norm" in str(node.target) or not floats:
        return False
    numbers = torch.tensor([0, *(x for x in node.args if type(x) in (int, float))], dtype=torch.float64)
    operands = [x.to(wanted.dtype) for x in (numbers, *floats.values())]
    if wanted.numel() >= LARGE and not _has_the_first_value(wanted, operands):
        return False
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=torch.float64).uniform_(-4, 4, generator=generator)

    with suppress(RuntimeError, IndexError, TypeError):
        if is_pointwise(node) and all(map(dtype_of, node.all_input_nodes)):  # so its shape does not matter
            fed = {each: random([_PROBE_SIZE]) for each in node.all_input_nodes}
            fed = {each: x if precision_of(each.meta["val"]) else x > 0 for each, x in fed.items()}
            result = segment._replace(steps=[node]).exact(fed)
        else:
            fed = {each: random(x.shape) for each, x in floats.items()}
            result = segment.exact(fed)
        return _has_only(result, [numbers, *fed.values()]) and _has_only(wanted, operands)
    return False


def _has_the_first_value(result: Tensor, sources: list[Tensor]) -> bool:
    first = widened(result[(0,) * result.dim()]).flatten()[0]
    return any((x.isnan() if first.isnan() else x == first).any() for x in map(widened, sources))


def _has_only(result: Tensor, sources: list[Tensor]) -> bool:
    if not _has_the_first_value(result, sources):  # most nodes, which are spared the sort
        return False
    values, *others = (widened(each).flatten() for each in (result, *sources))
    known = torch.cat(others)
    return bool((torch.isin(values, known) | (values.isnan() & known.isnan().any())).all())


def _rounding(segment: Segment) -> list[Node]:
    """The steps that an engine may round otherwise. A cast, of just a tensor and a dtype, does not count."""
    return [each for each in segment.computed if len(each.args) > 1 or "dtype" not in each.kwargs]


def _floats_of(segment: Segment) -> dict[Node, Tensor]:
    return {node: value for node, value in segment.given.items() if precision_of(value)}


def _largest(values: Tensor) -> float:
    """The largest magnitude, without infinities and the huge values of masks."""
    sizes = values.abs()
    return float(sizes.where(sizes < 1e30, 0).max()) if values.numel() else 0.0


class _Reruns:
    """How far eager's result moves with the rounding of a segment's values."""

    def __init__(self, segment: Segment, wanted: Tensor, weights: set[Node]) -> None:
        self.only: tuple[Tensor, Tensor] | None = None
        """Set it to some places in the result's memory, and its values there, to get only their moves."""
        self._segment, self._wanted, self._generator = segment, wanted, torch.Generator().manual_seed(0)
        self._movable = {node: x for node, x in _floats_of(segment).items() if node not in weights}
        *others, node = segment.computed
        self.is_pointwise = not others and is_pointwise(node)
        # With no number and no second type to round, a pointwise node has no terms in a 16-bit type.
        self._is_one_step = (
            self.is_pointwise
            and not node.kwargs
            and all(dtype_of(each) == dtype_of(node) for each in node.args)
        )

    def _moves(self, changed: dict[Node, Any], compute: Any = None) -> Tensor:
        with suppress(RuntimeError, IndexError):  # moved values may index or assert differently
            result = self._segment.run(changed, compute)
            if self.only and (flat := flat_views(self._wanted, result)):
                return (widened(flat[1][self.only[0]]) - self.only[1]).abs_().nan_to_num_(0, 0, 0)
            if not self.only and (result := widened(result)).shape == self._wanted.shape:
                return (result - self._wanted).abs_().nan_to_num_(0, 0, 0)
        return torch.zeros_like(self.only[1] if self.only else self._wanted)

    def _share(self, value: Tensor) -> float:
        return FP32_NOISE if self._is_one_step else _MOVES[value.dtype.to_real()]

    def at_random(self) -> Iterator[Tensor]:
        inner = set(_rounding(self._segment)) - {self._segment.computed[-1]}

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            value = self._segment.compute(node, args, kwargs)
            if node not in inner or not (precision := precision_of(value)):
                return value
            share = self._share(value)  # a subnormal number rounds as the smallest normal one does
            return moved(value, share, self._generator, share * torch.finfo(precision).tiny)

        for _ in range(_MOST_RERUNS):
            changed = {node: moved(x, self._share(x), self._generator) for node, x in self._movable.items()}
            moves = self._moves(changed, compute)
            if self.is_pointwise:  # its inputs are exact, so a jump, which goes one way only, is a fault
                moves = moves.minimum(
                    self._moves({n: x + (x - changed[n]) for n, x in self._movable.items()})
                )
            yield moves

    def own_errors_nearby(self) -> Tensor:
        """Eager's error at one input is a single draw, and may be small by chance."""
        largest = torch.zeros_like(self._wanted)
        for _ in range(_NEARBY_RERUNS):
            changed = {node: moved(x, _NEARBY, self._generator) for node, x in self._movable.items()}
            with suppress(RuntimeError, IndexError):
                eager, exact = widened(self._segment.run(changed)), widened(self._segment.exact(changed))
                largest = largest.maximum((eager - exact).abs().nan_to_num(0, 0, 0).to(largest.dtype))
        return largest

    def of_the_largest_term(self) -> Tensor:
        """Most of what one input's tolerance does to each value, which counts where inputs cancel."""
        largest = torch.zeros_like(self._wanted)
        for node, x in self._movable.items():
            part = self._moves({node: x * (1 + self._share(x))}) / _MOVES[x.dtype.to_real()]
            largest = largest.maximum(part * 2 / 3)
        return largest


def _precision(segment: Segment, wanted: Tensor) -> torch.dtype:
    """The coarsest type that the segment rounds to. Mostly, that is its one node's."""
    types = [precision_of(wanted), *(precision_of(each.meta.get("val")) for each in _rounding(segment))]
    return max(filter(None, types), key=TOLERANCES.__getitem__)


def _is_plainly_right(got: Tensor, wanted: Tensor, allowed: Tensor, tolerance: Tensor) -> bool:
    share = float((gap(got, wanted) / allowed).max()) if got.numel() else 0.0
    return share <= STEADY_SHARE or (share <= 1 and not find_bias(got, wanted, allowed, tolerance))


def is_near_eager(got: Tensor, wanted: Tensor, segment: Segment, loss: Any) -> bool:
    """A quick test that spares most nodes float64 and the reruns. A matmul's terms are only estimated."""
    precision, got, eager = _precision(segment, wanted), widened(got), widened(wanted)
    tolerance = tolerated(eager, precision) + loss
    terms = rounding_of_terms(eager, precision) if any(map(layer_kind, segment.steps)) else 0
    return _is_plainly_right(got, eager, tolerance + terms, tolerance)


def rounding_of_terms(sums: Tensor, precision: torch.dtype) -> Tensor:
    """An estimate of what rounding adds to each of a matmul's widened results, even to one that cancels."""
    return _MOVES[precision] / 2 * typical(sums)


def explained_by_rounding(got: Tensor, wanted: Tensor, segment: Segment) -> tuple[Tensor, Tensor] | None:
    """A quick test for a large result, such as a norm's, in which a few values cancel. Only those are rerun.

    Each value must be within `STEADY_SHARE` of what `compare_floats` allows it. That is under half, so
    float64 could not fail it. If all are, this returns those of `got` and of `wanted` that took reruns.
    """
    if got.numel() < LARGE or got.is_complex() or any(map(layer_kind, segment.steps)):
        return None
    if not (flat := flat_views(wanted, got)) or not precision_of(got) or not all(map(is_finite, flat)):
        return None
    precision, found = _precision(segment, wanted), []
    for start in range(0, got.numel(), _SLICE):  # a slice stays in the CPU's cache
        eager, mine = (widened(each[start : start + _SLICE]) for each in flat)
        excess = (mine - eager).abs_().sub_(tolerated(eager, precision), alpha=STEADY_SHARE)
        if excess.max() > 0:
            found.append((excess > 0).nonzero()[:, 0] + start)
    places = torch.cat(found) if found else torch.zeros(0, dtype=torch.int64)
    if len(places) > _MOST_IN_DOUBT * got.numel():
        return None
    doubtful = flat[1][places], flat[0][places]
    mine, eager = map(widened, doubtful)
    needed = (mine - eager).abs_() / STEADY_SHARE - tolerated(eager, precision)
    reruns = _Reruns(segment, wanted, set())
    reruns.only = places, eager
    for moves in reruns.at_random() if found else ():
        left = (needed > moves).nonzero()[:, 0]
        places, eager, needed = places[left], eager[left], needed[left]
        if not len(left):
            break
        reruns.only = places, eager
    return None if len(places) else doubtful


def compare_floats(
    where: str, got: Tensor, wanted: Tensor, segment: Segment, constants: set[Node], loss: Any
) -> Difference | None:
    """`loss` is the error that the node's lowering has declared."""
    precision, got, eager = _precision(segment, wanted), widened(got), widened(wanted)
    exact = widened(segment.exact()).to(eager.dtype).reshape(eager.shape)
    exact = exact.where(eager.isfinite() & (exact.abs() <= torch.finfo(precision).max), eager)
    own_error = gap(eager, exact)
    if (eager == 0).any():  # where eager's formula cancels to nothing, it may do so in float64 too
        sizes = [_largest(widened(x)) for node, x in _floats_of(segment).items() if node not in constants]
        own_error += (eager == 0) * _FLOAT64_NOISE * max(sizes, default=0)
    allowed = tolerance = torch.maximum(tolerated(exact, precision) + loss, 2 * own_error)
    # Moving a layer's input moves every term of its sums, so its large weight can stay.
    is_fed = any(map(layer_kind, segment.steps)) and not constants.issuperset(segment.given)
    reruns = _Reruns(segment, eager, {n for n in constants if is_fed and segment.given[n].dim() > 1})
    for moves in reruns.at_random():
        if _is_plainly_right(got, exact, allowed := allowed.maximum(tolerance + moves), tolerance):
            return None
    tolerance = tolerance.maximum(TOLERANCES[precision] * reruns.of_the_largest_term())
    if len(segment.computed) == 1 and not reruns.is_pointwise:
        # An error of eager's that no rounding of its inputs explains, as in coordinates, may strike anywhere.
        own_error = own_error.maximum(reruns.own_errors_nearby())
        own_error = own_error.where(own_error <= _MOST_SHARED_ERROR * _largest(exact), 0)
        shared = 2 * own_error.where(own_error > allowed / 4, 0).max()
        allowed, tolerance = allowed + shared, tolerance + shared
    if difference := locate(where, tolerance_rule(precision), got, eager, gap(got, exact) > allowed):
        return difference
    bias = find_bias(got, exact, allowed, tolerance)
    return bias and locate(where, bias.rule, got, eager, bias.elements)


def compare_within(
    where: str, reason: str, got: Tensor, wanted: Tensor, exact: Tensor, bound: Any
) -> Difference | None:
    """Requires `got` to be within `bound` of `exact`, before the last rounding."""
    if wanted.dtype == torch.float64 and got.dtype != wanted.dtype:  # truncate_double
        wanted = wanted.float()
    # Rounding is monotonic, so the ends round as the result does, to infinity if need be.
    lowest, highest = ((exact.double() + sign * bound).to(wanted.dtype).double() for sign in (-1, 1))
    got, wanted = got.double(), wanted.double()
    is_right = ((got >= lowest) & (got <= highest)) | same(got, exact.double()) | same(got, wanted)
    return locate(
        where, f"beyond the error allowed because {reason}", got, wanted, ~(is_right | (bound == torch.inf))
    )
