"""The steps of `check`. Whatever goes wrong after the inputs were accepted is a finding, not an exception."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from trtparity import plugin, progress
from trtparity._host.builder import host_memory, targets
from trtparity._host.builder.building import require_builder, streaming_large_engines
from trtparity._host.call import bindings
from trtparity._host.call.signature import require_separate
from trtparity._host.engines import compiling, running
from trtparity._host.loading import HostError
from trtparity._host.patches.devices import showing_the_target
from trtparity._host.releases import versions
from trtparity._host.silence import quiet_libraries
from trtparity._version import __version__
from trtparity.checking.explain import failures, outcomes
from trtparity.checking.explain.against_float import compare_with_float
from trtparity.checking.explain.kernels import describe_plan, plan_at
from trtparity.checking.inputs.profiles import read_profiles
from trtparity.checking.inputs.sizes import Sizes, user_inputs
from trtparity.checking.inputs.subject import InputError, Subject
from trtparity.checking.running import interrupts
from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.trials import Trials
from trtparity.graph.borrowing import keeping_dynamic_sizes
from trtparity.graph.copying import copy_program
from trtparity.graph.marks import UNTESTED
from trtparity.preparing import advice_after_failure
from trtparity.report import Failure, Report

_TOO_WIDE = "TensorRT takes no size above 2**31 - 1; lower the max of that Dim"
_FROZEN = (
    "a decomposition froze a dynamic size at the example's, so the engine takes no other size; look for "
    "an op that loops over that axis, such as scatter_add, or a write through unbind"
)
_NOT_COMPARED = (
    "the check was off, so this is as tested as a plain compile, which tries single nodes and computes no "
    "matmul or convolution; check a copy of the model with fewer layers"
)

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
    gpu: str | Sequence[str] | None = None,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    output_names: Sequence[str] | None = None,
    against_float: bool = False,
    sizes: Literal["all", "given"] = "all",
    stock: bool = False,
    verbose: bool = False,
    _compiled: Compiled | None = None,
    **settings: Any,
) -> Report:
    """Compiles `model` with the plugin on, runs it beside eager PyTorch, and explains.

    `more_inputs` are checked too: each is a tuple like `args`, or a pair of `args` and `kwargs`.
    With `sizes="given"`, no inputs are checked but those.
    `settings` go to `torch_tensorrt.dynamo.compile`. `exact_rounding` and `prefer` default to `enable`'s.
    With `stock`, the plugin is off. With `verbose`, the libraries' warnings are printed.
    `gpu` is the compute capability to build for, such as "8.6"; the default is the device's, else 12.0.
    A list of them gives one engine for all. `profiles` are optimization profiles, each with the min,
    opt and max shape by input name. `output_names` name the engines' results.
    With `against_float`, the report also has the plan of the same model without quantization.
    The engines run if the device present can run them, and the evaluator otherwise.
    """
    if sizes not in ("all", "given"):
        raise ValueError(f'sizes is {sizes!r}; pass "all", or "given" to check only your own inputs')
    compiled = _compiled or Compiled()  # `build` passes its own, to take the engines from
    with _one_at_a_time, nullcontext() if verbose else quiet_libraries(), progress.shown_on(sys.stderr):
        subject = Subject(model, args, kwargs, dynamic_shapes)
        more = [subject.flat(each) for each in more_inputs]
        targets.refuse_unknown(gpu)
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
            streaming_large_engines(),
            keeping_dynamic_sizes(model) if isinstance(model, ExportedProgram) else nullcontext(),
            torch.random.fork_rng(devices=[]),
        ):
            # On a GPU, TF32 would round fp32 operands to 10 bits, and hide smaller faults.
            steps = _Check(subject, {"disable_tf32": True, **settings}, compiled)
            report = steps.run(more, sizes == "all", profiles, output_names, against_float)
        if report.failures and not report.nodes:
            first = report.failures[0]
            if advice := advice_after_failure(subject.submodules(), first.message):
                report.failures[0] = replace(first, message=f"{advice} {first.message}")
        return report


def _read_names(names: Any, program: ExportedProgram) -> list[str]:
    if names is None:
        return []
    results = (spec.arg for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT")
    count = sum(not isinstance(each, ConstantArgument) for each in results)
    if (
        not isinstance(names, list | tuple)
        or len(names) != count
        or not all(x and isinstance(x, str) for x in names)
    ):
        raise InputError(
            f"output_names is {names!r:.60}; pass a list of {count}, one name for each output tensor"
        )
    taken = [*(node.name for node in user_inputs(program)), *names]
    if twice := next((each for each in names if taken.count(each) > 1), None):
        raise InputError(
            f"output_names has {twice!r}, which is also an input's or another output's; choose another"
        )
    return list(names)


class _Check:
    def __init__(self, subject: Subject, settings: Mapping[str, Any], compiled: Compiled) -> None:
        self._subject, self._settings, self._target = subject, settings, targets.current()
        self._compares = compiled.may_run
        self._report = report = Report(
            "reference", versions={"trtparity": __version__, **versions()}, gpu=str(self._target)
        )
        if self._target.device is not None and (obstacle := running.obstacle(self._target)):
            self._use_the_evaluator(obstacle)
        elif self._target.device is not None:
            report.runner = "engine"
        self.compiled, self._is_shipped = compiled, compiled.keep_engines
        compiled.keep_engines |= report.runner == "engine"

    def _use_the_evaluator(self, obstacle: str) -> None:
        self._report.runner = "reference"
        if self._compares:
            self._report.notes.append(f"the evaluator ran in place of the engines, since {obstacle}")

    def run(
        self,
        more: list[list[Any]],
        makes_up_inputs: bool,
        profiles: Any,
        output_names: Any,
        against_float: bool,
    ) -> Report:
        subject, report = self._subject, self._report
        # Only the partitions tell for certain what the builder needs, so a model at risk gets there first.
        is_at_risk = self._warn_if_too_large()
        first = self._run_eager() if self._compares and not is_at_risk else None
        progress.stage("exporting")
        try:
            program = subject.export(notes_changes=not self._compares)
        except Exception as error:
            report.failures.append(failures.of_export(error, first or Call([], [])))
            return report
        if subject.cuda_is_cpu:
            report.notes.append(
                "the model names a CUDA device, and this machine has none, so it ran on the CPU"
            )
        self._sizes = sizes = Sizes(program, subject.inputs)
        sizes.are_shipped = self._is_shipped
        self.compiled.profiles = sizes.profiles = read_profiles(profiles, sizes)
        self.compiled.output_names = _read_names(output_names, program)
        if profiles:
            subject.check_fit(program, sizes, subject.inputs)
        for inputs in more:
            subject.check_fit(program, sizes, inputs)
        self._compile(program)
        if (report.failures or not report.engines) and sizes.is_too_wide():
            report.failures.insert(0, Failure("compile", _TOO_WIDE))
        if report.ok:
            try:
                require_separate(subject.stored(), self.compiled.signature.state)
            except ValueError as error:
                report.failures.append(Failure("export", str(error)))
        if report.ok and not self._compares:
            self._without_comparing(program)
        elif report.ok:
            first = first or self._run_eager()
            progress.stage("comparing")
            trials = Trials(report, subject, program, self.compiled)
            trials.of_given_inputs(first, more)
            if makes_up_inputs:
                trials.of_made_up_inputs(sizes, first)
            trials.note_the_branches_not_taken()
            if not report.ok and sizes.is_frozen():
                report.failures.append(Failure("compile", _FROZEN))
        if against_float and report.engines:
            progress.stage("compiling the float model")
            profile = sizes.profile_of(subject.inputs) or 0
            compare_with_float(report, lambda: self._compile_again(program), subject.inputs, profile)
        return report

    def _warn_if_too_large(self) -> bool:
        weights = host_memory.least_bytes_in_an_engine(self._subject.weights())
        if shortage := host_memory.shortage(weights):
            progress.warn(f"the model is too large for one engine here: {shortage}; {host_memory.WAY_OUT}")
        return bool(shortage)

    def _run_eager(self) -> Call:
        progress.stage("running eager PyTorch")
        (first,) = self._subject.eager(self._subject.inputs)
        return first

    def _without_comparing(self, program: ExportedProgram) -> None:
        """Reports what is known with no run of the model."""
        report, sizes = self._report, self._sizes
        Trials(report, self._subject, program, self.compiled).of_merged_inputs()
        if sizes.is_frozen():
            report.failures.append(Failure("compile", _FROZEN))
        report.notes.append(_NOT_COMPARED)
        report.notes += [f"{each}; give its Dim a max" for each in sizes.assumed_limits()]

    def _compile(self, program: ExportedProgram) -> None:
        report, compiled, inputs = self._report, self.compiled, self._subject.inputs
        progress.stage("compiling")
        try:
            with interrupts.never_lost(), progress.part("Torch-TensorRT"):
                compiled.compile(copy_program(program), inputs, self._settings, self._subject.structure)
            networks = (each.network for each in compiled.partitions if each.error is None)
            if report.runner == "engine" and not all(bindings.binds(n, compiled.settings) for n in networks):
                self._use_the_evaluator("Torch-TensorRT's runtime binds no uint8 or FP8 tensor")
            compiled.runs_engines = report.runner == "engine"
        except HostError:
            raise
        except Exception as error:
            report.failures.append(failures.of_compile(report, program, error))
        if compiled.lowered and not report.nodes:
            with showing_the_target():  # the report asks the validators again
                self._describe()

    def _compile_again(self, program: ExportedProgram) -> Compiled:
        other, subject = Compiled(), self._subject
        other.profiles, other.may_run = self.compiled.profiles, self.compiled.may_run
        other.compile(copy_program(program), subject.inputs, self._settings, subject.structure)
        return other

    def _describe(self) -> None:
        report, compiled = self._report, self.compiled
        report.nodes = outcomes.node_reports(compiled, plugin.current_options() is not None)
        report.untested_nodes = sum(UNTESTED in node.meta for node in compiled.lowered)
        report.constants = outcomes.constant_elements(compiled)
        built = [each for each in compiled.partitions if each.error is None]
        report.engines, report.engine_bytes = len(built), sum(each.engine_bytes for each in built)
        report.failures += failures.of_partitions(compiled)
        sizes, inputs = self._sizes, self._subject.inputs
        for index, profile in enumerate(sizes.profiles):
            plan = plan_at(compiled, sizes.inputs_at(dict(profile[1])), index)
            report.profiles.append(replace(plan, shapes=sizes.shapes_in(profile)))
        describe_plan(report, compiled, inputs, sizes.profile_of(inputs) or 0)
