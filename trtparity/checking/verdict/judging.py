"""Decides whether one call of the compiled module matches eager's. The first difference ends the verdict.

`nodes.py` compares each node. This compares the whole call: structure, dtypes and shapes, then values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.loading import attribute_of
from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    beyond_tolerance,
    compare_form,
    compare_values,
    distance,
    gap,
    identical,
    precision_of,
    repeats,
    tolerated,
    widened,
    worst,
)
from trtparity.checking.verdict.floats import rounding_of_terms
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.nodes import NodeByNode
from trtparity.checking.verdict.overflow import Overflow
from trtparity.checking.verdict.spread import Comparison, Eager, Results
from trtparity.graph.layers import layer_kind
from trtparity.graph.marks import EQUALS
from trtparity.graph.nodes import dtype_of
from trtparity.graph.views import RESHAPES, behind_views
from trtparity.report import Difference, Exemption


@dataclass
class Verdict:
    error: float
    spread: float | None = None
    differences: list[Difference] = field(default_factory=list)
    first_divergence: Node | None = None
    wrongly_decomposed: Node | None = None
    """In the exported program."""
    export_differs: bool = False
    overflow: Overflow | None = None
    exemptions: list[Exemption] = field(default_factory=list)
    node_errors: dict[str, float] = field(default_factory=dict)
    branches: set[tuple[Node, int]] = field(default_factory=set)


def judge(
    compiled: Compiled,
    inputs: Sequence[Any],
    got: Call | Exception,
    wanted: Call,
    checked: NodeByNode | None = None,
) -> Verdict:
    """`got` may be what the module raised. It is raised again, unless a node is found that caused it.

    `checked` is the comparison of this call's nodes, if it has been run.
    """
    if checked is None:
        checked = NodeByNode(compiled, inputs, got.before if isinstance(got, Call) else {}).run()
    evaluated = checked.evaluated
    if isinstance(got, Exception):
        if evaluated:
            raise got
        got = Call([], [])
    if compiled.is_autocast and len(wanted.outputs) <= len(compiled.source.outputs):
        wanted = wanted._replace(outputs=list(map(_autocast, wanted.outputs, compiled.source.outputs)))
    error = worst(map(distance, got.outputs, wanted.outputs)) if got.outputs else math.nan
    verdict = Verdict(
        error, first_divergence=checked.divergence, overflow=checked.overflow, node_errors=checked.errors
    )
    if checked.difference or not evaluated:
        verdict.differences = list(filter(None, [checked.difference, _worst_result(got, wanted)]))
    elif checked.decomposed.wrong:
        verdict.wrongly_decomposed, difference = checked.decomposed.wrong
        verdict.differences = list(filter(None, [difference, _worst_result(got, wanted)]))
    else:
        call = _WholeCall(compiled, inputs, checked, verdict, got, wanted)
        verdict.differences = call.form(evaluated) or call.values(evaluated)
    verdict.exemptions, verdict.branches = list(checked.choices.exemptions.values()), checked.branches
    return verdict


def _worst_result(got: Call, wanted: Call) -> Difference | None:
    mine, eagers = got.results(), wanted.results()
    alike = (name for name in mine if name in eagers and mine[name].shape == eagers[name].shape)
    errors = {name: distance(mine[name], eagers[name]) for name in alike}
    name = max(errors, key=lambda each: (math.isnan(errors[each]), errors[each]), default=None)
    return compare_values(name, mine[name], eagers[name]) if name else None


def compare_memory(got: Call, wanted: Call) -> list[Difference]:
    """The caller may write to a result, which must then change nothing that it does not in eager."""
    return [
        Difference(
            f"output {index}",
            "it must have memory of its own",
            got=f"an alias of {owner}",
            wanted="a new tensor",
        )
        for index, owner in got.shared.items()
        if index not in wanted.shared
    ]


@dataclass
class _WholeCall:
    compiled: Compiled
    inputs: Sequence[Any]
    checked: NodeByNode
    verdict: Verdict
    got: Call
    wanted: Call

    def form(self, evaluated: Call) -> list[Difference]:
        got, wanted, source = self.got, self.wanted, self.compiled.source
        truncated = self.compiled.settings.truncate_double
        for name, eager in wanted.state.items():
            if difference := compare_form(f"self.{name}, after the call", got.state[name], eager, truncated):
                return [difference]
            if identical(got.state[name], got.before[name]) and distance(
                wanted.before[name], eager
            ) > TOLERANCES.get(eager.dtype, 0):
                return [
                    Difference(
                        f"self.{name}, after the call",
                        "the call must update it",
                        got="its old value",
                        wanted="a new one",
                    )
                ]
        if got.structure != wanted.structure or len(got.outputs) != len(wanted.outputs):
            mine, eagers = (_nesting(each) for each in (got, wanted))
            return [Difference("the result", "its structure must match", got=mine, wanted=eagers)]
        rows = zip(got.outputs, wanted.outputs, evaluated.outputs, source.outputs, strict=False)
        for index, (mine, eager, unchanged, own) in enumerate(rows):
            where = f"output {index}"
            difference = compare_form(where, mine, eager, truncated)
            if difference := difference or self.checked.compare_output(where, own, unchanged):
                # The model's own graph may be what has the wrong form.
                exported = source.run(self.inputs, wanted.before).outputs[index]
                self.verdict.export_differs = bool(compare_form(where, exported, eager, truncated))
                counterparts = (
                    n for n in self.compiled.lowered if n.meta.get(EQUALS) == getattr(own, "name", "")
                )
                if not self.verdict.export_differs and isinstance(eager, Tensor):
                    self.verdict.first_divergence = next(counterparts, None)
                return [difference]
        return compare_memory(got, wanted)

    def values(self, evaluated: Call) -> list[Difference]:
        """The evaluator's run shows the choice at each tie, and eager repeats them. A GPU's does not."""
        compiled, choices, got, wanted = self.compiled, self.checked.choices, self.got, self.wanted
        on_evaluator = evaluated if self.checked.replayed or compiled.runs_engines else got
        mine, eagers = on_evaluator.results(), wanted.results()
        is_settled = repeats(
            on_evaluator._replace(state={n: on_evaluator.state[n] for n in wanted.state}), wanted
        )
        is_close = is_settled or all(_is_close(name, mine[name], eagers[name]) for name in eagers)
        if not is_settled and not (is_close and self._differs_only_where_sums_cancel(mine, eagers)):
            indices = self._returned_indices(wanted)
            eager = Eager(compiled.source, self.inputs, wanted.before, indices)
            are_same_runs = not indices and not choices.values and _is_same_state(got.before, wanted.before)
            exported = eager.compare(eagers, _underflow(compiled), keep=are_same_runs)
            if exported.differences:
                self.verdict.export_differs = True
                return [replace(each, got=each.wanted, wanted=each.got) for each in exported.differences]
            if not is_close:
                if not are_same_runs:
                    eager = Eager(compiled.source, self.inputs, got.before, choices.values)
                comparison = eager.compare(mine)
                # What the exported graph rounds otherwise, as under autocast, shows in the outputs too.
                spread = exported.spread if comparison.spread is None else comparison.spread
                comparison = comparison._replace(
                    spread=spread, rounded={**exported.rounded, **comparison.rounded}
                )
                if differences := self._record(comparison):
                    return differences
        if compiled.runs_engines:
            indices, tf32 = self._returned_indices(got), not compiled.settings.disable_tf32
            eager = Eager(compiled.source, self.inputs, got.before, indices, choices.losses, tf32)
            return self._record(eager.compare(got.results()))
        if (self.checked.replayed or choices.has_ties) and self.verdict.error > TOLERANCES[torch.float32]:
            # For the reader to set beside the error: how far eager moves when its own ties flip.
            self.verdict.spread = Eager(compiled.source, self.inputs, got.before, {}, choices.losses).spread(
                eagers
            )
        return []

    def _differs_only_where_sums_cancel(self, mine: Results, eagers: Results) -> bool:
        """A matmul's result may be off by as much as its node may, which spares a run of eager."""
        outputs = enumerate(self.compiled.source.outputs)
        sums = {f"output {at}" for at, own in outputs if isinstance(own, Node) and _is_matmul(own)}
        for name, wanted in eagers.items():
            if identical(mine[name], wanted) or not beyond_tolerance(mine[name], wanted).any():
                continue
            if name not in sums or not (precision := precision_of(wanted)):
                return False
            got, wanted = widened(mine[name]), widened(wanted)
            if (gap(got, wanted) > tolerated(wanted, precision) + rounding_of_terms(wanted, precision)).any():
                return False
        return True

    def _record(self, comparison: Comparison) -> list[Difference]:
        self.verdict.spread, choices = comparison.spread, self.checked.choices
        if not comparison.differences:
            for node, elements in comparison.ties.items():
                choices.note_tie(node, elements)
            for index, own in enumerate(self.compiled.source.outputs):
                if (rounded := comparison.rounded.get(f"output {index}")) is not None:
                    choices.note(own, rounded, "rounding adds up beyond the tolerance, as it does in eager")
        return comparison.differences

    def _returned_indices(self, call: Call) -> dict[Node, Tensor]:
        """The choices that a run shows from outside: the indices that it returns."""
        found = {}
        for node, value in zip(self.compiled.source.outputs, call.outputs, strict=False):
            while isinstance(node, Node) and (node.target in RESHAPES or _is_cast_to_integers(node)):
                node = node.args[0]
            selection = Selection.of(node) if isinstance(node, Node) else None
            if selection and (selection.is_indices or selection.is_unordered):
                found[node] = value
        return found


def _is_matmul(own: Node) -> bool:
    return layer_kind(behind_views(own)[0]) == "matmul"


def _is_same_state(state: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return state.keys() == other.keys() and all(identical(state[name], other[name]) for name in state)


def _nesting(call: Call) -> str:
    kind = getattr(call.structure, "type", None)
    return f"a {kind.__name__} of {len(call.outputs)}" if kind else "a single value"


def _autocast(eager: Any, own: Any) -> Any:
    """A float output has the precision that Torch-TensorRT chose for its node, and must fit its range."""
    dtype = dtype_of(own)
    if not (precision_of(eager) and dtype and dtype.is_floating_point):
        return eager
    limit = min(torch.finfo(dtype).max, torch.finfo(eager.dtype).max)
    return eager.clamp(-limit, limit).where(eager.isfinite(), eager).to(dtype)


def _underflow(compiled: Compiled) -> float:
    """Below this, autocast to fp16 loses digits that the model itself keeps."""
    low_type = attribute_of(compiled.settings, "autocast_low_precision_type", since=(2, 10))
    is_fp16 = compiled.is_autocast and low_type == torch.float16
    return torch.finfo(torch.float16).tiny if is_fp16 else 0.0


def _is_cast_to_integers(node: Node) -> bool:
    return node.target is torch.ops.aten._to_copy.default and dtype_of(node) in (torch.int32, torch.int64)


def _is_close(name: str, got: Tensor, wanted: Tensor) -> bool:
    """The nodes were compared value by value, so here an output's mean relative error will do."""
    if identical(got, wanted):
        return True
    precision = precision_of(wanted)
    if precision is None or not name.startswith("output"):
        return not beyond_tolerance(got, wanted).any()
    apart = gap(widened(got), widened(wanted))
    shares = (apart / tolerated(widened(wanted), precision)).clamp(max=1 / TOLERANCES[precision])
    return bool(apart.isfinite().all() and shares.sum() <= shares.numel())
