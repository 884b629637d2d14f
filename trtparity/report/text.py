"""A `Report` as text. Equal findings are grouped and long lists cut, so that any model fits a screen."""

from __future__ import annotations

import itertools
import math
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from trtparity.report.findings import (
    OFFSETS_CANCEL,
    REPAIRED,
    Difference,
    Exemption,
    Failure,
    Findings,
    LayerReport,
    NodeReport,
)

_WIDTH = 110
_MOST_GROUPS = 4
_MOST_CHARACTERS = 420
_RUNNERS = {"engine": "TensorRT engines on the GPU", "reference": "the CPU evaluator (no GPU kernel ran)"}
_PASSES = {
    "outputs": "OK: matches eager PyTorch",
    "nodes": "OK node by node: the outputs could not be compared with eager PyTorch's",
    "nothing": "NOT CHECKED: built, but nothing was compared with eager PyTorch",
}

Row = TypeVar("Row")


def render(report: Findings) -> str:
    sections = (_summary, _failures, _differences, _limits, _warnings, _nodes, _layers, _bindings)
    lines = [line for section in sections for line in section(report)]
    return "\n".join(_wrapped(line) for line in lines)


def printable(text: str) -> str:
    """Control characters, such as an escape code in a module's name, spelt out."""
    return (
        text
        if text.isprintable()
        else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    )


def _wrapped(line: str) -> str:
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    line = printable(line)
    line = line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."
    return textwrap.fill(line, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int | None) -> str:
    if count is None:
        return "unknown bytes"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count // 1000} kB" if count >= 1000 else f"{count} B"


def share(ours: int | None, floats: int | None) -> str:
    return f" (quantized: {ours / floats:.0%})" if ours is not None and floats else ""


def arithmetic(multiply_adds: Mapping[str, int]) -> str:
    def short(count: int) -> str:
        if count >= 1e9:
            return f"{count / 1e9:,.1f} G"
        return f"{count / 1e6:,.1f} M" if count >= 1e6 else f"{count:,}"

    return f"{' and '.join(f'{short(n)} {name}' for name, n in multiply_adds.items()) or 'no'} multiply-adds"


def shapes(input_shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join(str(tuple(shape)) for shape in input_shapes)


def headline(report: Findings) -> str:
    if report.ok:
        return _PASSES[report.compared]
    if report.failures or report.differences:
        return "FAILED" if report.failures else "DIFFERS from eager PyTorch"
    return "NOT CHECKED: no engine was built"


def facts(report: Findings) -> Iterator[tuple[str, str]]:
    yield "engines", f"{report.engines} ({size(report.engine_bytes)})"
    if report.gpu:
        yield "target", f"compute capability {report.gpu}"
    if report.engines and not report.kernels:
        yield "plan", "unknown"
    elif report.engines:
        memory = f"{size(report.bytes_moved)} moved a call, {size(report.activation_bytes)} for activations"
        left = sum(node.outcome == "refused" for node in report.nodes)
        uncounted = f"; the work of {counted(left, 'node')} in PyTorch is not counted" if left else ""
        yield "plan", f"{counted(len(report.kernels), 'kernel')}, {memory} (not a measured time){uncounted}"
    if report.untested_nodes:
        yield (
            "untested",
            f"{counted(report.untested_nodes, 'node')} that a plain compile converts without testing",
        )
    if report.multiply_adds:
        yield "work", arithmetic(report.multiply_adds)
    if report.float_engine_bytes is not None:
        moved, stored = (
            share(report.bytes_moved, report.float_bytes_moved),
            share(report.engine_bytes, report.float_engine_bytes),
        )
        yield (
            "float",
            (
                f"{size(report.float_bytes_moved)} moved a call{moved}, "
                f"{size(report.float_engine_bytes)} of engines{stored}, "
                f"{arithmetic(report.float_multiply_adds)}"
            ),
        )
    if report.time_against_float is not None:
        yield (
            "time",
            f"{report.time_against_float:.2f} of the float model's (an estimate from bytes and arithmetic)",
        )
    for index, each in enumerate(report.profiles):
        usual = ", ".join(
            f"{name} {tuple(ends[1])}" for name, ends in itertools.islice(each.shapes.items(), 3)
        )
        yield (
            f"profile {index}",
            f"{counted(len(each.kernels), 'kernel')}, {size(each.bytes_moved)} moved at {usual}",
        )
    if outcomes := Counter(node.outcome for node in report.nodes):
        yield "nodes", ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items()))
    if report.runs:
        worst = max(report.runs, key=lambda run: (math.isnan(run.error), run.error))
        spread = "" if worst.spread is None else f", eager's own spread {worst.spread:.2g}"
        yield "ran on", f"{_RUNNERS[report.runner]}, at {counted(len(report.runs), 'size')}"
        yield "error", f"{worst.error:.2g} end to end (relative RMS){spread}"


def _summary(report: Findings) -> Iterator[str]:
    yield headline(report)
    yield from (f"  {name + ':':8} {value}" for name, value in facts(report))


def place(node: NodeReport | Exemption) -> str:
    parts = [
        f"in {node.module}" if node.module else "",
        f"at {os.path.basename(node.line)}" if node.line else "",
    ]
    return " ".join([f'"{node.node if isinstance(node, Exemption) else node.name}"', *filter(None, parts)])


def findings(report: Findings) -> Iterator[list[str]]:
    """The lines of each failure, and then those of the differences."""
    nodes = {node.name: node for node in report.nodes}
    yield from (_failure(each, nodes.get(each.node)) for each in report.failures)
    if report.differences:
        yield list(_differences(report))


def _failure(failure: Failure, node: NodeReport | None) -> list[str]:
    at = f" at {os.path.basename(failure.line)}" if failure.line else ""
    subject = f"{node.op} {place(node)}" if node else f"{failure.node or failure.partition}{at}".strip()
    return [f"Failed to {failure.stage} {subject}".rstrip(), f"  {' '.join(failure.message.split())}"]


def _failures(report: Findings) -> Iterator[str]:
    for lines in itertools.islice(findings(report), min(len(report.failures), 2)):
        yield from lines
    if len(report.failures) > 2:
        yield f"  and {counted(len(report.failures) - 2, 'more failure')}: see report.failures"


def _difference(difference: Difference) -> Iterator[str]:
    counts = (
        f"{difference.count:,} of {counted(difference.total, 'value')} differ"
        if difference.total
        else "differs"
    )
    yield f"  {difference.where}: {counts} ({difference.rule})"
    at = f"worst at index {tuple(difference.index)}: " if difference.total else ""
    steps = "" if difference.steps is None else f", {difference.steps:g} quantization step(s) apart"
    yield f"    {at}got {difference.got}, wanted {difference.wanted}{steps}"


def _differences(report: Findings) -> Iterator[str]:
    if not report.differences:
        return
    node = report.first_divergence
    yield f"First divergence: {node.op} {place(node)}" if node else "No single node diverges"
    yield f"  inputs: {shapes(report.differences[0].input_shapes)}"
    for difference in report.differences[:3]:
        yield from _difference(difference)
    if report.failures:
        return
    where = report.differences[0].where
    if where.startswith("input"):
        yield "  next: the engine does not write to its inputs as eager does; return the new value instead."
    elif where.startswith("self."):
        yield "  next: the compiled module updates that state unlike eager; pass it in and out as a tensor."
    elif node is None and not report.differences[0].total:
        yield "  next: the compiled module's result has another form; return only computed tensors."
    elif node and node == report.first_overflow:
        yield f"  next: {node.reason}."
    elif node is None:
        yield "  next: small errors add up, or the graph was changed; check the model's parts alone."
    elif node.reason == OFFSETS_CANCEL:
        yield f"  next: {OFFSETS_CANCEL}; pass exact_rounding=True, or quantize symmetrically."
    elif node.outcome == "stock" and not node.reason:
        yield (
            "  next: Torch-TensorRT's own converter is at fault. Keep the op in PyTorch with "
            f"torch_executed_ops={{'torch.ops.{node.op}'}}, or replace it with trtparity.converter."
        )
    else:
        yield "  next: correct the converter, frontend or repair of this op, or have it refuse such nodes."


def _groups(
    title: str, rows: Sequence[Row], key: Callable[[Row], str], place_of: Callable[[Row], str]
) -> Iterator[str]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    if groups:
        yield title
    for text, members in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]:
        yield f"  {len(members):,} x {text}"
        if where := place_of(members[0]):
            yield f"      {'first: ' if len(members) > 1 else ''}{where}"
    if len(groups) > _MOST_GROUPS:
        yield f"  and {counted(len(groups) - _MOST_GROUPS, 'more kind')}: see to_json()"


def _nodes(report: Findings) -> Iterator[str]:
    refused = [node for node in report.nodes if node.outcome == "refused"]
    ops: dict[str, dict[str, None]] = {}
    for node in refused:
        ops.setdefault(node.reason, {})[node.op] = None

    def with_ops(node: NodeReport) -> str:
        names = list(ops[node.reason])
        more = f" and {counted(len(names) - 3, 'more op')}" if len(names) > 3 else ""
        return f"{', '.join(names[:3])}{more}: {node.reason}"

    yield from _groups("Left in PyTorch", refused, with_ops, place)
    noted = [node for node in report.nodes if node.outcome in ("native", "emulated") and node.reason]
    yield from _groups(
        "Converted with a note", noted, lambda node: f"{node.outcome}: {node.reason}", lambda _: ""
    )
    repaired = [node for node in report.nodes if node.outcome == "stock" and node.reason.startswith(REPAIRED)]
    costs = _costs_of_repairs(report, repaired)
    yield from _groups(
        "Rewritten so that Torch-TensorRT converts them correctly",
        repaired,
        lambda node: node.reason + costs.get(node.reason, ""),
        place,
    )


def _costs_of_repairs(report: Findings, repaired: Sequence[NodeReport]) -> dict[str, str]:
    """By each repair's reason, the kernels of its nodes alone. A matmul or an attention was there before."""
    layers = {layer.name for layer in report.layers}
    reasons = {node.name: node.reason for node in repaired if node.name not in layers}
    own: dict[str, list[int]] = {}
    for kernel in report.kernels:
        reason, *others = {reasons.get(name) for name in kernel.nodes} or {None}
        if reason and not others:
            own.setdefault(reason, []).append(kernel.bytes_moved or 0)
    return {
        reason: f" ({counted(len(moved), 'kernel')} of its own, {size(sum(moved))} moved)"
        for reason, moved in own.items()
    }


def _limits(report: Findings) -> Iterator[str]:
    yield from _groups("Allowed to differ", report.exemptions, lambda each: each.reason, place)
    yield from (f"Note: {each}" for each in report.notes[:_MOST_GROUPS])
    if len(report.notes) > _MOST_GROUPS:
        yield f"  and {counted(len(report.notes) - _MOST_GROUPS, 'more note')}: see report.notes"


def _warnings(report: Findings) -> Iterator[str]:
    return (f"Warning: {each}" for each in report.warnings)


def _layer(layer: LayerReport) -> str:
    kernel = f"; its kernel reads {' x '.join(layer.reads)}" if layer.reads else ""
    advice = f": {layer.advice}" if layer.advice else ""
    return f"{layer.quantization} ({' x '.join(layer.operands)}{kernel}){advice}"


def _bindings(report: Findings) -> Iterator[str]:
    """Lists every binding, since the engine's caller needs each."""
    if report.bindings:
        yield "The engine's inputs and outputs"
    for each in report.bindings:
        ends = f", from {tuple(each.smallest)} to {tuple(each.largest)}" if each.largest else ""
        alias = f", in the memory of {each.alias}" if each.alias else ""
        yield f"  {each.role:6} {each.name}: {each.dtype} {tuple(each.shape)}{ends}{alias}"


def _place_of_advice(layer: LayerReport) -> str:
    if not layer.advice:
        return ""
    return f'"{layer.name}" in {layer.module}' if layer.module else f'"{layer.name}"'


def _layers(report: Findings) -> Iterator[str]:
    yield from _groups(
        "Matmuls and convolutions",
        report.layers,
        _layer,
        _place_of_advice,
    )
