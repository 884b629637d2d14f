"""`trtparity.dequantize`: TensorRT's DQ layer, or the source's own arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trtparity.converters.net import Net, Tensor
from trtparity.converters.quantization import codes, scales
from trtparity.converters.quantization.float64 import multiply_exactly, refuse_exact_product
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Dequantize, Recipe, recipe_of
from trtparity.lowering.quantization.recipes import takes_e8m0
from trtparity.quant import DEQUANTIZE, FORMATS, HALVES
from trtparity.quant.blocks import blocked_axes, varying_axes
from trtparity.registry import converter


def check_dequantize(node: Node, settings: Any) -> str | None:
    if reason := scales.check_operands(node, settings):
        return reason
    op = Dequantize.of(node.args)
    if (
        op.scale.op == "get_attr"
        and value_of(op.scale).dtype == torch.float64
        and recipe_of(node).scaling != "layer"
    ):
        return None if settings.truncate_double else refuse_exact_product(op)
    return None


@converter(DEQUANTIZE, check=check_dequantize)
def dequantize(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Tensor:
    net, recipe = scales.begin(ctx, name)
    op = Dequantize.of(args)
    dtype = torch.float32 if op.dtype == torch.float64 else op.dtype
    if recipe.scaling == "layer":
        return net.cast(_with_the_layer(net, op._replace(dtype=dtype), recipe), dtype)
    return net.cast(_with_arithmetic(net, op, recipe), dtype)


def _with_the_layer(net: Net, op: Dequantize, recipe: Recipe) -> Tensor:
    element, shape = FORMATS[recipe.element], tuple(value_of(net.node).shape)
    scale_shape = tuple(value_of(net.node.args[1]).shape)
    matrix = shape
    is_constant = isinstance(op.codes, torch.Tensor)
    if (
        is_constant
        and len(shape) != 2
        and (len(varying_axes(scale_shape)) > 1 or blocked_axes(shape, scale_shape))
    ):
        # The layer takes blocks only on a matrix, or on an activation.
        op = op._replace(
            codes=op.codes.reshape(-1, op.codes.shape[-1]), scale=op.scale.reshape(-1, scale_shape[-1])
        )
        scale_shape, matrix = tuple(op.scale.shape), (len(op.scale), shape[-1])
    blocked = blocked_axes(matrix, scale_shape)
    axis = next(iter(blocked or varying_axes(scale_shape)), 0)

    if blocked and takes_e8m0(
        value_of(net.node.args[1]), element, matrix[axis] // scale_shape[axis], net.refittable
    ):
        scale, to = net.tensor(op.scale), op.dtype
    else:
        # A kernel for two DQs wants their scales in one type. fp32 holds a byte's product with any 16 bits.
        keeps_halves = bool(blocked) or element.bits == 4
        scale = _float_scale(
            net, op, scale_shape if blocked else [-1] * len(varying_axes(scale_shape)), keeps_halves
        )
        scale = scales.computed(net, scale) if recipe.computed_scale else scale
        # A 16-bit scale rounds the product to its own type, and 4-bit codes must come out in their scale's.
        given = net.dtype(op.scale) if net.dtype(op.scale) in HALVES else net.dtype(scale)
        to = given if given in HALVES or element.bits == 4 else op.dtype
    values = scales.typed_layer(
        net, "dequantize", codes.as_element(net, op.codes, op.format, element), scale, to, axis
    )
    values = net.clip(values, torch.finfo(to).min, torch.finfo(to).max) if recipe.fenced else values
    return values if matrix is shape else net.reshape(values, shape)


def _float_scale(net: Net, op: Dequantize, shape: Sequence[int], keeps_halves: bool) -> Tensor:
    if not isinstance(op.scale, torch.Tensor):
        return op.scale if net.rank(op.scale) == len(shape) else net.reshape(op.scale, shape)
    scale = op.scale if op.scale.dtype in HALVES and keeps_halves else op.scale.float()
    return net.tensor((1 / scale if op.divide else scale).reshape(shape))


def _with_arithmetic(net: Net, op: Dequantize, recipe: Recipe) -> Tensor:
    nodes = Dequantize.of(net.node.args)
    blocks = scales.Blocks(net, value_of(net.node).shape, nodes[1:3])
    exact = torch.int64 if op.format.bits > 16 else torch.float32
    steps = (
        net.tensor(op.codes, exact)
        if exact == torch.int64
        else codes.as_floats(net, op.codes, op.format, recipe)
    )
    steps, product = blocks.split(steps), net.dtype(op.scale)
    if product == torch.float64 and not refuse_exact_product(nodes):
        return blocks.join(multiply_exactly(net, steps, op, blocks))
    if op.zero_point is not None:
        exact = torch.float32 if value_of(nodes.zero_point).is_floating_point() else exact
        steps = net.binary(
            "SUB", net.cast(steps, exact), blocks.parameter(op.zero_point, nodes.zero_point, exact)
        )
    product = product if product in HALVES else torch.float32
    steps, scale = (
        net.cast(net.cast(steps, torch.float32), product),
        blocks.parameter(op.scale, nodes.scale, product),
    )
    return blocks.join(net.binary("DIV" if op.divide else "PROD", steps, scale))
