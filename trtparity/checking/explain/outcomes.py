"""What became of each node in the final partition."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from trtparity import plugin, registry
from trtparity._host import host_api
from trtparity._host.builder.layers import layer_type
from trtparity._host.engines.offline import Partition
from trtparity.checking.explain.declined import why_declined
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.running.source import Origin, op_name
from trtparity.checking.verdict.overflow import Overflow
from trtparity.graph.constants import with_ancestors
from trtparity.graph.layers import factors
from trtparity.graph.marks import (
    AT_BOUNDARY,
    CONVERSION,
    CORRECTS_OFFSETS,
    EQUALS,
    HELD_BACK,
    ORIGIN,
    READS_NARROW,
    REPAIRS,
    REWRITTEN,
    WIDE_CONSTANTS,
    Conversion,
    Outcome,
)
from trtparity.graph.nodes import dtype_name
from trtparity.quant import DEQUANTIZE
from trtparity.report import NodeReport
from trtparity.report.findings import OFFSETS_CANCEL, REPAIRED

_TYPED_LAYERS = {"CUMULATIVE", "QUANTIZE", "DEQUANTIZE", "DYNAMIC_QUANTIZE"}
_GROUPED_MATMUL = (
    "TensorRT has no grouped matmul; for a mixture of experts from transformers, "
    'model.set_experts_implementation("batched_mm") gives one engine'
)


def origin_of(node: Node) -> Origin:
    origin: Origin = node.meta.get(ORIGIN) or Origin(node.name, op_name(node.target), "", "")
    return origin


def describe(node: Node, conversion: Conversion) -> NodeReport:
    origin, op = origin_of(node), op_name(node.target)
    source_op = origin.op if origin.op != op else ""
    return NodeReport(node.name, op, *conversion, source_op, origin.module, origin.line)


def node_reports(compiled: Compiled, plugin_on: bool) -> list[NodeReport]:
    homes = {
        node.name: (part, node)
        for part in compiled.partitions
        for node in part.nodes
        if node.op == "call_function"
    }
    reports = []
    for node in compiled.lowered:
        if node.op != "call_function":
            continue
        if node.name in homes:
            partition, converted = homes[node.name]
            layers = [layer_type(layer) for layer in partition.layers.get(converted, ())]
            conversion = _in_engine(partition, converted, layers, plugin_on)
            reports.append(replace(describe(node, conversion), partition=partition.name, layers=layers))
        elif not is_bookkeeping(node):
            reason = why_in_pytorch(node, compiled.settings, plugin_on)
            # A compile that ended before it partitioned has not refused the nodes that convert.
            if hasattr(compiled, "module") or reason != _left_by_the_partitioner(compiled.settings):
                reports.append(describe(node, Conversion("refused", reason)))
    if plugin_on:
        reports += _folded(compiled)
    return reports


def blamed(node: Node, compiled: Compiled, nodes: list[NodeReport]) -> NodeReport | None:
    """The row for a node whose value is wrong."""
    if body := compiled.source.body_of(node):
        node = node.all_input_nodes[0] if is_bookkeeping(node) else node
        outcome: Outcome = "emulated" if has_our_converter(node) else "stock"
        conversion = Conversion(node.meta.get(CONVERSION, Conversion(outcome)).outcome, body.place)
        return replace(describe(node, conversion), name=origin_of(node).name)
    if node.op == "get_attr":
        own, origins = compiled.source.nodes, compiled.source.origins
        made_from = [node.meta[EQUALS]]
        for name in made_from:
            inputs = (each.name for each in own[name].all_input_nodes)
            made_from += [each for each in inputs if each in origins and each not in made_from]
        origin = next((o for name in made_from if registry.is_frontend_op((o := origins[name]).op)), None)
        conversion = (
            Conversion("emulated", "trtparity computes this constant at compile time")
            if origin
            else Conversion("stock")
        )
        origin = origin or origin_of(node)
        return NodeReport(origin.name, origin.op, *conversion, "", origin.module, origin.line)
    listed = {each.name: each for each in nodes}
    maker = node.all_input_nodes[0] if is_bookkeeping(node) else node
    row = listed.get(maker.name) or listed.get(node.name)
    if row and (layer := origin_of(maker)).name in layers_with_offsets(compiled):
        return replace(row, name=layer.name, op=layer.op, reason=OFFSETS_CANCEL)
    return row


def of_overflow(overflow: Overflow, nodes: list[NodeReport], is_autocast: bool) -> NodeReport:
    node, dtype, largest = overflow
    way_out = "eager overflows too, so scale its inputs down"
    if dtype == torch.float16 and is_autocast:
        way_out = (
            "pass typical inputs as autocast_calibration_dataloader, which keeps such nodes in float32, "
            "or autocast_low_precision_type=torch.bfloat16"
        )
    elif dtype == torch.float16:
        way_out = (
            "eager overflows too, so use bfloat16, as in model.bfloat16(), or keep that layer in float32"
        )
    reason = (
        f"it reaches {largest:,.6g}, and {dtype_name(dtype)} ends at {torch.finfo(dtype).max:,.6g}; {way_out}"
    )
    row = next((each for each in nodes if each.name == node.name), describe(node, Conversion("stock")))
    return replace(row, op=origin_of(node).op, source_op="", reason=reason)


def layers_with_offsets(compiled: Compiled) -> set[str]:
    """The model's layers whose zero points a second matmul takes out."""
    pairs = (pair for node in compiled.lowered for pair in node.meta.get(CORRECTS_OFFSETS, ()))
    return {origin.name for _, origin in pairs if origin}


def is_bookkeeping(node: Node) -> bool:
    """Unpacks a result, writes one back to the caller's tensor, or reads a size that the model returns."""
    return node.target in (operator.getitem, torch.ops.aten.copy_.default) or AT_BOUNDARY in node.meta


def has_our_converter(node: Node) -> bool:
    return node.target in registry.converters


def _in_engine(partition: Partition, node: Node, layers: list[str], plugin_on: bool) -> Conversion:
    if node is partition.failed_node:
        return Conversion("failed", str(partition.error))
    stated: Conversion | None = node.meta.get(CONVERSION)
    repairs = " and ".join(dict.fromkeys(each.summary for each in node.meta.get(REPAIRS, ())))
    if stated and stated.outcome != "refused":  # a frontend's refusal leaves the node to a converter
        conversion = stated
    elif plugin_on and has_our_converter(node):
        conversion = Conversion("emulated" if _TYPED_LAYERS.isdisjoint(layers) else "native")
    else:
        conversion = Conversion(
            "stock", "trtparity's lowering added this node" if REWRITTEN in node.meta and not repairs else ""
        )
    reasons = [conversion.reason, repairs and f"{REPAIRED} {repairs}"]
    return conversion._replace(reason="; ".join(filter(None, reasons)))


def why_in_pytorch(node: Node, settings: Any, plugin_on: bool) -> str:
    if host_api.asked_to_run_in_torch(node, settings):
        return "it is listed in torch_executed_ops"
    stated: Conversion = node.meta.get(CONVERSION, Conversion("stock"))
    if HELD_BACK in node.meta:
        return stated.reason
    ours = plugin.converter_or_reason(node, settings) if plugin_on else None
    if isinstance(ours, str):
        return ours
    is_declined = not ours and not host_api.accepts(node, settings)
    if is_declined and stated.outcome == "refused":
        return stated.reason
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if any(isinstance(value, torch.Tensor) and value.is_complex() for value in values):
        return "TensorRT has no complex numbers"
    if is_declined:
        if node.target in host_api.stock_converters():
            return why_declined(node, settings)
        if "grouped_mm" in str(node.target):
            return _GROUPED_MATMUL
        return "it has no converter; add one with trtparity.converter"
    return _left_by_the_partitioner(settings)


def _left_by_the_partitioner(settings: Any) -> str:
    if settings.min_block_size > 1:
        return f"its block has fewer nodes than min_block_size={settings.min_block_size}; lower that setting"
    return "Torch-TensorRT's partitioner kept it beside a node that stays in PyTorch"


def _folded(compiled: Compiled) -> Iterator[NodeReport]:
    """Dequantized constants that reach the engine as floats, such as int32 biases."""
    source = compiled.source
    present = {origin_of(node).name for node in compiled.lowered if node.op == "call_function"}
    # Weights that were joined for one kernel go by the name of the first.
    layers = (origin for node in compiled.lowered for _, origin in node.meta.get(READS_NARROW, ()) if origin)
    multiplied = (each for layer in layers for each in factors(source.nodes[layer.name]))
    weights = filter(source.constants.is_known, multiplied)
    present |= {each.name for weight in weights for each in with_ancestors(weight)}
    from_frontends = {each.name for node in compiled.lowered for each in node.meta.get(WIDE_CONSTANTS, ())}
    for name, origin in source.origins.items():
        dequantizes = name in from_frontends or source.nodes[name].target is DEQUANTIZE
        if dequantizes and name not in present and source.constants.is_known(source.nodes[name]):
            reason = "it is dequantized at compile time, since TensorRT lacks its type or a kernel for that"
            yield NodeReport(name, origin.op, "emulated", reason, "", origin.module, origin.line)


def constant_elements(compiled: Compiled) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for partition in compiled.partitions:
        elements: dict[Any, tuple[str, int]] = {}
        for node, layers in partition.layers.items():
            for tensor in (each.get_output(0) for each in layers if layer_type(each) == "CONSTANT"):
                entry = tensor.dtype.name, torch.Size(tensor.shape).numel()
                # The builder stores codes once, however many dequantizes read them.
                is_codes = node.target is DEQUANTIZE and tensor.dtype.name in ("INT8", "INT4")
                elements[(node.args[0], entry) if is_codes else tensor.name] = entry
        for dtype, count in elements.values():
            counts[dtype] += count
    return dict(counts)
