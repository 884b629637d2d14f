"""`trtparity.quantize`: TensorRT's Q layer, or the source's own arithmetic."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.converters import dtype_widening
from trtparity.converters.net import Net, Tensor
from trtparity.converters.quantization import scales
from trtparity.converters.quantization.float64_ties import (
    correct_ties,
    is_tabulable,
    off_ties,
    refuse_exact_ties,
)
from trtparity.converters.quantization.powers import power_below
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Quantize, Recipe, recipe_of
from trtparity.quant import FORMATS, HALVES, QUANTIZE, Format, Rounding
from trtparity.quant.blocks import varying_axes
from trtparity.quant.ops import product_dtype
from trtparity.registry import converter


def check_quantize(node: Node, settings: Any) -> str | None:
    if reason := scales.check_operands(node, settings) or dtype_widening.refuse_result(node):
        return reason
    op = Quantize.of(node.args)
    return refuse_exact_ties(op) if _needs_float64_ties(op, recipe_of(node)) else None


def _needs_float64_ties(op: Quantize, recipe: Recipe) -> bool:
    is_fused = op.rule.zero_point == "fused" and op.zero_point is not None
    return recipe.exact_ties and recipe.scaling != "layer" and (op.rule.compute == torch.float64 or is_fused)


@converter(QUANTIZE, check=check_quantize)
def quantize(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Tensor:
    net, recipe = scales.begin(ctx, name)
    op, element = Quantize.of(args), FORMATS[recipe.element]
    if recipe.scaling == "layer" and isinstance(op.scale, torch.Tensor):
        return _with_the_layer(net, op, element)
    codes = _with_arithmetic(net, op, recipe)
    if recipe.scaling == "none" and not _is_typed_fp8(element):
        return dtype_widening.store(net, codes, op.format.storage)
    return scales.typed_layer(net, "quantize", codes, scales.unit_scale(net), element.storage)


def _is_typed_fp8(format: Format) -> bool:
    """Only a Q writes FP8, and it rounds as well. On a GPU without FP8, such codes stay in fp32."""
    return format.name == "fp8" and capabilities.has("fp8")


def _with_the_layer(net: Net, op: Quantize, element: Format) -> Tensor:
    step = op.scale.float()
    step = 1 / step if op.rule.scaling == "multiply" else step
    x = net.tensor(op.x)
    # The layer saturates only at its type's limits.
    for operation, limit, own in (("MAX", op.qmin, element.lowest), ("MIN", op.qmax, element.highest)):
        if limit != own:
            x = net.binary(operation, net.cast(x, torch.float32), net.tensor(limit * step))
    axes = varying_axes(step.shape)
    return scales.typed_layer(
        net, "quantize", x, net.tensor(step.reshape([-1] * len(axes))), element.storage, *axes
    )


def _with_arithmetic(net: Net, op: Quantize, recipe: Recipe) -> Tensor:
    """The codes in fp32, rounded wherever the source rounds."""
    nodes, rule = Quantize.of(net.node.args), op.rule
    compute = rule.compute if rule.compute in HALVES else torch.float32
    blocks = scales.Blocks(net, value_of(net.node).shape, nodes[1:3])
    x = blocks.split(net.tensor(op.x, compute))
    steps = _scaled(net, x, op.scale, nodes.scale, rule, blocks, compute)

    def add_zero_point(steps: Tensor, when: str) -> Tensor:
        if op.zero_point is not None and (rule.zero_point == "after") == (when == "after"):
            zero_point = blocks.parameter(op.zero_point, nodes.zero_point, compute)
            steps = net.binary("SUM", net.cast(steps, compute), zero_point)
        return net.cast(steps, torch.float32)

    in_float64 = _needs_float64_ties(op, recipe)
    if in_float64 and not is_tabulable(nodes):
        added_first = op.zero_point is not None and rule.zero_point == "before"
        zero_point = blocks.parameter(op.zero_point, nodes.zero_point, compute) if added_first else None
        steps = off_ties(net, x, steps, blocks.parameter(op.scale, nodes.scale, compute), zero_point)
    steps = add_zero_point(steps, "before")
    if op.format.is_integer or rule.grid == "integer":
        is_added = recipe.rounds_by_adding and rule.ties == "even"
        steps = _rounded_by_adding(net, steps) if is_added else _to_integer(net, steps, rule)
    lowest, highest = torch.tensor([op.qmin, op.qmax], dtype=torch.float64).to(compute).tolist()
    codes = net.clip(add_zero_point(steps, "after"), lowest, highest)
    if op.format.is_integer and highest > op.format.highest:  # the limit rounds up, and eager's cast wraps it
        wrapped = net.scalar(op.format.lowest, torch.float32, net.rank(codes))
        codes = net.select(net.binary("LESS", codes, highest), codes, wrapped)
    if not op.format.is_integer and (not _is_typed_fp8(op.format) or rule.ties != "even"):
        codes = _to_float_format(net, codes, op.format, rule)
    if in_float64 and is_tabulable(nodes):
        codes = correct_ties(net, x, codes, op, blocks)
    return blocks.join(codes)


def _scaled(
    net: Net,
    x: Tensor,
    scale: Tensor,
    node: Node,
    rule: Rounding,
    blocks: scales.Blocks,
    compute: torch.dtype,
) -> Tensor:
    if rule.scaling == "divide":
        return net.binary("DIV", x, blocks.parameter(scale, node, compute))
    if isinstance(scale, torch.Tensor):
        scale = rule.multiplier(scale.to(product_dtype(scale.dtype)))
    elif rule.scaling == "reciprocal":
        scale = net.cast(scale, torch.float32) if rule.compute == torch.float64 else scale
        scale = net.binary("DIV", net.scalar(1.0, net.dtype(scale), net.rank(scale)), scale)
    return net.binary("PROD", x, blocks.parameter(scale, node, compute))


def _rounded_by_adding(net: Net, steps: Tensor) -> Tensor:
    """Beside 1.5 * 2**23, fp32 holds only integers. The limits keep the two steps from cancelling."""
    shift, limit = 1.5 * 2**23, 2.0**22
    shifted = net.binary("SUM", steps, shift)
    return net.binary(
        "SUB", net.binary("MAX", net.binary("MIN", shifted, shift + limit), shift - limit), shift
    )


def _to_integer(net: Net, steps: Tensor, rule: Rounding) -> Tensor:
    nearest = net.unary("ROUND", steps)
    if rule.ties == "even":
        return nearest
    is_tie = net.binary("EQUAL", net.unary("ABS", net.binary("SUB", steps, nearest)), 0.5)
    return net.select(
        is_tie, net.binary("SUM", steps, net.binary("PROD", net.unary("SIGN", steps), 0.5)), nearest
    )


def _to_float_format(net: Net, steps: Tensor, format: Format, rule: Rounding) -> Tensor:
    assert format.mantissa_bits is not None
    power = power_below(net, net.unary("ABS", steps), format.smallest_normal, format.highest)
    spacing = net.binary("PROD", power, 2.0**-format.mantissa_bits)
    return net.binary("PROD", _to_integer(net, net.binary("DIV", steps, spacing), rule), spacing)
