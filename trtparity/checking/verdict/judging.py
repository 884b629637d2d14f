"""Decides whether the compiled model matches eager on one set of inputs, in four stages.

1. Nodes: each node computes what eager computes from the inputs that the node got.
2. Form: the outputs have eager's number, types and shapes, and are the values of their nodes.
3. Export: the graph that reached the converters computes what the model computes.
4. Outputs: end to end, the errors add up to no more than eager's own rounding does.

The first stage that finds a difference ends the verdict. Every allowance is measured on eager alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.inputs.sizes import shapes_of
from trtparity.checking.running.compiled import Compiled, run
from trtparity.checking.running.source import Call
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    beyond_tolerance,
    compare_form,
    compare_values,
    distance,
    gap,
    precision_of,
    tolerated,
    widened,
    worst,
)
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.nodes import NodeByNode
from trtparity.checking.verdict.spread import Eager, Held, Results, results_of
from trtparity.graph.marks import EQUALS
from trtparity.graph.nodes import dtype_of
from trtparity.graph.views import RESHAPES
from trtparity.report import Difference, Exemption, Run

Engines = Callable[[Sequence[Any]], Call]
"""Runs the real engines, on a GPU."""


@dataclass
class Verdict:
    run: Run
    differences: list[Difference] = field(default_factory=list)
    first_divergence: Node | None = None
    export_differs: bool = False
    exemptions: list[Exemption] = field(default_factory=list)
    node_errors: dict[str, float] = field(default_factory=dict)


def judge(compiled: Compiled, inputs: Sequence[Any], wanted: Call, engines: Engines | None = None) -> Verdict:
    trial = _Trial(compiled, inputs, wanted, engines)
    verdict = trial.verdict
    for stage in (trial.nodes, trial.form, trial.export, trial.outputs):
        if differences := stage():
            verdict.differences = [
                replace(each, input_shapes=verdict.run.input_shapes) for each in differences
            ]
            break
    verdict.exemptions = list(trial.choices.exemptions.values())
    return verdict


class _Trial:
    def __init__(
        self, compiled: Compiled, inputs: Sequence[Any], wanted: Call, engines: Engines | None
    ) -> None:
        self._compiled, self._source, self._inputs, self._wanted = compiled, compiled.source, inputs, wanted
        self._on_gpu, self._has_ties = engines is not None, False
        self._node_by_node = checked = NodeByNode(compiled, inputs)
        self.choices = checked.choices
        evaluated = checked.run()
        if engines:
            self._got = engines(inputs)
        elif evaluated and not checked.replayed:
            self._got = evaluated
        else:
            self._got = self._run_untapped(may_fail=evaluated is None)
        self._evaluated = evaluated or self._got
        if getattr(compiled.settings, "enable_autocast", False):
            self._wanted = wanted = Call(
                list(map(_autocast, wanted.outputs, self._source.outputs)), wanted.inputs
            )
        error = worst(map(distance, self._got.outputs, wanted.outputs)) if self._got.outputs else torch.nan
        self.verdict = Verdict(Run(shapes_of(inputs), error), node_errors=checked.errors)

    def _run_untapped(self, may_fail: bool) -> Call:
        try:
            return run(self._compiled.module, self._inputs)
        except Exception:
            if may_fail:  # on the values of the node that diverged, which is the finding
                return Call([], [])
            raise

    def nodes(self) -> list[Difference]:
        checked = self._node_by_node
        if checked.difference is None:
            return []
        self.verdict.first_divergence = checked.divergence
        got, wanted = results_of(self._got), results_of(self._wanted)
        alike = (name for name in got if name in wanted and got[name].shape == wanted[name].shape)
        errors = {name: distance(got[name], wanted[name]) for name in alike}
        name = max(errors, key=lambda each: (math.isnan(errors[each]), errors[each]), default=None)
        effect = compare_values(name, got[name], wanted[name]) if name else None
        return [checked.difference, *filter(None, [effect])]

    def form(self) -> list[Difference]:
        got, wanted = self._got.outputs, self._wanted.outputs
        if len(got) != len(wanted):
            return [Difference("the number of outputs", "must match", got=len(got), wanted=len(wanted))]
        truncated = self._compiled.settings.truncate_double
        rows = zip(got, wanted, self._evaluated.outputs, self._source.outputs, strict=False)
        for index, (mine, eager, evaluated, own) in enumerate(rows):
            where = f"output {index}"
            difference = compare_form(where, mine, eager, truncated)
            if difference := difference or self._node_by_node.compare_output(where, own, evaluated):
                name = getattr(own, "name", "")
                counterparts = (node for node in self._compiled.lowered if node.meta.get(EQUALS) == name)
                # The model's own graph may be what has the wrong form.
                exported = self._source.run(self._inputs).outputs[index]
                self.verdict.export_differs = bool(compare_form(where, exported, eager, truncated))
                self.verdict.first_divergence = (
                    None if self.verdict.export_differs else next(counterparts, None)
                )
                return [difference]
        return []

    def export(self) -> list[Difference]:
        eager = Eager(self._source, self._inputs, self._returned_indices(self._wanted))
        differences = eager.hold(results_of(self._wanted)).differences
        self.verdict.export_differs = bool(differences)
        return [replace(each, got=each.wanted, wanted=each.got) for each in differences]

    def outputs(self) -> list[Difference]:
        """The evaluator's run shows the choice at each tie, and eager repeats them. A GPU's does not."""
        got, wanted = results_of(self._evaluated), results_of(self._wanted)
        if not all(_is_close(name, got[name], wanted[name]) for name in wanted):
            eager = Eager(self._source, self._inputs, self.choices.values)
            if differences := self._noted(eager.hold(got)):
                return differences
        if self._on_gpu:
            tf32 = not self._compiled.settings.disable_tf32
            eager = Eager(
                self._source, self._inputs, self._returned_indices(self._got), self.choices.losses, tf32
            )
            return self._noted(eager.hold(results_of(self._got)))
        has_ties = self._node_by_node.replayed or self._has_ties
        if has_ties and self.verdict.run.error > TOLERANCES[torch.float32]:
            self._measure_free_spread(wanted)
        return []

    def _measure_free_spread(self, wanted: Results) -> None:
        """For the reader to set beside the error: how far eager moves when its own ties flip."""
        spread = Eager(self._source, self._inputs, {}, self.choices.losses).spread(wanted)
        self.verdict.run = replace(self.verdict.run, spread=spread)

    def _noted(self, held: Held) -> list[Difference]:
        self.verdict.run = replace(self.verdict.run, spread=held.spread)
        if held.differences:
            return held.differences
        self._has_ties = bool(held.ties)
        for node, elements in held.ties.items():
            self.choices.note_tie(node, elements)
        for index, own in enumerate(self._source.outputs):
            if (rounded := held.rounded.get(f"output {index}")) is not None:
                self.choices.note(own, rounded, "rounding adds up beyond the tolerance, as it does in eager")
        return []

    def _returned_indices(self, call: Call) -> dict[Node, Tensor]:
        """The choices that a run shows from outside: the indices that it returns."""
        found = {}
        for node, value in zip(self._source.outputs, call.outputs, strict=False):
            while isinstance(node, Node) and (node.target in RESHAPES or _is_cast_to_integers(node)):
                node = node.args[0]
            selection = Selection.of(node) if isinstance(node, Node) else None
            if selection and (selection.is_indices or selection.is_unordered):
                found[node] = value
        return found


def _autocast(eager: Any, own: Any) -> Any:
    """Under `enable_autocast`, a float output has the precision that Torch-TensorRT chose for its node."""
    dtype = dtype_of(own)
    is_float = isinstance(eager, Tensor) and eager.is_floating_point() and dtype and dtype.is_floating_point
    return eager.to(dtype) if is_float else eager


def _is_cast_to_integers(node: Node) -> bool:
    return node.target is torch.ops.aten._to_copy.default and node.kwargs.get("dtype") in (
        torch.int32,
        torch.int64,
    )


def _is_close(name: str, got: Tensor, wanted: Tensor) -> bool:
    """The nodes were held value by value, so here an output's mean relative error will do."""
    precision = precision_of(wanted)
    if precision is None or not name.startswith("output"):
        return not beyond_tolerance(got, wanted).any()
    apart = gap(widened(got), widened(wanted))
    shares = (apart / tolerated(widened(wanted), precision)).clamp(max=1 / TOLERANCES[precision])
    return bool(apart.isfinite().all() and shares.sum() <= shares.numel())
