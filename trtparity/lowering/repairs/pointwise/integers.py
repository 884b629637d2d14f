"""int32 and int64 that Torch-TensorRT passes through a type too narrow for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, packet
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import WIDE_INTEGERS
from trtparity.lowering.repairs.shared import compute_in_int64, takes_int32
from trtparity.registry import node_repair, repair

aten = torch.ops.aten


@repair(aten.where.self, when=lambda node: dtype_of(node) == torch.int64)
def where_in_int64(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """Torch-TensorRT's `where` narrows int64 to int32."""
    rank = max(condition.dim(), then.dim(), otherwise.dim())
    # With all the axes, so that it also widens an index, which is int32 in the engine.
    chosen = condition.bool().long()[(None,) * (rank - condition.dim())]
    return then.long() * chosen + otherwise.long() * (1 - chosen)


@node_repair(aten.floor, aten.ceil, aten.round, when=lambda node: dtype_of(node) in WIDE_INTEGERS)
def skip_integer_rounding(node: Node, x: Tensor) -> Tensor:
    """TensorRT's `floor`, `ceil` and `round` take only floats."""
    return x + 0


@node_repair(aten.isinf, when=lambda node: dtype_of(node.args[0]) in (torch.int64, torch.uint8, torch.bool))
def isinf_in_float32(node: Node, x: Tensor) -> Tensor:
    """TensorRT's `isinf` takes only floats."""
    return x.float().isinf()


@node_repair(
    aten.remainder,
    aten.fmod,
    aten.div,
    when=lambda node: dtype_of(node) in WIDE_INTEGERS and operands.truncates(node),
)
def trunc_divide_integers(node: Node, a: Any, b: Any, /, **_: Any) -> Tensor:
    """Torch-TensorRT takes a quotient's sign from the product of the operands, which overflows."""
    a, b = (each.to(dtype_of(node)) if isinstance(each, Tensor) else each for each in (a, b))
    quotient = aten.div.Tensor_mode(a, b, rounding_mode="floor")
    if packet(node) is not aten.remainder:
        quotient = quotient + ((quotient < 0) & (quotient * b != a)).to(quotient.dtype)
    return quotient if packet(node) is aten.div else a - quotient * b


node_repair(aten.neg, when=takes_int32)(compute_in_int64)
