"""Which types feed each matmul and convolution, and so whether a narrow kernel can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from trtparity.checking.compiled import Compiled, run
from trtparity.checking.kernels import has_dynamic_sizes, kernels_of
from trtparity.checking.outcomes import origin_of
from trtparity.checking.source import op_name
from trtparity.graph.layers import operands
from trtparity.graph.marks import PLAN
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.fusion import is_seen_through
from trtparity.quant import DEQUANTIZE, ROUND_TO_BLOCKS
from trtparity.report import LayerReport, NodeReport, Report


class _Feed(NamedTuple):
    type: str
    outcome: str
    """The dequantize's, or "float" where there is none."""
    reason: str
    constant: bool

    def __str__(self) -> str:
        return self.type if self.outcome in ("native", "float") else f"{self.outcome} {self.type}"


def describe_plan(report: Report, compiled: Compiled, inputs: Sequence[Any]) -> None:
    """Fills in the report's kernels and layers."""
    built = [each for each in compiled.partitions if each.error is None]
    if dynamic := list(filter(has_dynamic_sizes, built)):
        for partition in dynamic:
            partition.shapes = {}
        with suppress(Exception):  # the sizes stay unknown, and the comparison reports what failed
            run(compiled.module, inputs)
    plans = [each.plan for each in built if each.plan]
    if plans and len(plans) == len(built):
        report.kernels = [kernel for each in built for kernel in kernels_of(each)]
        report.bytes_moved = _total([kernel.bytes_moved for kernel in report.kernels])
        report.activation_bytes = _total([plan.activation_bytes for plan in plans])
    report.layers = list(layer_reports(compiled.lowered, {node.name: node for node in report.nodes}))


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def layer_reports(lowered: Iterable[Node], nodes: Mapping[str, NodeReport]) -> Iterator[LayerReport]:
    constant: set[Node] = set()
    dequantized: dict[Node, Node] = {}
    quantized_results: set[Node] = set()

    def feed(node: Node) -> _Feed:
        if (source := dequantized.get(node)) is None:
            return _Feed(str(value_of(node).dtype).removeprefix("torch."), "float", "", node in constant)
        if PLAN not in source.meta:  # ModelOpt's op, with the plugin off
            return _Feed("Q/DQ", "native", "", node in constant)
        report, plan = nodes[source.name], source.meta[PLAN]
        outcome = "emulated" if plan.scaling == "unit" and report.outcome == "native" else report.outcome
        return _Feed(plan.element, outcome, report.reason, node in constant)

    lowered = list(lowered)
    is_quantized = any(node.target is DEQUANTIZE for node in lowered)
    for node in lowered:
        inputs = node.all_input_nodes
        if node.op != "placeholder" and all(each in constant for each in inputs):
            constant.add(node)
        if node.target in (DEQUANTIZE, ROUND_TO_BLOCKS) or str(node.target) == "tensorrt.quantize_op.default":
            dequantized[node] = node
        elif is_seen_through(node) and inputs and inputs[0] in dequantized:
            dequantized[node] = dequantized[inputs[0]]
        if feeds := [feed(each) for each in operands(node)]:
            quantization, advice = _judge(feeds, is_quantized)
            if quantization in ("native", "emulated"):
                quantized_results.add(node)
        elif node.target is torch.ops.aten.add.Tensor and _is_residual(node, constant, quantized_results):
            feeds = [feed(each) for each in inputs]
            bare = [each for each in inputs if each not in dequantized and each not in quantized_results]
            if not bare:
                continue
            quantization, advice = (
                "partial",
                "the skip of this residual add is not fed by Q/DQ; quantize it too",
            )
        else:
            continue
        yield LayerReport(
            node.name,
            op_name(node.target),
            list(map(str, feeds)),
            quantization,
            advice,
            origin_of(node).module,
        )


def _is_residual(node: Node, constant: set[Node], quantized_results: set[Node]) -> bool:
    inputs = node.all_input_nodes
    return (
        len(inputs) == 2
        and not constant.intersection(inputs)
        and bool(quantized_results.intersection(inputs))
    )


def _judge(feeds: list[_Feed], is_quantized: bool) -> tuple[Any, str]:
    floats = [each for each in feeds if each.outcome == "float"]
    if len(floats) == len(feeds):
        return (
            "float",
            "not fed by Q/DQ; quantize its operands to run it on a narrow kernel" if is_quantized else "",
        )
    if any(each.constant for each in floats):
        return "partial", "its weight is float; trtparity.ptq.complete_groups quantizes it"
    if floats and all(each.constant for each in feeds if each not in floats):
        return (
            "weights only",
            "the weight stays narrow, the arithmetic is float; quantize its input for a narrow kernel",
        )
    if floats:
        return "partial", "an operand is not fed by Q/DQ; quantize it too"
    obstacles = [each.reason for each in feeds if each.outcome != "native"]
    return ("emulated", obstacles[0]) if obstacles else ("native", "")
