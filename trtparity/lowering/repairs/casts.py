"""Casts and copies: `_to_copy`, `convert_element_type` and `copy`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import dtype_of, is_stored, value_of
from trtparity.graph.views import users_behind_views
from trtparity.lowering.repairs.operands import NARROW_INTEGERS
from trtparity.quant import HALVES, dequantize, quantize
from trtparity.registry import node_repair, repair

aten = torch.ops.aten


def _stays_on_its_device(node: Node) -> bool:
    return "dtype" not in node.kwargs and value_of(node).device == value_of(node.args[0]).device


@node_repair(aten._to_copy.default, when=_stays_on_its_device, scope="unconverted")
def drop_copy_without_dtype(node: Node, x: Tensor, /, **_: Any) -> Tensor:
    """Torch-TensorRT converts `_to_copy` only if it has a `dtype` argument."""
    return x


@node_repair(torch.ops.prims.convert_element_type.default, scope="unconverted")
def convert_element_type_as_cast(node: Node, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch-TensorRT has no converter for this cast, which PyTorch's decompositions emit."""
    return x.to(dtype)


def _widens_fp8(node: Node) -> bool:
    return dtype_of(node.args[0]) == torch.float8_e4m3fn and not is_stored(node.args[0])


@node_repair(aten._to_copy.default, when=_widens_fp8)
def dequantize_fp8(node: Node, x: Tensor, /, **_: Any) -> Tensor:
    """TensorRT reads FP8 only through a dequantize layer."""
    dtype = value_of(node).dtype
    scale = torch.ones([1] * x.dim(), device=x.device)
    return dequantize(x, scale, dtype=dtype if dtype.is_floating_point else torch.float32).to(dtype)


def _narrows_for_a_cast_or_an_output(node: Node) -> bool:
    source, readers = dtype_of(node.args[0]), users_behind_views(node)
    is_passed_on = all(
        each.op == "output" or dtype_of(each) not in (None, *NARROW_INTEGERS) for each in readers
    ) and not is_stored(node.args[0])
    is_held = source in (torch.float32, *HALVES, torch.int64, torch.int32, torch.int8, torch.bool)
    return dtype_of(node) == torch.uint8 and is_held and is_passed_on


@repair(aten._to_copy.default, when=_narrows_for_a_cast_or_an_output)
def quantize_to_uint8(x: Tensor, /, **_: Any) -> Tensor:
    """Torch-TensorRT has no cast to uint8, and TensorRT cannot pass a cast's uint8 on to another layer."""
    whole = x.float().trunc() if x.is_floating_point() else (x.long() % 256).float()
    remainder = whole - (whole / 256).floor() * 256  # eager wraps, and a quantize saturates
    return quantize(remainder, torch.ones([1] * x.dim(), device=x.device), format="uint8")


def _broadcasts(node: Node) -> bool:
    wanted, given = value_of(node).shape, getattr(node.args[1], "meta", {}).get("val")
    if not isinstance(given, Tensor):
        return False
    if given.dim() != len(wanted):
        return True
    return any(statically_known_true(a != b) for a, b in zip(given.shape, wanted, strict=True))


@node_repair(aten.copy.default, when=_broadcasts)
def broadcast_copy(node: Node, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Torch-TensorRT's `copy` does not broadcast the source to the destination's shape."""
    return source.to(x.dtype).expand(x.shape)
