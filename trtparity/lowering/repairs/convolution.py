"""Convolutions, in the forms that Torch-TensorRT and the builder take."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import releases
from trtparity.graph.layers import is_transposed_convolution
from trtparity.graph.nodes import dtype_of, is_integral, is_stored, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten


@node_repair(aten.convolution, "tensorrt.conv_asym_pad", when=lambda node: is_integral(dtype_of(node)))
def refuse_integer_convolution(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT has no integer convolution; cast the operands to a float type")


def _is_1d_with_a_computed_weight(node: Node) -> bool:
    return value_of(node).dim() == 3 and is_transposed_convolution(node) and not is_stored(node.args[1])


@node_repair(aten.convolution.default, when=_is_1d_with_a_computed_weight)
def conv_transpose1d_as_2d(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """Torch-TensorRT's 1-D transposed convolution takes only a constant weight."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    geometry = ([*stride, 1], [*padding, 0], [*dilation, 1], transposed, [*output_padding, 0], groups)
    return aten.convolution.default(x.unsqueeze(-1), weight.unsqueeze(-1), bias, *geometry).squeeze(-1)


def _by_axis(numbers: Any, x: Tensor) -> list[int]:
    """One number may stand for all the spatial axes."""
    return list(numbers) * ((x.dim() - 2) // len(numbers))


def _pads_past_a_dynamic_result(node: Node) -> bool:
    x = value_of(node.args[0])
    if not is_transposed_convolution(node) or not is_dynamic(*x.shape):
        return False
    return any(map(operator.gt, _by_axis(node.args[7], x), _by_axis(node.args[4], x)))


@node_repair(aten.convolution.default, when=_pads_past_a_dynamic_result)
def append_output_padding(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """With dynamic shapes, TensorRT drops the part of `output_padding` that exceeds `padding`."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    wanted = _by_axis(output_padding, x)
    reached = list(map(min, wanted, _by_axis(padding, x)))
    result = aten.convolution.default(x, weight, bias, stride, padding, dilation, transposed, reached, groups)
    # No input reaches the rest, so it holds only the bias.
    fill = torch.zeros(1, dtype=x.dtype, device=x.device) if bias is None else bias.to(x.dtype)
    fill = fill.reshape(1, -1, *[1] * len(wanted))
    for axis, missing in enumerate(map(operator.sub, wanted, reached), 2):
        if missing:
            rest = fill.expand(*result.shape[:axis], missing, *result.shape[axis + 1 :])
            result = torch.cat([result, rest], axis)
    return result


def _is_dilated_with_a_stored_weight(node: Node) -> bool:
    dilation: Any = node.args[5]
    return is_transposed_convolution(node) and max(dilation) > 1 and is_stored(node.args[1])


@node_repair(aten.convolution.default, when=_is_dilated_with_a_stored_weight, scope="unconverted")
def dilate_transposed_weight(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Any:
    """TensorRT-RTX has no transposed convolution with both a stride and a dilation."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    steps = _by_axis(dilation, x)
    # Zeros at the kernel's end stand for the output padding, which may be larger than the stride.
    axes = zip(weight.shape[2:], steps, _by_axis(output_padding, x), strict=True)
    spread = weight.new_zeros(*weight.shape[:2], *((taps - 1) * step + 1 + more for taps, step, more in axes))
    places: Any = (slice(0, taps * step, step) for taps, step in zip(weight.shape[2:], steps, strict=True))
    spread[(..., *places)] = weight
    ones, zeros = [1] * len(steps), [0] * len(steps)
    return aten.convolution.default(x, spread, bias, stride, padding, ones, transposed, zeros, groups)


def _has_no_bf16_kernel(node: Node) -> bool:
    """Measured on RTX. On standard TensorRT, only a computed weight such as a quantized one counts."""
    is_bf16 = dtype_of(node) == torch.bfloat16 and is_transposed_convolution(node)
    return is_bf16 and (releases.is_rtx() or not is_stored(node.args[1]))


@node_repair(aten.convolution.default, when=_has_no_bf16_kernel)
def conv_transpose_in_float32(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Any:
    """The builder has no transposed convolution in bf16."""
    bias = None if bias is None else bias.float()
    return aten.convolution.default(x.float(), weight.float(), bias, *geometry).to(x.dtype)
