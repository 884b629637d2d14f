"""Layers that TensorRT has only for floats."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_integral
from trtparity.registry import Refusal, general_repair

aten = torch.ops.aten


@general_repair(
    *(aten.mm, aten.bmm, aten.mv, aten.dot, aten.matmul, aten.addmm, aten.linear),
    *(aten.convolution, "tensorrt.conv_asym_pad"),
    when=lambda node: is_integral(dtype_of(node)),
)
def refuse_integer_product(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT multiplies no integer matrices; cast the operands to a float type")


@general_repair(
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d),
    when=lambda node: dtype_of(node) in (torch.int32, torch.int64),
)
def refuse_integer_pooling(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT pools no int32 or int64; cast the input to a float type")
