"""A `Report` as text. Equal findings are grouped and long lists cut, so that any model fits a screen."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from trtparity.report.findings import Difference, Findings, LayerReport, NodeReport

_WIDTH = 110
_MOST_GROUPS = 4
_MOST_CHARACTERS = 420
_RUNNERS = {"engine": "TensorRT engines on the GPU", "reference": "the CPU evaluator (no GPU kernel ran)"}

Row = TypeVar("Row")


def render(report: Findings) -> str:
    sections = (_summary, _failures, _differences, _warnings, _nodes, _layers)
    lines = [line for section in sections for line in section(report)]
    return "\n".join(_wrapped(line) for line in lines)


def _wrapped(line: str) -> str:
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    line = line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."
    return textwrap.fill(line, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _size(count: int | None) -> str:
    if count is None:
        return "unknown bytes"
    return (
        f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count // 1000} kB" if count >= 1000 else f"{count} B"
    )


def _summary(report: Findings) -> Iterator[str]:
    if report.ok:
        yield "OK: matches eager PyTorch"
    elif report.failures or report.differences:
        yield "FAILED" if report.failures else "DIFFERS from eager PyTorch"
    else:
        yield "NOT CHECKED: no engine was built"
    yield f"  engines: {report.engines} ({_size(report.engine_bytes)})"
    if report.engines and not report.kernels:
        yield "  plan:    unknown"
    elif report.engines:
        memory = f"{_size(report.bytes_moved)} moved a call, {_size(report.activation_bytes)} for activations"
        yield f"  plan:    {_counted(len(report.kernels), 'kernel')}, {memory} (not a measured time)"
    outcomes = Counter(node.outcome for node in report.nodes)
    if outcomes:
        yield f"  nodes:   {', '.join(f'{count:,} {outcome}' for outcome, count in sorted(outcomes.items()))}"
    if report.runs:
        worst = max(report.runs, key=lambda run: run.error)
        spread = "" if worst.spread is None else f", eager's own spread {worst.spread:.2g}"
        yield f"  ran on:  {_RUNNERS[report.runner]}, at {_counted(len(report.runs), 'size')}"
        yield f"  error:   {worst.error:.2g} end to end (relative RMS){spread}"


def _place(node: NodeReport) -> str:
    parts = [
        f"in {node.module}" if node.module else "",
        f"at {os.path.basename(node.line)}" if node.line else "",
    ]
    return " ".join([f'"{node.name}"', *filter(None, parts)])


def _failures(report: Findings) -> Iterator[str]:
    nodes = {node.name: node for node in report.nodes}
    for failure in report.failures[:2]:
        node = nodes.get(failure.node)
        subject = f"{node.op} {_place(node)}" if node else failure.partition
        yield f"Failed to {failure.stage} {subject}".rstrip()
        yield f"  {' '.join(failure.message.split())}"
    if len(report.failures) > 2:
        yield f"  and {_counted(len(report.failures) - 2, 'more failure')}: see report.failures"


def _difference(difference: Difference) -> Iterator[str]:
    counts = (
        f"{difference.count:,} of {_counted(difference.total, 'value')} differ"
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
    shapes = ", ".join(str(tuple(shape)) for shape in report.differences[0].input_shapes)
    node = report.first_divergence
    yield f"First divergence: {node.op} {_place(node)}" if node else "No single node diverges"
    yield f"  inputs: {shapes}"
    for difference in report.differences[:3]:
        yield from _difference(difference)
    if report.failures:
        return
    if report.differences[0].where.startswith("input"):
        yield "  next: the engine does not write to its inputs; return the new value instead."
    elif node is None:
        yield "  next: small errors add up, or the host changed the graph; check the model's parts alone."
    elif node.outcome == "stock" and not node.reason:
        yield (
            "  next: Torch-TensorRT's own converter is at fault. Keep the op in PyTorch with "
            f"torch_executed_ops={{'torch.ops.{node.op}'}}, or replace it with trtparity.converter."
        )
    else:
        yield "  next: correct the converter or frontend of this op, or refuse such nodes in its check."


def _groups(
    title: str, rows: Sequence[Row], key: Callable[[Row], str], place: Callable[[Row], str]
) -> Iterator[str]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    if groups:
        yield title
    for text, members in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]:
        yield f"  {len(members):,} x {text}"
        if where := place(members[0]):
            yield f"      {'first: ' if len(members) > 1 else ''}{where}"
    if len(groups) > _MOST_GROUPS:
        yield f"  and {_counted(len(groups) - _MOST_GROUPS, 'more kind')}: see to_json()"


def _nodes(report: Findings) -> Iterator[str]:
    refused = [node for node in report.nodes if node.outcome == "refused"]
    ops: dict[str, dict[str, None]] = {}
    for node in refused:
        ops.setdefault(node.reason, {})[node.op] = None

    def with_ops(node: NodeReport) -> str:
        names = list(ops[node.reason])
        more = f" and {_counted(len(names) - 3, 'more op')}" if len(names) > 3 else ""
        return f"{', '.join(names[:3])}{more}: {node.reason}"

    yield from _groups("Left in PyTorch", refused, with_ops, _place)
    noted = [node for node in report.nodes if node.outcome in ("native", "emulated") and node.reason]
    yield from _groups(
        "Converted with a note", noted, lambda node: f"{node.outcome}: {node.reason}", lambda _: ""
    )


def _warnings(report: Findings) -> Iterator[str]:
    return (f"Warning: {each}" for each in report.warnings)


def _layer(layer: LayerReport) -> str:
    kernel = f"; its kernel reads {' x '.join(layer.reads)}" if layer.reads else ""
    advice = f": {layer.advice}" if layer.advice else ""
    return f"{layer.quantization} ({' x '.join(layer.operands)}{kernel}){advice}"


def _layers(report: Findings) -> Iterator[str]:
    yield from _groups(
        "Matmuls and convolutions",
        report.layers,
        _layer,
        lambda layer: f'"{layer.name}"{" in " * bool(layer.module)}{layer.module}' if layer.advice else "",
    )
