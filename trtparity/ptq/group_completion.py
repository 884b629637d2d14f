"""Quantizes the float weight of a layer between a DQ and a Q, so that TensorRT can fuse that group."""

from __future__ import annotations

import logging

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trtparity.graph.layers import layer_kind
from trtparity.graph.nodes import argument, schema, value_of
from trtparity.ptq.activation_scales import SMALLEST_SCALE
from trtparity.ptq.layers import Layer, find_layers, why_not_float_constant
from trtparity.ptq.node_queries import (
    before_rearranging,
    op_name,
    value_users,
)
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.weight_codes import Codes, WeightWriter
from trtparity.quant import DEQUANTIZE, QUANTIZE, Format, format_named, format_stored_as

logger = logging.getLogger("trtparity.ptq")

_WEIGHT_FORMAT_FOR_INPUT = {"int4": "int8", "int8": "int8", "uint8": "int8", "fp8": "fp8"}
_PT2E_GRANULARITIES = ("per_tensor", "per_channel", "per_token", "per_channel_group")
_PT2E_QUANTIZE = {f"quantized_decomposed::quantize_{each}" for each in _PT2E_GRANULARITIES}
_PT2E_DEQUANTIZE = {f"quantized_decomposed::dequantize_{each}" for each in _PT2E_GRANULARITIES}
_CHOOSING_A_SCALE = {
    "quantized_decomposed::choose_qparams",
    "quantized_decomposed::choose_qparams_symmetric",
    "quantized_decomposed::choose_qparams_per_token",
    "quantized_decomposed::choose_qparams_per_token_asymmetric",
    "quantized_decomposed::_choose_qparams_per_token_asymmetric_impl",
    "torchao::choose_qparams_affine",
}


def complete_groups(program: ExportedProgram) -> ExportedProgram:
    """A new program in which each layer between a dequantize and a quantize has a quantized weight and bias.

    Each layer is logged on the `trtparity.ptq` logger at level INFO, as completed or left, with the reason.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"complete_groups takes an ExportedProgram, not {type(program).__name__}; "
            "call torch.export.export on the quantized model first"
        )
    editor = ProgramEditor(program)
    writer = WeightWriter(editor)
    for layer in find_layers(editor):
        source = before_rearranging(layer.input.get())
        reason = _why_not_input(source) or _why_not_weight(editor, layer) or _why_no_quantize_follows(layer)
        label = f"{layer.name} (node {layer.node.name})"
        if reason:
            logger.info("left %s: %s", label, reason)
        else:
            done = _complete(editor, writer, layer, source)
            logger.info("completed %s, which lies between a dequantize and a quantize: %s", label, done)
    return editor.finish()


def _is_dequantize(node: Node) -> bool:
    return node.target is DEQUANTIZE or op_name(node) in _PT2E_DEQUANTIZE


def _is_quantize(node: Node) -> bool:
    return node.target is QUANTIZE or op_name(node) in _PT2E_QUANTIZE


def _input_format(dequantize: Node) -> Format:
    if dequantize.target is DEQUANTIZE:
        return format_named(argument(dequantize, "format"))
    return format_stored_as(argument(dequantize, "dtype"))


def _why_not_input(source: Node) -> str | None:
    if not _is_dequantize(source):
        return "its input does not come from a dequantize"
    if _input_format(source).name not in _WEIGHT_FORMAT_FOR_INPUT:
        return f"its input is {_input_format(source).name}, and only INT8 and FP8 groups fuse"
    return None


def _why_not_weight(editor: ProgramEditor, layer: Layer) -> str | None:
    if reason := why_not_float_constant(editor, layer.weight.get()):
        return f"its weight {reason}"
    return None if editor.value(layer.weight.get()).isfinite().all() else "its weight holds NaN or infinity"


def _why_no_quantize_follows(layer: Layer) -> str | None:
    node, dtype = layer.node, value_of(layer.node).dtype
    while True:
        # A dynamic quantize reads its input twice, once for the scale.
        users = [user for user in value_users(node) if op_name(user) not in _CHOOSING_A_SCALE]
        if any(user.op == "output" for user in users):
            return f"{node.name} is a graph output"
        if len(users) != 1:
            return f"the path branches at {node.name}" if users else f"nothing reads {node.name}"
        node = users[0]
        if _is_quantize(node):
            return None
        if layer_kind(node):
            return f"another layer, {node.name}, comes before any quantize"
        result = node.meta.get("val")
        result = result[0] if isinstance(result, tuple | list) else result
        if getattr(result, "dtype", None) != dtype:
            return f"the dtype changes at {node.name}"


def _complete(editor: ProgramEditor, writer: WeightWriter, layer: Layer, source: Node) -> str:
    format = format_named(_WEIGHT_FORMAT_FOR_INPUT[_input_format(source).name])
    pt2e = source.target is not DEQUANTIZE and format.is_integer  # PT2E's per-channel op fails on FP8
    weight = writer.quantize_weight(layer, format, pt2e=pt2e)
    if layer.bias is None or not layer.bias.is_filled:
        return f"{format.name} weight, no bias"
    bias = _bias_codes(editor, layer.bias.get(), source, weight.scale.flatten().repeat(layer.repeats))
    if isinstance(bias, str):
        return f"{format.name} weight; the bias stays as it is, because {bias}"
    writer.write(layer.bias, f"{layer.name}.bias", bias, pt2e=pt2e)
    return f"{format.name} weight, int32 bias"


def _bias_codes(editor: ProgramEditor, bias: Node, source: Node, weight_scale: torch.Tensor) -> Codes | str:
    """The bias on the grid of the layer's accumulator, or why it cannot go there."""
    if not _input_format(source).is_integer:
        return "FP8 layers accumulate in float"
    if reason := why_not_float_constant(editor, bias):
        return f"it {reason}"
    if value_of(bias).shape != weight_scale.shape:
        return "it does not have one value per output channel"
    input_scale = _fixed_scale(editor, source)
    if input_scale is None:
        return "the input has no single, fixed scale"
    scale = (weight_scale.double() * input_scale).float()
    codes = (editor.value(bias).double() / scale.double()).round()
    fits = (codes.abs() <= torch.iinfo(torch.int32).max) & (scale >= SMALLEST_SCALE) & scale.isfinite()
    return Codes(codes.int(), scale, axis=0) if fits.all() else "it does not fit the int32 grid"


def _fixed_scale(editor: ProgramEditor, dequantize: Node) -> float | None:
    scale = argument(dequantize, schema(dequantize).arguments[1].name)  # "scale" or "scales"
    if isinstance(scale, Node):
        if not editor.is_constant(scale) or value_of(scale).numel() != 1:
            return None
        scale = editor.value(scale)
    return (
        1 / float(scale)
        if dequantize.target is DEQUANTIZE and argument(dequantize, "divide")
        else float(scale)
    )
