"""Brings the codes that a dequantize reads into the network. Constant ones stay narrow."""

from __future__ import annotations

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.quantization import scales
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Recipe
from trtparity.quant import FORMATS, Format
from trtparity.quant.packing import pack, unpack


def as_element(net: Net, codes: Tensor, format: Format, element: Format) -> Tensor:
    """The codes in `element`'s own type, for a DQ layer."""
    if isinstance(codes, torch.Tensor):
        is_packed = format.is_packed(codes.dtype)
        if element.bits == 4:
            return net.constant(codes if is_packed else pack(codes, element), packed=element.tensorrt)
        return net.tensor(unpack(codes, format) if is_packed else codes)
    if element.bits == 4:  # the codes come in FP8, and a Q at scale 1 changes only their type
        steps = scales.typed_layer(net, "dequantize", codes, scales.unit_scale(net), torch.float32)
        steps = net.clip(steps, element.lowest, element.highest)  # or the builder drops the DQ and the Q
        return scales.typed_layer(net, "quantize", steps, scales.unit_scale(net), str(element.tensorrt))
    if net.dtype(codes) == element.storage:
        return codes
    steps = _read_at_run_time(net, codes, format)
    steps = net.binary("SUB", steps, 128.0) if format.name == "uint8" else steps
    return scales.typed_layer(net, "quantize", steps, scales.unit_scale(net), element.storage)


def as_floats(net: Net, codes: Tensor, format: Format, recipe: Recipe) -> Tensor:
    """The codes in fp32, for ordinary layers."""
    is_constant = isinstance(codes, torch.Tensor)
    if is_constant and format.is_packed(codes.dtype) and (recipe.in_halves or not codes.numel()):
        codes = unpack(codes, format)
    if is_constant and recipe.in_halves:
        return net.cast(net.tensor(codes, torch.float16), torch.float32)
    widest = FORMATS[format.wider or format.name]
    if is_constant and (widest.tensorrt is None or not codes.numel()):
        return net.tensor(codes, torch.float32)
    if (
        is_constant
        or net.dtype(codes) == torch.float8_e4m3fn
        or (recipe.scaling == "unit" and format.name == "int8")
    ):
        one = (
            scales.computed(net, scales.unit_scale(net)) if recipe.computed_scale else scales.unit_scale(net)
        )
        steps = scales.typed_layer(
            net, "dequantize", as_element(net, codes, format, FORMATS[recipe.element]), one, torch.float32
        )
    else:
        steps = _read_at_run_time(net, codes, format)
    if widest.tensorrt is None:
        return steps
    # This clips nothing. It keeps the builder from fusing the codes into a kernel that it may lack.
    return net.clip(steps, widest.lowest, widest.highest)


def _read_at_run_time(net: Net, codes: Tensor, format: Format) -> Tensor:
    declared = value_of(net.node.args[0])
    if not format.is_packed(declared.dtype):
        return net.cast(codes, torch.float32)
    pairs = unpack(torch.arange(256, dtype=torch.uint8)[:, None], format).float()
    bytes_ = net.cast(codes, torch.int32)
    *leading, last = net.sizes_of(bytes_, declared.shape)
    last = 2 * last if isinstance(last, int) else net.binary("SUM", last, last)
    return net.reshape(net.add("gather", net.tensor(pairs), bytes_, 0), [*leading, last])
