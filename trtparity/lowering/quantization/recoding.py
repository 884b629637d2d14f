"""Encodes codes, scales and zero points the way TensorRT wants them, without changing a value."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Quantize, uniform_value
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, FORMATS, QUANTIZE, Format, dequantize
from trtparity.quant.blocks import in_blocks, split, spread
from trtparity.quant.packing import pack, unpack

INT8 = FORMATS["int8"]


def recode(graph: Lowering) -> None:
    _guard_integer_constants(graph)
    for node in graph.nodes(QUANTIZE, DEQUANTIZE):
        _narrow_float64_scale(graph, node)
        _drop_zero_point_of_zero(graph, node)
    weights: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    activations: dict[tuple[Node, float], Node] = {}
    for node in graph.nodes(DEQUANTIZE):
        op = Dequantize.of(node.args)
        if all(each is None or graph.constants.is_foldable(each) for each in op[:3]):
            if node.args not in weights:  # a shared weight is recoded once
                weights[node.args] = graph.emit(
                    node, lambda *args: _recoded_weight(Dequantize.of(args)), *node.args
                )
            node.args = weights[node.args]
        else:
            _recode_activation(graph, node, activations)
        _drop_zero_point_of_zero(graph, node)


def _guard_integer_constants(graph: Lowering) -> None:
    """The builder takes an INT8 constant only in front of a DQ, but codes may be looked up first."""

    def through_dequantize(codes: torch.Tensor) -> torch.Tensor:
        return dequantize(codes, torch.ones([1] * codes.dim(), device=codes.device)).to(torch.int8)

    for node in graph.gm.graph.find_nodes(op="get_attr"):
        if (
            graph.constants.is_known(node)
            and (value := graph.constants.value(node)).dtype == torch.int8
            and value.dim()
        ):
            for user in [each for each in node.users if each.target not in (QUANTIZE, DEQUANTIZE)]:
                user.replace_input_with(node, graph.emit(user, through_dequantize, node))


def _narrow_float64_scale(graph: Lowering, node: Node) -> None:
    """Observers compute scales in fp32, and only store them as float64."""
    scale: Any = node.args[1]
    if value_of(scale).dtype != torch.float64:
        return
    if node.target is DEQUANTIZE and Dequantize.of(node.args).format.bits > 16:
        return  # such codes do not fit fp32
    if graph.constants.is_foldable(scale):
        value, zero_point = graph.constants.value(scale), node.args[2]
        if (
            node.target is DEQUANTIZE
            and graph.constants.is_foldable(zero_point)
            and _has_fractions(graph, zero_point)
        ):
            return  # fp32 would round the difference before the product
        if torch.equal(value.float().double(), value):
            node.update_arg(1, graph.emit(node, torch.Tensor.float, scale))
        return
    cast, views = behind_views(scale)
    if cast.target is torch.ops.aten._to_copy.default and value_of(cast.args[0]).dtype != torch.float64:
        node.update_arg(1, graph.replay(node, graph.emit(node, torch.Tensor.float, cast.args[0]), views))


def _has_fractions(graph: Lowering, constant: Any) -> bool:
    return bool(graph.constants.value(constant).double().frac().any())


def _drop_zero_point_of_zero(graph: Lowering, node: Node) -> None:
    zero_point: Any = node.args[2]
    if graph.constants.is_foldable(zero_point) and not graph.constants.value(zero_point).any():
        node.update_arg(2, None)


def _recoded_weight(op: Dequantize) -> tuple[Any, ...]:
    if not op.codes.numel():
        return op.args()
    whole = op.format.is_integer and not (op.zero_point is not None and op.zero_point.is_floating_point())
    if whole and not op.format.is_packed(op.codes.dtype):
        op = _signed(op)
    if op.zero_point is None and not op.divide and op.codes.itemsize == 1:
        op = _with_plain_zeros(op)
    return op.args()


def _with_plain_zeros(op: Dequantize) -> Dequantize:
    """A block of zeros often has a scale of 0, or E8M0's smallest, which TensorRT's layer does not take."""
    scale = op.scale.double()
    if not (tiny := scale.abs() < torch.finfo(torch.float32).tiny).any():
        return op
    is_packed = op.format.is_packed(op.codes.dtype)
    codes = unpack(op.codes, op.format) if is_packed else op.codes
    blocks, within = split(codes.half() != 0, scale.shape)
    zero = (scale == 0) | (tiny & ~blocks.any(within, keepdim=True).reshape(scale.shape))
    if not op.format.is_integer:  # 0 times NaN or infinity is NaN
        zero &= split(codes.half().isfinite(), scale.shape)[0].all(within, keepdim=True).reshape(scale.shape)
    codes = codes.view(torch.uint8).masked_fill(spread(zero, codes.shape), 0).view(codes.dtype)
    return op._replace(
        codes=pack(codes, op.format) if is_packed else codes,
        scale=scale.masked_fill(zero, 1).to(op.scale.dtype),
    )


def _signed(op: Dequantize) -> Dequantize:
    """Takes the zero point into the codes where they still fit; else only makes them signed."""
    signed: Format = op.format if op.format.bits == 4 and _fits(op.codes, op.format) else INT8
    if op.zero_point is None and _fits(op.codes, signed):
        return op._replace(codes=op.codes.to(torch.int8), format=signed)
    zero_point = (
        op.scale.new_zeros([1] * op.codes.dim(), dtype=torch.int32)
        if op.zero_point is None
        else op.zero_point
    )
    if all(_fits(end.int() - zero_point.int(), signed) for end in _ends_of_blocks(op.codes, zero_point)):
        # The differences fit, so they come out right even where the casts wrap.
        steps = in_blocks(torch.sub, op.codes.to(torch.int8), zero_point.to(torch.int8))
        return op._replace(codes=steps, zero_point=None, format=signed)
    if op.codes.dtype == torch.uint8:
        return op._replace(
            codes=(op.codes ^ 128).view(torch.int8), zero_point=zero_point.int() - 128, format=INT8
        )
    return op._replace(format=signed)


def _ends_of_blocks(codes: torch.Tensor, parameter: torch.Tensor) -> list[torch.Tensor]:
    """The lowest and the highest code for each element of the parameter."""
    blocks, within = split(codes if codes.itemsize == 1 else codes.int(), parameter.shape)
    if not within:
        return [blocks]
    return [reduce(blocks, within).reshape(parameter.shape) for reduce in (torch.amin, torch.amax)]


def _fits(codes: torch.Tensor, format: Format) -> bool:
    return format.holds(int(codes.min()), int(codes.max()))


def _recode_activation(graph: Lowering, node: Node, made: dict[tuple[Node, float], Node]) -> None:
    """Makes the codes between a quantize and its dequantize INT8, if possible with a zero point of 0."""
    reader = Dequantize.of(node.args)
    source, views = behind_views(reader.codes)
    if source.target is not QUANTIZE:
        return
    writer = Quantize.of(source.args)
    shift = _shift_into_int8(graph, writer)
    if shift is None or (not shift and writer.format is INT8):
        return
    shifted = functools.partial(_shifted, shift=int(shift))
    if (source, shift) not in made:
        zero_point = graph.emit(source, shifted, writer.zero_point, writer.scale)
        rule = replace(writer.rule, zero_point="after") if shift else writer.rule  # a shift moves no tie
        moved = writer._replace(
            rule=rule, zero_point=zero_point, format=INT8, qmin=writer.qmin - shift, qmax=writer.qmax - shift
        )
        made[source, shift] = graph.call(source, QUANTIZE, *moved.args())
        _drop_zero_point_of_zero(graph, made[source, shift])
    codes = graph.replay(node, made[source, shift], views)
    zero_point = graph.emit(node, shifted, reader.zero_point, reader.scale)
    node.args = reader._replace(codes=codes, zero_point=zero_point, format=INT8).args()


def _shift_into_int8(graph: Lowering, op: Quantize) -> float | None:
    if not op.format.is_integer or op.qmax - op.qmin > 255:
        return None
    shifts = [0.0]
    whole = op.zero_point is None or (
        op.rule.zero_point == "after" and not value_of(op.zero_point).is_floating_point()
    )
    if whole and op.rule.compute in (torch.float32, torch.float64):  # else a shift would change the rounding
        shifts.append(op.qmin + 128)
        if graph.constants.is_foldable(op.zero_point):
            shifts.insert(0, uniform_value(graph.constants.value(op.zero_point)) or 0.0)
    return next((shift for shift in shifts if INT8.holds(op.qmin - shift, op.qmax - shift)), None)


def _shifted(zero_point: torch.Tensor | None, scale: torch.Tensor, shift: int) -> torch.Tensor | None:
    if not shift:
        return zero_point
    if zero_point is None:
        return torch.full([1] * scale.dim(), -shift, device=scale.device)
    return zero_point.to(torch.promote_types(zero_point.dtype, torch.int32)) - shift
