"""The steps of `check`. Whatever goes wrong after the inputs were accepted is a finding, not an exception."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from trtparity import plugin
from trtparity._host import compiling, releases, running, targets
from trtparity._host.building import require_builder
from trtparity._host.call import bindings
from trtparity._host.loading import HostError, versions
from trtparity._host.silence import quiet_libraries
from trtparity._version import __version__
from trtparity.checking.explain import failures, outcomes
from trtparity.checking.explain.kernels import describe_plan
from trtparity.checking.inputs.borrowing import keeping_dynamic_sizes
from trtparity.checking.inputs.sizes import Sizes, shapes_of
from trtparity.checking.inputs.subject import InputError, Subject
from trtparity.checking.running import interrupts, progress
from trtparity.checking.running.compiled import Compiled, run
from trtparity.checking.running.source import Call
from trtparity.checking.verdict.compare import TOLERANCES, beyond_tolerance, widened
from trtparity.checking.verdict.judging import Engines, judge
from trtparity.checking.verdict.spread import results_of
from trtparity.graph.copying import copy_program
from trtparity.preparing import advice_after_failure
from trtparity.report import Failure, Report, text

_RANDOM = "two eager runs on the same inputs differ; call .eval(), and pass random values and state as inputs"
_STATE_IS_LOST = (
    "the model writes to its buffers ({}), and Torch-TensorRT's module never updates them, so only a first "
    "call matches; call .eval(), or pass the state in and out as tensors"
)
_TOO_WIDE = "TensorRT takes no size above 2**31 - 1; lower the max of that Dim"
_FROZEN = (
    "a decomposition froze a dynamic size at the example's, so the engine takes no other; look for an op "
    "that loops over that axis, such as scatter_add"
)
_NOTHING_COMPARED = (
    "the inputs or eager's outputs are all NaN, so nothing was compared; pass realistic inputs"
)
_NO_FP32_ON_TURING = (
    "TensorRT-RTX builds fp32 matmuls for compute capability 7.5, but Torch-TensorRT 2.15 reports that they "
    "do not run there; use fp16, as in model.half(), and no FP8 activations"
)
_SLIGHT = TOLERANCES[torch.float32]

_one_at_a_time = threading.RLock()
"""A check patches Torch-TensorRT, and borrows the model. torch.export is not made for threads either."""


def check(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: tuple[Any, ...],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    more_inputs: Iterable[tuple[Any, ...]] = (),
    exact_rounding: bool | None = None,
    prefer: str | None = None,
    gpu: str | None = None,
    stock: bool = False,
    verbose: bool = False,
    _compiled: Compiled | None = None,
    **settings: Any,
) -> Report:
    """Compiles `model` with the plugin on, runs it beside eager PyTorch, and explains.

    `more_inputs` are checked too: each is a tuple like `args`, or a pair of `args` and `kwargs`.
    `settings` go to `torch_tensorrt.dynamo.compile`. `exact_rounding` and `prefer` default to `enable`'s.
    With `stock`, the plugin is off. With `verbose`, the libraries' warnings are printed.
    `gpu` is the compute capability to build for, such as "8.6"; the default is the device's, else 12.0.
    The engines run if the device present can run them, and the evaluator otherwise.
    """
    compiled = _compiled or Compiled()  # `build` passes its own, to take the engines from
    with _one_at_a_time, nullcontext() if verbose else quiet_libraries(), progress.shown_on(sys.stderr):
        subject = Subject(model, args, kwargs, dynamic_shapes)
        more = [subject.flat(each) for each in more_inputs]
        progress.stage("loading Torch-TensorRT")
        compiling.check_settings(settings)
        require_builder()
        plugin.load_extensions()
        options = plugin.current_options() or plugin.Options()
        options = options if exact_rounding is None else replace(options, exact_rounding=exact_rounding)
        options = options if prefer is None else replace(options, prefer=prefer)
        if subject.device is not None and subject.device.type == "cuda":
            settings.setdefault("device", subject.device)
        with (
            targets.building_for(gpu, settings.get("device"), settings.get("target_compute_capabilities")),
            bindings.for_tensorrts_own_runtime() if compiled.to_ship else nullcontext(),
            plugin.switched_to(None if stock else options),
            compiling.leaving_no_settings(),
            keeping_dynamic_sizes(model) if isinstance(model, ExportedProgram) else nullcontext(),
            torch.random.fork_rng(devices=[]),
        ):
            # TF32 would round fp32 operands to 10 bits, and hide smaller faults.
            report = _Check(subject, {"disable_tf32": True, **settings}, compiled).run(more)
        if report.failures and not report.nodes:
            first = report.failures[0]
            if advice := advice_after_failure(subject.submodules(), first.message):
                report.failures[0] = replace(first, message=f"{advice} {first.message}")
        return report


class _Check:
    def __init__(self, subject: Subject, settings: Mapping[str, Any], compiled: Compiled) -> None:
        self._subject, self._settings, self._target = subject, settings, targets.current()
        self._report = report = Report(
            "reference", versions={"trtparity": __version__, **versions()}, gpu=str(self._target)
        )
        if self._target.device is not None and (obstacle := running.obstacle(self._target)):
            self._use_the_evaluator(obstacle)
        elif self._target.device is not None:
            report.runner = "engine"
        self.compiled = compiled
        compiled.keep_engines |= report.runner == "engine"
        self._engines: Engines | None = None

    def _use_the_evaluator(self, obstacle: str) -> None:
        self._report.runner = "reference"
        self._report.notes.append(f"the evaluator ran in place of the engines, since {obstacle}")

    def run(self, more: list[list[Any]]) -> Report:
        subject, report = self._subject, self._report
        progress.stage("running eager PyTorch")
        wanted = subject.eager(subject.inputs)
        if subject.cuda_is_cpu:
            report.notes.append("the model names a CUDA device, and there is none, so it ran on the CPU")
        progress.stage("exporting")
        try:
            self._program = program = subject.export()
        except Exception as error:
            report.failures.append(failures.of_export(error))
            return report
        sizes = Sizes(program, subject.inputs)
        for inputs in more:
            subject.check_fit(program, sizes, inputs)
        for note in sizes.notes:
            self._note_unchecked(note)
        self._compile(program)
        if (report.failures or not report.engines) and sizes.is_too_wide():
            report.failures.insert(0, Failure("compile", _TOO_WIDE))
        if report.failures or not report.engines:
            return report
        self._compare(subject.inputs, wanted)
        self._explain_what_no_converter_causes(wanted)
        if report.ok:
            self._say_what_was_not_compared(wanted)
        for inputs in more:
            if report.ok:
                self._compare(inputs, subject.eager(inputs))
        self._compare_resized(sizes)
        if not report.ok and report.runs and sizes.is_frozen():
            report.failures.append(Failure("compile", _FROZEN))
        return report

    def _compile(self, program: ExportedProgram) -> None:
        report, compiled, inputs = self._report, self.compiled, self._subject.inputs
        progress.stage("compiling")
        try:
            with interrupts.never_lost():
                compiled.compile(copy_program(program), inputs, self._settings)
            networks = (each.network for each in compiled.partitions if each.error is None)
            if report.runner == "engine" and not all(bindings.binds(n, compiled.settings) for n in networks):
                self._use_the_evaluator("Torch-TensorRT's runtime binds no uint8 or FP8 tensor")
            if report.runner == "engine":
                self._engines = functools.partial(run, compiled.module, on_gpu=True)
        except HostError:
            raise
        except Exception as error:
            report.failures.append(failures.of_compile(report, program, error))
        if compiled.lowered and not report.nodes:
            with targets.shown_as_the_device():  # the report asks the validators again
                self._describe()

    def _describe(self) -> None:
        report, compiled = self._report, self.compiled
        report.nodes = outcomes.node_reports(compiled, plugin.current_options() is not None)
        report.constants = outcomes.constant_elements(compiled)
        built = [each for each in compiled.partitions if each.error is None]
        report.engines, report.engine_bytes = len(built), sum(each.engine_bytes for each in built)
        report.failures += failures.of_partitions(compiled)
        describe_plan(report, compiled, self._subject.inputs)
        is_for_turing = (7, 5) in self._target.capabilities and releases.is_rtx()
        if is_for_turing and any("float32" in each.reads and "conv" not in each.op for each in report.layers):
            report.warnings.append(_NO_FP32_ON_TURING)

    def _compare(self, inputs: Sequence[Any], wanted: Call) -> None:
        report, shapes = self._report, text.shapes(shapes_of(inputs))
        progress.stage(f"comparing at {shapes}")
        try:
            verdict = judge(self.compiled, inputs, wanted, self._engines)
        except Exception as error:
            report.failures.append(failures.of_run(report, self.compiled, error, shapes))
            return
        report.runs.append(verdict.run)
        report.differences += verdict.differences
        named = {(each.node, each.reason) for each in report.exemptions}
        report.exemptions += [each for each in verdict.exemptions if (each.node, each.reason) not in named]
        if len(report.runs) == 1 or verdict.differences:
            report.nodes = [replace(each, error=verdict.node_errors.get(each.name)) for each in report.nodes]
        if verdict.export_differs:
            report.failures.append(failures.of_exported_graph(report, self._program, inputs))
        if verdict.first_divergence is not None:
            report.first_divergence = outcomes.blamed(verdict.first_divergence, self.compiled, report.nodes)

    def _explain_what_no_converter_causes(self, wanted: Call) -> None:
        report, compiled = self._report, self.compiled
        # A random op moves eager's reruns too, and so would pass for rounding.
        is_off = report.differences or any(not each.error <= _SLIGHT for each in report.runs)
        if is_off and not self._repeats(wanted):
            report.first_divergence, report.exemptions, report.failures = None, [], [Failure("run", _RANDOM)]
        if plugin.current_options() is None and (lost := compiling.dropped_writes(compiled.module)):
            report.failures.append(Failure("run", _STATE_IS_LOST.format(", ".join(lost))))

    def _say_what_was_not_compared(self, wanted: Call) -> None:
        report = self._report
        if _is_all_nan(self._subject.inputs) or _is_all_nan(wanted.outputs) or not wanted.outputs:
            report.failures.append(Failure("run", _NOTHING_COMPARED))
            return
        for name, each in results_of(Call(wanted.outputs, [])).items():
            if not each.numel() or _is_all_nan([each]):
                report.notes.append(f"{name} holds no number in eager, so none of its values was compared")

    def _repeats(self, wanted: Call) -> bool:
        first, second = results_of(wanted), results_of(self._subject.eager(self._subject.inputs))
        pairs = zip(first.values(), second.values(), strict=False)
        return all(a.shape == b.shape and not beyond_tolerance(a, b).any() for a, b in pairs)

    def _compare_resized(self, sizes: Sizes) -> None:
        report = self._report
        tried = [each.input_shapes for each in report.runs]
        for inputs in sizes.others(tried) if report.ok else ():
            tried.append(shapes_of(inputs))
            try:
                wanted = self._subject.eager(inputs)
            except InputError as error:
                self._note_unchecked(
                    f"the shapes {text.shapes(tried[-1])} were skipped: once resized, {error}"
                )
                continue
            self._compare(inputs, wanted)
            if not report.ok:
                break

    def _note_unchecked(self, note: str) -> None:
        self._report.notes.append(f"{note}; pass inputs of your own in more_inputs, or with --inputs")


def _is_all_nan(values: Sequence[Any]) -> bool:
    """An empty tensor does not count, since its shape is all that it has to show."""
    tensors = [each for each in values if isinstance(each, torch.Tensor) and each.numel()]
    return bool(tensors) and all(widened(each).isnan().all() for each in tensors)
