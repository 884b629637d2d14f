"""fp16 and bf16 arithmetic that Torch-TensorRT computes in too narrow a type."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from trtparity._host import releases
from trtparity.graph.marks import ON_CUDA
from trtparity.graph.nodes import dtype_of, is_number, packet, value_of
from trtparity.lowering.repairs import operands
from trtparity.quant import HALVES
from trtparity.registry import node_repair, repair

aten = torch.ops.aten

_WIDER = (torch.float32, torch.float64, torch.int32, torch.int64)


def _is_rounded(number: Any, dtype: torch.dtype) -> bool:
    if isinstance(number, Node):  # a dynamic size may be any number
        return is_number(number)
    with unset_fake_temporarily():
        wide = torch.tensor(number, dtype=torch.float64, device="cpu").float()
        return bool(wide.to(dtype).float() != wide)


def _loses_a_number(node: Node) -> bool:
    """Eager multiplies and divides by a number in fp32. It adds one in fp32 on CUDA, but not on the CPU."""
    dtype = dtype_of(node)
    if dtype is None or dtype not in HALVES or node.kwargs.get("rounding_mode"):
        return False
    if packet(node) in (aten.add, aten.sub) and ON_CUDA not in node.meta:
        return False
    return any(_is_rounded(each, dtype) for each in (*operands.operands(node), node.kwargs.get("alpha", 1)))


@node_repair(aten.mul, aten.div, aten.add, aten.sub, when=_loses_a_number)
def scalar_op_in_float32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT rounds a scalar operand to the tensor's 16-bit type, and eager keeps it in fp32."""
    is_shared = any(len(each.users) > 1 for each in operands.tensors(node))

    def widened(x: Any) -> Any:
        if isinstance(x, int | float):  # one of another rank is expanded, and stored at the result's size
            return torch.full([1] * value_of(node).dim(), x, dtype=torch.float32)
        if not isinstance(x, Tensor):
            return x
        # The builder ends a matmul's kernel at a result that both a cast and another layer read.
        return -(-x).float() if is_shared and x.dtype in HALVES else x.float()

    return packet(node)(*map(widened, args), **kwargs).to(dtype_of(node))


@repair(aten.where.self, when=lambda node: dtype_of(node) == torch.bfloat16 and releases.is_before(2, 14))
def where_in_float32(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """Before 2.14, Torch-TensorRT's `where` treats bf16 as an integer type."""
    return torch.where(condition, then.float(), otherwise.float()).bfloat16()


def scales_by_a_wider_0d_tensor(node: Node) -> bool:
    other = node.args[1]
    is_wider = dtype_of(other) in (*_WIDER, *HALVES) and dtype_of(other) != dtype_of(node)
    return dtype_of(node) in HALVES and is_wider and not value_of(other).dim() and not node.kwargs


@node_repair(aten.mul.Tensor, aten.div.Tensor, when=scales_by_a_wider_0d_tensor)
def scale_by_0d_in_float32(node: Node, /, *args: Any) -> Tensor:
    """Torch-TensorRT rounds a 0-d factor or divisor to 16 bits, where it loses digits or overflows."""
    return operands.call_in(torch.float32, node, args, {}).to(dtype_of(node))


@node_repair(aten.trunc, when=lambda node: dtype_of(node) == torch.bfloat16)
def trunc_in_float32(node: Node, x: Tensor) -> Tensor:
    """Torch-TensorRT's `trunc` treats bf16 as an integer type, and returns it unchanged."""
    return x.float().trunc().bfloat16()
