"""Compares a whole run with eager's, allowing for eager's spread: how far rounding moves its own results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.running.source import Source
from trtparity.checking.verdict import rounding
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    beyond_tolerance,
    compare_values,
    distance,
    gap,
    identical,
    is_finite,
    precision_of,
    same,
    tolerated,
    widened,
    worst,
)
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.ties import is_decided_by_sizes, is_whole_step
from trtparity.graph.bits import LARGE
from trtparity.graph.constants import written_nodes
from trtparity.graph.nodes import is_pointwise
from trtparity.graph.views import VIEWS
from trtparity.report import Difference

MOST_SPREADS = 3.0
"""How many times eager's spread the RMS error of a result may be."""
_MOST_SPREADS_OF_A_VALUE = 8.0
_MOST_RERUNS = 16

Results = dict[str, Tensor]
"""Tensors by their names in the report."""


class Comparison(NamedTuple):
    differences: list[Difference]
    spread: float | None = None
    rounded: Mapping[str, Tensor] = {}
    """The elements of each result that are beyond the tolerance, and within eager's spread."""
    ties: Mapping[Node, Tensor] = {}
    """The elements in which eager, left alone, would have chosen otherwise."""


class Eager:
    """The model's own graph, making the given `choices` where a tie leaves one."""

    def __init__(
        self,
        source: Source,
        inputs: Sequence[Any],
        before: Mapping[str, Tensor],
        choices: Mapping[Node, Tensor],
        losses: Mapping[Node, Tensor] | None = None,
        tf32: bool = False,
    ) -> None:
        self._source, self._inputs, self._choices, self._losses = source, inputs, choices, losses or {}
        self._before = before
        self._fp32_share = torch.finfo(torch.float16).eps if tf32 else rounding.FP32_NOISE
        self._ties: dict[Node, Tensor] = {}
        self._decided: dict[Node, Tensor] = {}
        """Eager's own values at the steps that the sizes decide, which every run takes."""
        self._preferred: Results = {}
        """What eager's own indices select, where the chosen ones are others."""
        self._known: dict[Node, Tensor] = {}
        """The large chosen values. A rerun starts from these, and skips the nodes before them."""
        self._kept: dict[int | None, Results] = {}
        """Runs by their seed, for the next comparison."""

    def _results(self, seed: int | None, keep: bool) -> Results:
        results = self._kept.pop(seed) if seed in self._kept else self._run(seed)
        if keep:
            self._kept[seed] = results
        return results

    def _run(self, seed: int | None = None) -> Results:
        """With a seed, every float moves by up to its last bit."""
        generator, selected = torch.Generator().manual_seed(seed or 0), {}
        selections = {node: each for node in self._choices if (each := Selection.of(node))}
        selects_from: dict[Node, Any] = {each.node: None for each in selections.values()}

        def moved(value: Any, noise: Any = None) -> Any:
            if seed is None or not (precision := precision_of(value)):
                return value
            return rounding.moved(value, max(torch.finfo(precision).eps, self._fp32_share), generator, noise)

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            if seed is not None and node in self._known:
                return moved(self._known[node], self._losses.get(node))
            if seed is not None and seed % 2:
                args = _with_rounded_numbers(node, args)
            value = self._source.compute(node, args, kwargs)
            if node in selects_from:
                selects_from[node] = args[0]
            if (chosen := self._choices.get(node)) is not None and chosen.numel() == value.numel():
                chosen = chosen.reshape(value.shape)
                if seed is None and (flipped := _flipped(node, chosen, value)).any():
                    self._ties[node] = flipped
                if node in self._ties and (selection := selections.get(node)) and selection.is_indices:
                    name, x = f'the values that "{selection.node.name}" selects', selects_from[selection.node]
                    selected[name] = selection.selected(x, chosen)
                    self._preferred.setdefault(name, selection.selected(x, value))
                if seed is None and is_decided_by_sizes(node, value, self._source):
                    self._decided[node] = value.clone()
                if seed is None and _can_start_a_rerun(node, chosen, value) and node not in self._decided:
                    self._known[node] = chosen
                value = torch.empty_like(value).copy_(self._decided.get(node, chosen))
            is_exact = node.target in VIEWS or self._source.constants.is_known(node)
            return value if is_exact else moved(value, self._losses.get(node))

        before = {name: moved(each) for name, each in self._before.items()}
        known = () if seed is None else self._known
        call = self._source.run([moved(each) for each in self._inputs], before, compute, known, selections)
        return call.results() | selected

    def _reruns(self, count: int, keep: bool = False) -> Iterator[Results]:
        for seed in range(count):
            with suppress(RuntimeError, IndexError):  # moved values may index or assert differently
                yield self._results(seed, keep)

    def spread(self, wanted: Results) -> float:
        """The worst result's RMS move in two reruns."""
        pairs = ((rerun[name], wanted[name]) for rerun in self._reruns(2) for name in wanted)
        return worst(
            _finite_distance(widened(got), widened(own)) for got, own in pairs if got.shape == own.shape
        )

    def compare(self, got: Results, underflow: float = 0.0, *, keep: bool = False) -> Comparison:
        """A value may also be off by `underflow`, if that is within the tolerance of its result's mean.

        With `keep`, the next comparison takes over eager's runs.
        """
        wanted = self._results(None, keep)
        got = got | self._preferred
        waiting = {
            name: _Result(name, got[name], wanted[name], underflow)
            for name in got
            if name in wanted
            and got[name].shape == wanted[name].shape
            and not identical(got[name], wanted[name])
        }
        doubtful = waiting = {name: each for name, each in waiting.items() if each.wrong.any()}
        rounded = {name: each.wrong for name, each in doubtful.items()}
        for rerun in self._reruns(_MOST_RERUNS if waiting else 0, keep):
            for name, each in waiting.items():
                each.allow_for(rerun.get(name))
            waiting = {name: each for name, each in waiting.items() if each.difference()}
            if not waiting:
                break
        differences = [difference for each in waiting.values() if (difference := each.difference())]
        if step := next((node for node in self._decided if node in self._ties), None):
            cause = f'; "{step.name}" rounds or compares a float that only the sizes decide, unlike eager'
            differences = [replace(each, rule=each.rule + cause) for each in differences]
        spread = worst(each.spread for each in doubtful.values()) if doubtful else None
        return Comparison(differences, spread, rounded, self._ties)


class _Result:
    """A result that is beyond the tolerance, until eager's reruns account for that."""

    def __init__(self, name: str, got: Tensor, wanted: Tensor, underflow: float) -> None:
        self._name, self._got, self._wanted = name, got, wanted
        self.wrong, self.spread = beyond_tolerance(got, wanted), 0.0
        if underflow and (precision := precision_of(wanted)):
            mean = widened(wanted).abs().nan_to_num(0, 0, 0).mean()
            self.wrong &= gap(widened(got), widened(wanted)) > tolerated(mean, precision).clamp(max=underflow)

    def allow_for(self, rerun: Tensor | None) -> None:
        if rerun is None or rerun.shape != self._wanted.shape:
            return
        precision = precision_of(self._wanted)
        got, wanted, rerun = map(widened, (self._got, self._wanted, rerun))
        if precision is None:
            self.wrong = self.wrong & same(rerun, wanted)
            return
        allowed = tolerated(wanted, precision) + _MOST_SPREADS_OF_A_VALUE * (rerun - wanted).abs().nan_to_num(
            0, 0, 0
        )
        overflows_alike = ~(got.isfinite() & wanted.isfinite()) & (
            same(rerun, got) | (rerun.isfinite() & got.isfinite())
        )
        self.wrong = self.wrong & (gap(got, wanted) > allowed) & ~overflows_alike
        self.spread = max(self.spread, _finite_distance(rerun, wanted))

    def difference(self) -> Difference | None:
        if difference := compare_values(self._name, self._got, self._wanted, self.wrong):
            return (
                replace(difference, rule=f"{difference.rule}, beyond eager's spread")
                if self.spread
                else difference
            )
        precision = precision_of(self._wanted)
        error = _finite_distance(widened(self._got), widened(self._wanted)) if precision else 0.0
        if precision is None or error <= max(MOST_SPREADS * self.spread, TOLERANCES[precision]):
            return None
        rule = f"error {error:.2g} is over {MOST_SPREADS:g} x eager's spread {self.spread:.2g}"
        difference = compare_values(self._name, self._got, self._wanted)
        return difference and replace(difference, rule=rule)


def _can_start_a_rerun(node: Node, chosen: Tensor, own: Tensor) -> bool:
    is_alike = (chosen.dtype, chosen.stride()) == (own.dtype, own.stride()) and bool(precision_of(own))
    is_plain = not Selection.of(node) and not any(written_nodes([node])) and node.target not in VIEWS
    return own.numel() >= LARGE and is_alike and is_plain


def _flipped(node: Node, chosen: Tensor, own: Tensor) -> Tensor:
    return ~same(widened(chosen), widened(own)) if is_whole_step(node, own) else beyond_tolerance(chosen, own)


def _with_rounded_numbers(node: Node, args: Any) -> Any:
    """Eager keeps a Python number in fp32, where an engine stores it in the type of the tensor beside it."""
    precision = precision_of(node.meta.get("val"))
    if precision is None or not is_pointwise(node):
        return args
    return [torch.tensor(each, dtype=precision).item() if type(each) is float else each for each in args]


def _finite_distance(got: Tensor, wanted: Tensor) -> float:
    if is_finite(got) and is_finite(wanted):
        return distance(got, wanted)
    finite = got.isfinite() & wanted.isfinite()
    return distance(got.where(finite, 0), wanted.where(finite, 0))
