"""The steps of `check`. Whatever goes wrong after the inputs were accepted is a finding, not an exception."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule

from trtparity import plugin
from trtparity._host import buffers, compiling
from trtparity._host.building import require_builder
from trtparity._host.loading import HostError, versions
from trtparity._version import __version__
from trtparity.checking import outcomes
from trtparity.checking.compare import compare_output
from trtparity.checking.compiled import Compiled, run
from trtparity.checking.layer_report import describe_plan
from trtparity.checking.parity import Call, judge
from trtparity.checking.sizes import other_sizes, shapes_of
from trtparity.checking.subject import InputError, Subject, first_line
from trtparity.graph.copying import copy_program
from trtparity.graph.marks import Verdict
from trtparity.preparing import needs_preparing
from trtparity.reference import EvaluationError
from trtparity.report import Failure, Report

_RANDOM = "two eager runs on the same inputs differ; call .eval(), and pass random values and state as inputs"
_EXPORT_DIFFERS = (
    "run eagerly, the exported and decomposed graph already differs from the model, so no converter is at "
    "fault; compare torch.export's result with the model"
)
_STATE_IS_LOST = (
    "the model writes to its buffers ({}), and Torch-TensorRT's module never updates them, so only a first "
    "call matches; call .eval(), or pass the state in and out as tensors"
)


def check(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: tuple[Any, ...],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    exact_rounding: bool | None = None,
    prefer: str | None = None,
    stock: bool = False,
    **settings: Any,
) -> Report:
    """Compiles `model` with the plugin on, runs it beside eager PyTorch on the CPU, and explains.

    `settings` go to `torch_tensorrt.dynamo.compile`. `exact_rounding` and `prefer` default to `enable`'s.
    With `stock`, the plugin is off. The engines run if there is a CUDA device, and the evaluator otherwise.
    """
    subject = Subject(model, args, kwargs, dynamic_shapes)
    compiling.check_settings(settings)
    require_builder()
    plugin.load_extensions()
    options = plugin.current_options() or plugin.Options()
    options = options if exact_rounding is None else replace(options, exact_rounding=exact_rounding)
    options = options if prefer is None else replace(options, prefer=prefer)
    # TF32 would round fp32 operands to 10 bits, and hide smaller faults.
    settings = {"disable_tf32": True, **settings}
    report = Report(
        "engine" if torch.cuda.is_available() else "reference",
        versions={"trtparity": __version__, **versions()},
    )
    with plugin.switched_to(None if stock else options), torch.random.fork_rng(devices=[]):
        _check(report, subject, settings)
    if (
        report.failures
        and not report.nodes
        and needs_preparing(subject.submodules(), report.failures[0].message)
    ):
        advice = f"Check trtparity.prepare(model) instead. {report.failures[0].message}"
        report.failures[0] = replace(report.failures[0], message=advice)
    return report


def _check(report: Report, subject: Subject, settings: Mapping[str, Any]) -> None:
    wanted = subject.eager(subject.inputs)
    try:
        program = subject.export()
    except Exception as error:
        report.failures.append(Failure("export", f"torch.export raised {first_line(error)}"))
        return
    others = other_sizes(program, subject.inputs)
    for_device = copy_program(program) if report.runner == "engine" else None
    compiled = _compile(report, program, subject.inputs, settings)
    if report.failures or not report.engines:
        return
    engines = None
    try:
        if for_device is not None:
            engines = compiling.compile_program(
                move_to_device_pass(for_device, compiling.device_of(compiled.settings)),
                subject.inputs,
                settings,
            )
    except Exception as error:
        report.failures.append(Failure("compile", f"Torch-TensorRT raised {first_line(error)}"))
        return
    _compare(report, compiled, engines, subject.inputs, wanted)
    if report.differences and not _repeats(subject, wanted):
        report.first_divergence, report.failures = None, [Failure("run", _RANDOM)]
    if lost := buffers.never_updated(compiled.module) if not outcomes.has_observers(compiled) else None:
        report.failures.append(Failure("run", _STATE_IS_LOST.format(", ".join(lost))))
    for inputs in others:
        if not report.ok:
            return
        try:
            wanted = subject.eager(inputs)
        except InputError as error:
            message = f"at the declared shapes {shapes_of(inputs)}, {error}; narrow the dynamic range"
            report.failures.append(Failure("run", message))
        else:
            _compare(report, compiled, engines, inputs, wanted)


def _repeats(subject: Subject, wanted: Call) -> bool:
    again = zip(subject.eager(subject.inputs)[0], wanted[0], strict=False)
    return not any(compare_output("", second, first, None, truncated=False) for second, first in again)


def _compile(
    report: Report, program: ExportedProgram, inputs: Sequence[Any], settings: Mapping[str, Any]
) -> Compiled:
    compiled = Compiled()
    try:
        compiled.compile(program, inputs, settings)
    except HostError:
        raise
    except Exception as error:
        if (node := getattr(error, "node", None)) is not None:  # a frontend or a check
            report.nodes.append(outcomes.describe(node, Verdict("failed", str(error))))
            report.failures.append(Failure("convert", str(error), node.name))
            return compiled
        returns = (value for value in program.graph_signature.user_outputs if not isinstance(value, str))
        advice = "".join({"; it compiles only models whose outputs are all tensors" for _ in returns})
        report.failures.append(Failure("compile", f"Torch-TensorRT raised {first_line(error)}{advice}"))
    if compiled.lowered:
        _describe(report, compiled)
        describe_plan(report, compiled, inputs)
    return compiled


def _describe(report: Report, compiled: Compiled) -> None:
    plugin_on = plugin.current_options() is not None
    report.nodes = outcomes.node_reports(compiled, plugin_on)
    nodes = {node.name: node for node in report.nodes}
    report.constants = outcomes.constant_elements(compiled)
    for partition in compiled.partitions:
        if partition.error is None:
            report.engines += 1
            report.engine_bytes += partition.engine_bytes
            continue
        node = partition.failed_node
        converted = len(partition.layers) == len(partition.nodes)
        is_stock = (
            node is not None
            and node.op == "call_function"
            and not (plugin_on and outcomes.has_our_converter(node))
        )
        blame = (
            "Torch-TensorRT's own conversion is at fault: "
            if is_stock or not any(map(outcomes.has_our_converter, partition.nodes))
            else ""
        )
        name = node.name if node is not None and node.name in nodes else ""
        report.failures.append(
            Failure("build" if converted else "convert", f"{blame}{partition.error}", name, partition.name)
        )


def _compare(
    report: Report, compiled: Compiled, engines: GraphModule | None, inputs: Sequence[Any], wanted: Call
) -> None:
    try:
        if engines is None:
            got = run(compiled.module, inputs)
        else:
            got = run(engines, inputs, device=compiling.device_of(compiled.settings))
        uses_tf32 = engines is not None and not compiled.settings.disable_tf32
        parity = judge(compiled, inputs, got, wanted, torch.float16 if uses_tf32 else None)
    except Exception as error:
        report.failures.append(_run_failure(report, compiled, error, inputs))
        return
    report.runs.append(parity.run)
    report.differences += parity.differences
    if parity.export_differs:
        report.failures.append(Failure("export", _EXPORT_DIFFERS))
    if parity.first_divergence is not None:
        report.first_divergence = outcomes.blamed(parity.first_divergence, compiled, report.nodes)


def _run_failure(report: Report, compiled: Compiled, error: Exception, inputs: Sequence[Any]) -> Failure:
    message = f"with inputs of shapes {shapes_of(inputs)}: {first_line(error)}"
    for partition in compiled.partitions if isinstance(error, EvaluationError) else ():
        if (node := partition.node_named_in(str(error))) is not None:
            failed: dict[str, Any] = {"outcome": "failed", "reason": str(error)}
            report.nodes = [
                replace(each, **failed) if each.name == node.name else each for each in report.nodes
            ]
            return Failure("run", message, node.name, partition.name)
    return Failure("run", message)
