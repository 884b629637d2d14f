"""Chooses the calls on which a compiled module is judged, and writes each verdict into the report."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trtparity import plugin, progress
from trtparity._host.assumptions.condition_source import first_failure, in_words
from trtparity._host.engines.runtime_rules import taking_empty_inputs
from trtparity.checking.explain import failures, outcomes
from trtparity.checking.explain.parts import wrong_part
from trtparity.checking.inputs.sizes import Sizes, shapes_of, user_inputs
from trtparity.checking.inputs.subject import InputError, Subject, first_line
from trtparity.checking.inputs.variations import variations
from trtparity.checking.running.calls import Call, is_from_the_call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.verdict.compare import distance, repeats, widened, worst
from trtparity.checking.verdict.judging import Verdict, compare_memory, judge
from trtparity.checking.verdict.nodes import NodeByNode
from trtparity.graph.bodies import COND, ROLES
from trtparity.reference import UnknownLayerError, reusing_runs
from trtparity.report import Failure, Report, Run, text
from trtparity.report.findings import WIDEST_SPREAD

_MOST_VARIATIONS = 8
_RANDOM = "two eager runs on the same inputs differ; call .eval(), and pass random values and state as inputs"
_HIDDEN_STATE = (
    "the model changes {} on each call, which torch.export cannot see; keep such state in a buffer, or "
    "pass it as an input"
)
_MERGED = (
    "the example of {} is the same tensor as another argument, so torch.export merges the two; export with a "
    "separate tensor for each, as in x.clone()"
)
_NOTHING_COMPARED = (
    "the inputs or eager's outputs are all NaN, so nothing was compared; pass realistic inputs"
)
_NOT_TAKEN = 'no input took the {} of "{}", so it was not compared; pass one that does in more_inputs'
_SILENTLY_WRONG = "the compiled module accepted {}, and returned a wrong result"
_NO_EMPTY_INPUTS = (
    "Torch-TensorRT starts the engines' profile at size 1, so an engine on a GPU refuses an empty axis"
)


class Trials:
    def __init__(
        self, report: Report, subject: Subject, program: ExportedProgram, compiled: Compiled
    ) -> None:
        self._report, self._subject, self._program, self._compiled = report, subject, program, compiled
        self._branches: set[tuple[Node, int]] = set()

    def of_given_inputs(self, first: Call, more: list[list[Any]]) -> None:
        report, subject = self._report, self._subject
        state = self._compiled.source.state
        wanted = (not state and subject.repeated) or subject.eager(subject.inputs, state, count=2)
        changing = _HIDDEN_STATE.format(", ".join(subject.changing[:3]) or "its state")
        if not repeats(wanted[0]._replace(state={}), first):
            report.failures.append(Failure("run", _RANDOM))
        elif not state and not repeats(*wanted):
            report.failures.append(Failure("run", f"a later call differs from the first: {changing}"))
        else:
            verdict = self._judged(subject.inputs, wanted)
            is_wrong = isinstance(verdict, Exception) or verdict.differences
            # A model that draws its values once, as a lazy one does, differs only once borrowed anew.
            if (
                is_wrong
                and wanted is subject.repeated
                and not repeats(subject.eager(subject.inputs)[0], first)
            ):
                report.failures.append(Failure("run", _RANDOM))
            else:
                self._record(subject.inputs, verdict)
            if subject.changing and report.ok:
                report.warnings.append(changing)
        self.of_merged_inputs()
        if report.ok:
            self._say_what_was_not_compared(first)
        for inputs in more:
            if report.ok:
                self._record(inputs, self._judged(inputs, subject.eager(inputs, self._compiled.source.state)))

    def of_merged_inputs(self) -> None:
        merged = " and ".join(user_inputs(self._program)[at].name for at in self._subject.merged())
        if merged and plugin.current_options() is None:  # a stock module would ignore one without a word
            self._report.failures.append(Failure("export", _MERGED.format(merged)))
        elif merged:
            self._report.warnings.append(_MERGED.format(merged))

    def _say_what_was_not_compared(self, wanted: Call) -> None:
        is_blank = _is_all_nan(self._subject.inputs) or _is_all_nan(wanted.outputs) or not wanted.outputs
        if is_blank and self._report.first_overflow:
            self._report.compared = "nodes"
        elif is_blank:
            self._report.compared = "nothing"
            self._report.failures.append(Failure("run", _NOTHING_COMPARED))
            return
        for name, each in Call(wanted.outputs, []).results().items():
            if not each.numel() or _is_all_nan([each]):
                self._report.notes.append(
                    f"{name} is empty or all NaN in eager, so none of its values was compared"
                )

    def note_the_branches_not_taken(self) -> None:
        conds = (node for node in self._compiled.source.steps if node.target is COND)
        for node, (position, role) in itertools.product(conds, ROLES[COND].items()):
            if self._report.ok and (node, position) not in self._branches:
                self._report.notes.append(_NOT_TAKEN.format(role, node.name))

    def of_made_up_inputs(self, sizes: Sizes, first: Call) -> None:
        report = self._report
        for words, inputs in itertools.islice(
            variations(self._program, self._subject.inputs, first), _MOST_VARIATIONS
        ):
            if report.ok and self._is_silently_wrong(inputs):
                report.failures.append(Failure("run", _SILENTLY_WRONG.format(words)))
        if report.ok:
            self._try_other_sizes(sizes)
        report.notes += [f"{each}; give its Dim a max" for each in sizes.limits]
        report.notes += [
            f"{each}; pass inputs of your own in more_inputs, or with --inputs" for each in sizes.notes
        ]

    def _try_other_sizes(self, sizes: Sizes) -> None:
        report = self._report
        tried = [(each.input_shapes, _integers(self._subject.inputs)) for each in report.runs]
        for inputs in sizes.others(self._program_agrees_on):
            integers = _integers(inputs)
            if (call := (shapes_of(inputs), integers)) not in tried:
                tried.append(call)
                if objection := self._try_resized(inputs, sizes):
                    sizes.skip(inputs, objection)
            if not report.ok:
                if integers:
                    report.notes.append(f"in the call that failed, the integer arguments were {integers}")
                return

    def _is_silently_wrong(self, inputs: list[Any]) -> bool:
        """Either side may refuse the call. Any other error is a failure of the check itself."""
        try:
            (got,) = self._compiled.calls(inputs, self._subject.structure, 1)
            (wanted,) = self._subject.eager(inputs)
            forms = [[getattr(each, "shape", each) for each in call.outputs] for call in (got, wanted)]
            error = worst(map(distance, got.outputs + got.inputs, wanted.outputs + wanted.inputs))
        except Exception as raised:
            if not _is_refusal(raised):
                self._record(inputs, raised)
            return False
        usual_error = min(WIDEST_SPREAD, self._report.runs[0].error)
        return forms[0] != forms[1] or not error <= max(4 * usual_error, 1e-4)

    def _try_resized(self, inputs: list[Any], sizes: Sizes) -> str | None:
        """Compares at these inputs, or says why they must be skipped."""
        if condition := first_failure(tuple(self._compiled.signature.conditions), inputs):
            words = in_words(condition, [node.name for node in user_inputs(self._program)])
            return f"the exported program refuses them, since it was traced for {words:.120}"
        try:
            wanted = self._subject.eager(inputs, self._compiled.source.state)
        except InputError as error:
            return f"once resized, {error}"
        # The evaluator takes size 0, where an engine takes only the sizes of its profile.
        is_outside = (
            _empty_axes(inputs) > _empty_axes(self._subject.inputs) and not self._compiled.takes_empty_axes()
        )
        if is_outside and self._compiled.runs_engines:
            return _NO_EMPTY_INPUTS
        with taking_empty_inputs() if is_outside else nullcontext():
            verdict = self._judged(inputs, wanted)
        is_wrong = isinstance(verdict, Exception) or verdict.differences
        if (
            is_wrong
            and is_outside
            and (isinstance(verdict, Exception) or not self._program_agrees_on(inputs))
        ):
            return _NO_EMPTY_INPUTS
        if is_wrong and not sizes.is_frozen() and (refusal := self._exports_refusal(inputs)):
            if self._is_silently_wrong(inputs):
                shapes = f"the shapes {text.shapes(shapes_of(inputs))}, which the exported program refuses"
                self._report.failures.append(Failure("run", _SILENTLY_WRONG.format(shapes)))
                return None
            return refusal
        if isinstance(verdict, Exception) and sizes.is_below_a_range(inputs):
            return f"they are below the exported range, and the compiled module raises {first_line(verdict)}"
        if is_outside and not is_wrong and not any(_NO_EMPTY_INPUTS in each for each in self._report.notes):
            self._report.notes.append(f"the networks are right at size 0, but {_NO_EMPTY_INPUTS}")
        self._record(inputs, verdict)
        return None

    @functools.cached_property
    def _exported(self) -> Subject:
        return self._subject.exported_as(self._program)

    def _exports_refusal(self, inputs: list[Any]) -> str | None:
        try:
            self._exported.eager(inputs)
        except InputError as error:
            return f"once resized, the exported program refuses them: {first_line(error.__cause__ or error)}"
        return None

    def _program_agrees_on(self, inputs: list[Any]) -> bool:
        """Whether the model and its program take these sizes, and agree there."""
        try:
            (wanted,), (exported,) = self._subject.eager(inputs), self._exported.eager(inputs)
        except InputError:
            return False
        forms = [[getattr(each, "shape", None) for each in call.outputs] for call in (exported, wanted)]
        agrees = forms[0] == forms[1] and worst(map(distance, exported.outputs, wanted.outputs)) <= 1e-2
        return agrees or repeats(exported, wanted)

    def _judged(self, inputs: list[Any], wanted: list[Call]) -> Verdict | Exception:
        compiled = self._compiled
        progress.stage(f"comparing at {text.shapes(shapes_of(inputs))}")
        try:
            with reusing_runs():  # the module's own call need not evaluate its networks again
                checked = NodeByNode(compiled, inputs, compiled.state()).run()
                try:
                    got = compiled.calls(inputs, self._subject.structure, len(wanted))
                except Exception as error:
                    return judge(compiled, inputs, error, wanted[0], checked)
            verdict = judge(compiled, inputs, got[0], wanted[0], checked)
            if verdict.differences or len(got) == 1:
                return verdict
            second = replace(verdict, differences=compare_memory(got[1], wanted[1]))
            if not second.differences and not (repeats(*got) and repeats(*wanted)):
                second = judge(compiled, inputs, got[1], wanted[1])
        except Exception as error:
            return error
        second.differences = [
            replace(each, where=f"{each.where} (second call)") for each in second.differences
        ]
        return (
            second if second.differences else replace(verdict, overflow=verdict.overflow or second.overflow)
        )

    def _record(self, inputs: list[Any], verdict: Verdict | Exception) -> None:
        report, compiled, shapes = self._report, self._compiled, shapes_of(inputs)
        if isinstance(verdict, Exception):
            report.failures.append(failures.of_run(report, compiled, verdict, text.shapes(shapes)))
            return
        self._branches |= verdict.branches
        report.runs.append(Run(shapes, verdict.error, verdict.spread))
        report.differences += [replace(each, input_shapes=shapes) for each in verdict.differences]
        named = {(each.node, each.reason) for each in report.exemptions}
        report.exemptions += [each for each in verdict.exemptions if (each.node, each.reason) not in named]
        if len(report.runs) == 1 or verdict.differences:
            report.nodes = [replace(each, error=verdict.node_errors.get(each.name)) for each in report.nodes]
        if verdict.first_divergence is not None:
            wrong = wrong_part(verdict.first_divergence, compiled, inputs)
            report.first_divergence = outcomes.blamed(wrong, compiled, report.nodes)
        if verdict.wrongly_decomposed is not None:
            report.failures.append(failures.of_decomposition(report, verdict.wrongly_decomposed))
        is_autocast = compiled.is_autocast
        if verdict.overflow and not report.first_overflow:
            report.first_overflow = row = outcomes.of_overflow(verdict.overflow, report.nodes, is_autocast)
            report.warnings.insert(
                0, f"{row.op} {text.place(row)} overflows at {text.shapes(shapes)}: {row.reason}"
            )
        if verdict.export_differs and verdict.overflow and is_autocast:
            report.first_divergence = report.first_overflow
        elif verdict.export_differs and self._subject.changing:
            report.failures.append(
                Failure("run", _HIDDEN_STATE.format(", ".join(self._subject.changing[:3])))
            )
        elif verdict.export_differs:
            report.failures.append(failures.of_exported_graph(report, self._program, inputs, is_autocast))
        if not verdict.differences and report.runs[-1].hides_outputs:
            report.compared = "nodes"
            report.notes.append(_why_hidden(report.runs[-1]))
        elif report.compared == "nothing":
            report.compared = "outputs"


def _why_hidden(run: Run) -> str:
    if (run.spread or 0) > WIDEST_SPREAD:
        cause = f"rounding alone moves eager's own outputs by {run.spread:.0%}, too much"
    else:
        cause = f"the differences that are allowed give an error of {run.error:.2g}, too large"
    return (
        f"at {text.shapes(run.input_shapes)}, {cause} to tell right from wrong end to end; only each node "
        "was compared with eager there"
    )


def _is_refusal(error: Exception) -> bool:
    """What the model or the compiled module raised. A layer that the evaluator lacks does not count."""
    cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
    return is_from_the_call(cause) and not isinstance(cause, UnknownLayerError)


def _integers(inputs: Sequence[Any]) -> list[int]:
    return [each for each in inputs if type(each) is int]


def _empty_axes(inputs: Sequence[Any]) -> int:
    return sum(shape.count(0) for shape in shapes_of(inputs))


def _is_all_nan(values: Sequence[Any]) -> bool:
    """An empty tensor does not count, since its shape is all that it has to show."""
    tensors = [each for each in values if isinstance(each, torch.Tensor) and each.numel()]
    return bool(tensors) and all(widened(each).isnan().all() for each in tensors)
