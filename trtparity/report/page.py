"""A `Report` as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from trtparity.report import text
from trtparity.report.findings import Findings, Kernel, NodeReport

_WIDTH, _HEIGHT = 960, 170
"""Of the plot. The strip above it has the same width, so that both show a node at the same place."""
_MOST_BARS = 320
_DECADES = 9
"""The plot's errors run from 1e-9 to 1."""


class _Shape(NamedTuple):
    x: float
    width: float
    kind: str
    title: str
    label: str = ""
    height: float = 0.0


def render(report: Findings) -> str:
    nodes = [each for each in report.nodes if each.partition or each.outcome in ("refused", "failed")]
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in report.kernels:
        for name in kernel.nodes:
            kernels[name].append(kernel)
    page: str = _template().render(
        report=report,
        text=text,
        nodes=nodes,
        strip=sorted(_strip(nodes), key=lambda shape: shape.kind != "engine"),  # thin fallbacks on top
        bars=list(_bars(nodes, report.first_divergence)),
        gridlines=[(_HEIGHT - _height(10.0**-power), power) for power in range(0, _DECADES, 2)],
        width=_WIDTH,
        height=_HEIGHT,
        kernels=kernels,
    )
    return page


@functools.cache
def _template() -> Any:
    import jinja2

    def as_text(value: Any) -> Any:
        return text.printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True,
        finalize=as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string((resources.files(__package__) / "page.html.jinja").read_text("utf-8"))


def _strip(nodes: Sequence[NodeReport]) -> Iterator[_Shape]:
    start = 0
    for (partition, failed), run in itertools.groupby(nodes, lambda n: (n.partition, n.outcome == "failed")):
        members = list(run)
        x, width = (count * _WIDTH / len(nodes) for count in (start, len(members)))
        kind = "fault" if failed else "engine" if partition else "fallback"
        title = (
            f"{partition or 'PyTorch'}: {text.counted(len(members), 'node')}, from {text.place(members[0])}"
        )
        label = f"{'engine' if partition else 'PyTorch'}, {text.counted(len(members), 'node')}"
        yield _Shape(
            round(x, 1), round(max(width, 3), 1), kind, title, label if width > 7 * len(label) else ""
        )
        start += len(members)


def _height(error: float) -> float:
    """On a log scale. An exact node gets a dash on the axis, and NaN the full height."""
    if not error < 1:
        return _HEIGHT
    return round(max(2, _HEIGHT * (1 + math.log10(error) / _DECADES)), 1) if error else 2


def _bars(nodes: Sequence[NodeReport], divergence: NodeReport | None) -> Iterator[_Shape]:
    """In a long graph, each bar stands for the worst of several neighbours."""
    step, wrong = max(math.ceil(len(nodes) / _MOST_BARS), 1), divergence and divergence.name
    for start in range(0, len(nodes), step):
        members = nodes[start : start + step]
        if measured := [each for each in members if each.error is not None or each.name == wrong]:
            node = max(measured, key=lambda each: (each.name == wrong, _height(each.error or 0)))
            slot = len(members) * _WIDTH / len(nodes)
            width = min(max(slot * 0.7, 2), 24)
            x = round(start * _WIDTH / len(nodes) + (slot - width) / 2, 1)
            kind = "fault" if node.name == wrong else "engine" if node.partition else "fallback"
            title = (
                f"{node.op} {text.place(node)}: {'differs' if node.error is None else f'{node.error:.2g}'}"
            )
            error = math.nan if node.error is None else node.error
            yield _Shape(
                x, round(width, 1), kind, title, node.name if kind == "fault" else "", _height(error)
            )
