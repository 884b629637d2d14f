"""Convolutions, in the forms that Torch-TensorRT and the builder take."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import releases
from trtparity.graph.layers import is_transposed_convolution
from trtparity.graph.nodes import dtype_of, is_integral, is_stored, value_of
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
