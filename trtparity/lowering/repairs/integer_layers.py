"""Layers that TensorRT has only for floats."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_integral, packet, value_of
from trtparity.graph.sizes import largest
from trtparity.lowering.repairs.operands import wrapped
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_MOST_PRODUCTS = 2**24
"""The builder need not fuse the products with their sum, and each takes 8 bytes."""


def _is_integral(node: Node) -> bool:
    return is_integral(dtype_of(node))


@node_repair(aten.mm, aten.bmm, aten.mv, aten.dot, aten.matmul, aten.addmm, aten.linear, when=_is_integral)
def multiply_and_sum(node: Node, /, *args: Any, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """TensorRT multiplies no integer matrices."""
    if packet(node) is aten.addmm:
        bias, a, b = args
    else:
        a, b, bias = args[0], args[1], args[2] if len(args) > 2 else None
        b = b.t() if packet(node) is aten.linear else b
    if largest(value_of(node).numel()) * largest(a.shape[-1]) > _MOST_PRODUCTS:
        raise Refusal("TensorRT multiplies no large integer matrices; cast the operands to a float type")
    a, b = a.long(), b.long()
    if b.dim() == 1:
        result = (a * b).sum(-1)
    else:
        result = (a.unsqueeze(-1) * (b if a.dim() == 1 else b.unsqueeze(-3))).sum(-2)
    result = result if alpha == 1 else result * int(alpha)
    return wrapped(result if bias is None else result + bias.long() * int(beta), value_of(node).dtype)


@node_repair(aten.convolution, "tensorrt.conv_asym_pad", when=_is_integral)
def refuse_integer_convolution(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT convolves no integers; cast the operands to a float type")


@node_repair(
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d),
    when=lambda node: dtype_of(node) in (torch.int32, torch.int64),
)
def refuse_integer_pooling(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT pools no int32 or int64; cast the input to a float type")
