"""Decides for MX and NVFP4 activations between TensorRT's dynamic quantize layer and the source's steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import capabilities
from trtparity.graph.marks import PLAN, VERDICT, Verdict
from trtparity.graph.nodes import value_of
from trtparity.graph.rewriting import Rewriter
from trtparity.lowering.context import Lowering
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.canonical import Dequantize, Plan, is_sound
from trtparity.quant import DEQUANTIZE, ROUND_TO_BLOCKS
from trtparity.quant.block_scaling import FP8_RULES, BlockScaling, in_whole_blocks
from trtparity.quant.blocks import blocked_axes

_LAYERS = {
    ("fp4", 16, True): "dynamic_nvfp4",
    ("fp4", 32, False): "dynamic_mxfp4",
    ("fp8", 32, False): "dynamic_mxfp8",
}
"""The capability for each format, block size, and whether the scales are FP8."""


def lower_block_activations(graph: Lowering) -> None:
    nodes = list(filter(graph.may_rewrite, graph.nodes(ROUND_TO_BLOCKS)))
    if not nodes:
        return
    narrow = {node: _operand(graph, node) for node in graph.nodes(DEQUANTIZE, ROUND_TO_BLOCKS)}
    met = fusion.meetings(graph.gm.graph.nodes, narrow)
    for node in nodes:
        reason = _obstacle(graph, node, graph.options.exact_rounding) or _missing_kernel(met[node])
        after = node.prev
        result = graph.emit(node, _emulated if reason else _as_the_layer_takes_it, *node.args)
        while (after := after.next) is not node:
            if reason:
                after.meta[VERDICT] = Verdict("emulated", reason)
            elif after.target is ROUND_TO_BLOCKS:
                after.meta[PLAN] = Plan("layer", str(node.args[2]))
        graph.replace(node, result)


def _operand(graph: Rewriter, node: Node) -> fusion.Operand:
    if node.target is ROUND_TO_BLOCKS:
        return fusion.Operand(str(node.args[2]), in_blocks=True, constant=False)
    op = Dequantize.of(node.args)
    in_blocks = bool(blocked_axes(value_of(node).shape, value_of(op.scale).shape))
    return fusion.Operand(op.format.name, in_blocks, graph.constants.is_known(op.codes))


def _obstacle(graph: Rewriter, node: Any, exact_rounding: bool) -> str | None:
    x, outer_scale, format, block, rule = node.args
    # torchao's logarithm misses an fp32 magnitude just above a step. No 16-bit one lies that close.
    is_tensorrts = rule.startswith("tensorrt") or (rule == "torchao_rceil" and value_of(x).itemsize == 2)
    if not is_tensorrts:
        return f"the scale rule {rule} is not that of TensorRT's dynamic quantize layer"
    capability = _LAYERS.get((format, block, rule in FP8_RULES))
    types = (format, "fp8" if rule in FP8_RULES else "e8m0")
    if capability is None or not all(map(capabilities.has, (*types, capability))):
        return f"this TensorRT has no dynamic quantize layer for {format.upper()} in blocks of {block}"
    if exact_rounding:
        return "exact_rounding is on"
    if outer_scale is not None and not (
        graph.constants.is_foldable(outer_scale) and is_sound(graph.constants.value(outer_scale))
    ):
        return "TensorRT's dynamic quantize layer needs a constant, positive outer scale"
    if not isinstance(value_of(x).shape[-1], int) or value_of(x).dtype == torch.float64:
        return "TensorRT's dynamic quantize layer needs a static last axis and at most 32 bits"
    return None


def _missing_kernel(met: Iterable[fusion.Meeting]) -> str | None:
    for meeting in met:
        if meeting.convolution:
            return "TensorRT has no convolution on activations in blocks"
        if any(not (each.constant and each.in_blocks and "fp" in each.element) for each in meeting.others):
            return "TensorRT multiplies activations in blocks only with FP4 or FP8 weights in blocks"
    return None


def _emulated(x: Tensor, *arguments: Any) -> Tensor:
    return BlockScaling.of(*arguments).rounded(x)


def _as_the_layer_takes_it(
    x: Tensor, outer_scale: Tensor | None, format: str, block: int, rule: str
) -> Tensor:
    def whole(x: Tensor) -> Tensor:
        if x.dim() in (2, 3):
            return ROUND_TO_BLOCKS(x, outer_scale, format, block, rule)
        return whole(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    return in_whole_blocks(whole, x, block)
