"""For each matmul, convolution and attention: what feeds it, what its kernel reads, and what to change."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from trtparity._host.builder.kernel_plan import PlannedKernel
from trtparity.checking.explain.kernel_work import NARROW
from trtparity.checking.explain.outcomes import origin_of
from trtparity.graph.constants import Constants
from trtparity.graph.layers import factors, is_convolution, is_sum_of_products, layer_kind
from trtparity.graph.marks import (
    CORRECTS_OFFSETS,
    HAS_FP8_KERNEL,
    READS_NARROW,
    RECIPE,
    SOFTMAX_SCALE,
    WEIGHT,
)
from trtparity.graph.nodes import value_of
from trtparity.graph.views import users_behind_views
from trtparity.lowering.quantization.fusion import is_seen_through
from trtparity.lowering.quantization.weights.expansion import Weight, warning
from trtparity.quant import DEQUANTIZE, QUANTIZE, ROUND_TO_BLOCKS
from trtparity.report import LayerReport, NodeReport

_MODELOPT = ("tensorrt.quantize_op.default", "tensorrt.dynamic_block_quantize_op.default")


class _Operand(NamedTuple):
    type: str
    outcome: str
    """The dequantize's, or "float" where there is none."""
    reason: str
    constant: bool

    def __str__(self) -> str:
        return self.type if self.outcome in ("native", "float") else f"{self.outcome} {self.type}"


def layer_reports(
    lowered: Sequence[Node], nodes: Iterable[NodeReport], kernels: Mapping[str, list[PlannedKernel]]
) -> tuple[list[LayerReport], list[str]]:
    """The layers' rows and the warnings. Without a layer's `kernels`, the lowering's estimate is used."""
    rows = {node.name: node for node in nodes}
    constants = Constants(lowered, lambda node: node.meta.get("val") if node.op == "get_attr" else None)
    dequantized: dict[Node, Node] = {}
    quantized_results: set[Node] = set()
    is_quantized = any(node.target is DEQUANTIZE for node in lowered)

    def operand(node: Node) -> _Operand:
        constant = constants.is_known(node)
        if (source := dequantized.get(node)) is None:
            return _Operand(str(value_of(node).dtype).removeprefix("torch."), "float", "", constant)
        if RECIPE not in source.meta:  # ModelOpt's op, with the plugin off
            return _Operand("Q/DQ", "native", "", constant)
        row, recipe = rows[source.name], source.meta[RECIPE]
        outcome = "emulated" if recipe.scaling == "unit" and row.outcome == "native" else row.outcome
        return _Operand(recipe.element, outcome, row.reason, constant)

    layers, weights = [], []
    for node in lowered:
        inputs, reads = node.all_input_nodes, []
        if node.target in (DEQUANTIZE, ROUND_TO_BLOCKS) or str(node.target) in _MODELOPT:
            dequantized[node] = node
        elif is_seen_through(node) and inputs and inputs[0] in dequantized:
            dequantized[node] = dequantized[inputs[0]]
        if layer_kind(node) and CORRECTS_OFFSETS not in node.meta:
            given = [operand(each) for each in _factors_as_read(node)]
            reads = _types_read(given, kernels.get(node.name, ()))
            weight = _as_planned(node, reads) if rows[node.name].partition else None
            if weight:
                weights.append(weight)
            quantization, advice = _judge(node, given, reads, weight, is_quantized)
            if quantization == "native" and not rows[node.name].partition:
                quantization, advice = "emulated", "it runs in PyTorch, on floats"
            if quantization in ("native", "emulated") and not (weight and weight.handling == "floats"):
                quantized_results.add(node)
        elif node.target is torch.ops.aten.add.Tensor and _is_residual(node, constants, quantized_results):
            if all(each in dequantized or each in quantized_results for each in inputs):
                continue
            given, quantization = [operand(each) for each in inputs], "partial"
            advice = "the skip of this residual add is not fed by Q/DQ; quantize it too"
        else:
            continue
        for name, origin in node.meta.get(READS_NARROW) or [(node.name, None)]:
            op, module = origin.op if origin else rows[node.name].op, (origin or origin_of(node)).module
            layers.append(LayerReport(name, op, list(map(str, given)), quantization, advice, module, reads))
    return layers, list(filter(None, [warning(weights)]))


def _factors_as_read(node: Node) -> list[Any]:
    """A sum of products widens its factors inside its kernel."""
    widens = is_sum_of_products(node)
    return [x.args[0] if widens and x.target is torch.ops.aten._to_copy.default else x for x in factors(node)]


def _is_residual(node: Node, constants: Constants, quantized_results: set[Node]) -> bool:
    inputs = node.all_input_nodes
    is_sum = len(inputs) == 2 and not any(map(constants.is_known, inputs))
    if not is_sum or not (layers := quantized_results.intersection(inputs)):
        return False
    is_broadcast = len({str(value_of(each).shape) for each in inputs}) > 1
    if is_broadcast or any(each.target is torch.ops.aten.where.self for each in inputs):
        return False
    # A transformer's residual stream stays in float: no kernel would take its Q/DQ.
    users = users_behind_views(node)
    users += [each for user in users if len(user.all_input_nodes) == 1 for each in users_behind_views(user)]
    return any(map(is_convolution, layers)) or any(user.target is QUANTIZE for user in users)


def _is_usually_quantized(node: Node, given: list[_Operand]) -> bool:
    """Calibration leaves products of activations, `einsum` and recurrent layers in float."""
    function = str(node.meta.get("torch_fn", ""))
    return sum(each.constant for each in given) == 1 and not re.search(r"einsum|lstm|gru|rnn_", function)


def _types_read(given: list[_Operand], kernels: Iterable[PlannedKernel]) -> list[str]:
    """The plan does not say which tensor is which operand. Beside one narrow tensor, that is the weight."""
    # A small matmul on one row becomes part of a generated kernel.
    kernel = max(kernels, key=lambda each: (each.multiplies, len(each.constants)), default=None)
    if kernel is None or not (types := [each.type for each in (*kernel.inputs, *kernel.constants)]):
        return []
    element = next((each for each in NARROW if each in types), None)
    own = [each.type for each in given if each.outcome == "float"]
    floats = next((each for each in (*own, *types) if "float" in each and each in types), types[0])
    if element is None or (types.count(element) >= len(given) and not own):
        return [element or floats] * len(given)
    if any(each.constant for each in given):
        return [element if each.constant else floats for each in given]
    return [floats if each.outcome == "float" else element for each in given]


def _as_planned(node: Node, reads: list[str]) -> Weight | None:
    weight: Weight | None = node.meta.get(WEIGHT)
    if weight is None or weight.handling == "floats" or not reads:
        return weight
    return weight._replace(handling="expanded" if set(reads).isdisjoint(NARROW) else "narrow")


def _judge(
    node: Node, given: list[_Operand], reads: list[str], weight: Weight | None, is_quantized: bool
) -> tuple[Any, str]:
    floats = [each for each in given if each.outcome == "float"]
    has_float_input = any(not each.constant for each in floats)
    obstacles = [each.reason for each in given if each.outcome not in ("native", "float")]
    if weight and weight.handling == "floats":
        advice = (
            f"its weight is stored as floats, so it does no less work than a float layer: {weight.obstacle}"
        )
        return "float" if has_float_input else "emulated", advice
    if weight and weight.handling == "expanded":
        cause = weight.obstacle if has_float_input else next(iter(obstacles), weight.obstacle)
        advice = f'its weight is expanded to floats on every call, which prefer="speed" avoids: {cause}'
        return "weights only" if has_float_input else "emulated", advice
    if weight and has_float_input:
        return "weights only", ""
    if len(floats) == len(given):
        if is_quantized and _is_usually_quantized(node, given):
            return "float", "not fed by Q/DQ; quantize its operands to run it on a quantized kernel"
        return "float", ""
    if any(each.constant for each in floats):
        return "partial", "its weight is float; trtparity.ptq.complete_groups quantizes it"
    if floats:
        is_weight_only = all(each.constant for each in given if each not in floats)
        return (
            ("weights only", "")
            if is_weight_only
            else ("partial", "an operand is not fed by Q/DQ; quantize it too")
        )
    if obstacles:
        return "emulated", obstacles[0]
    if HAS_FP8_KERNEL in node.meta and SOFTMAX_SCALE not in node.meta:
        return "emulated", 'prefer="speed" allows the FP8 attention kernel, which also rounds the softmax'
    if set(reads) <= set(NARROW):
        return "native", ""
    return "emulated", "the builder planned no kernel that reads all its operands in their quantized types"
