"""Decides for MX and NVFP4 activations between TensorRT's dynamic quantize layer and the source's steps.

The layer keeps eager's values where `_obstacle` finds nothing: its scale rule is then the source's own.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.marks import CONVERSION, NVFP4_ACTIVATION, RECIPE, Conversion
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.canonical import Recipe, is_sound
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, ROUND_TO_BLOCKS
from trtparity.quant.block_scaling import FP8_RULES, BlockScaling, in_whole_blocks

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
    narrow = {
        node: fusion.operand_of(graph.constants, node, str(node.args[3 if node.target is DEQUANTIZE else 2]))
        for node in graph.nodes(DEQUANTIZE, ROUND_TO_BLOCKS)
    }
    fed = fusion.consumers(graph.gm.graph.nodes, narrow)
    for node in nodes:
        reason = _obstacle(graph, node, graph.options.exact_rounding) or _missing_kernel(fed[node])
        feeds_kernel = reason and _feeds_only_nvfp4(graph, node, fed[node])
        lower = _for_the_fp4_kernel if feeds_kernel else _emulated if reason else _as_the_layer_takes_it
        with graph.collecting(node) as added:
            result = graph.emit(node, lower, *node.args)
        for each in added:
            if reason:
                each.meta[CONVERSION] = Conversion("emulated", reason)
            elif each.target is ROUND_TO_BLOCKS:
                each.meta[RECIPE] = Recipe("layer", str(node.args[2]))
        if feeds_kernel:
            result.meta[NVFP4_ACTIVATION] = True
        graph.replace(node, result)


def _obstacle(graph: Lowering, node: Any, exact_rounding: bool) -> str | None:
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
    if not _is_usable(graph, outer_scale):
        return "TensorRT's dynamic quantize layer needs a constant, positive outer scale"
    if not isinstance(value_of(x).shape[-1], int) or value_of(x).dtype == torch.float64:
        return "TensorRT's dynamic quantize layer needs a static last axis and at most 32 bits"
    return None


def _missing_kernel(fed: Iterable[fusion.Consumer]) -> str | None:
    for consumer in fed:
        if consumer.convolution:
            return "TensorRT has no convolution on activations in blocks"
        if any(not (each.constant and each.block and "fp" in each.element) for each in consumer.others):
            return "TensorRT multiplies activations in blocks only with FP4 or FP8 weights in blocks"
    return None


def _feeds_only_nvfp4(graph: Lowering, node: Any, fed: set[fusion.Consumer]) -> bool:
    x, outer_scale, format, block, rule = node.args
    shape, weights = value_of(x).shape, {fusion.Operand(*fusion.NVFP4, constant=True)}
    return (
        (format, block) == fusion.NVFP4
        and rule in FP8_RULES
        and bool(fed)
        and all(not each.convolution and each.others == weights for each in fed)
        and len(shape) in (2, 3)
        and isinstance(shape[-1], int)
        and shape[-1] % block == 0
        and value_of(x).dtype != torch.float64
        and graph.settings.immutable_weights
        and _is_usable(graph, outer_scale)
        and all(map(capabilities.has, ("fp4", "fp8", "nvfp4_kernel")))
    )


def _is_usable(graph: Lowering, outer_scale: Node | None) -> bool:
    constants = graph.constants
    return outer_scale is None or (
        constants.is_foldable(outer_scale) and is_sound(constants.value(outer_scale))
    )


def _for_the_fp4_kernel(x: Tensor, *arguments: Any) -> Tensor:
    """The source's own codes and scales, laid out as the dynamic quantize layer would give them."""
    scaling = BlockScaling.of(*arguments)
    codes, scales = scaling.encode(x.reshape(-1, scaling.block))
    scales = scales.reshape(*x.shape[:-1], x.shape[-1] // scaling.block)
    return scaling.decode(codes.reshape(x.shape), scales, x.dtype)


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
