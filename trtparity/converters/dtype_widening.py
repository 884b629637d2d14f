"""Types that TensorRT cannot pass from one layer to the next travel in a wider one that is exact."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities, weak_typing
from trtparity.converters.net import Net, Tensor
from trtparity.graph.nodes import dtype_name, dtype_of, value_of
from trtparity.graph.views import behind_views, users_behind_views
from trtparity.quant import DEQUANTIZE, QUANTIZE

aten = torch.ops.aten

_WIDER_TYPES = {
    torch.uint8: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.float8_e5m2: torch.float32,
}
_AT_BOUNDARY = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_MOST_AXES = 8
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def wider_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a network holds `dtype`."""
    if dtype == torch.float8_e4m3fn and not capabilities.has("fp8"):
        return torch.float32
    return _WIDER_TYPES.get(dtype, dtype)


def _reads_a_wider_type(user: Node) -> bool:
    """Whether a node computes the same from a wider type."""
    if user.op == "output" or user.target in (DEQUANTIZE, aten._to_copy.default):
        return True
    result = user.meta.get("val")
    widens = isinstance(result, torch.Tensor) and result.dtype.itemsize > 1
    return widens or getattr(user.target, "overloadpacket", None) in _COMPARISONS


def refuse_input(node: Node) -> str | None:
    """Why `node`'s tensor cannot be read in an engine."""
    dtype = value_of(node).dtype
    if value_of(node).dim() > _MOST_AXES:
        return f"TensorRT has at most {_MOST_AXES} axes; merge some before the model"
    source = behind_views(node)[0]
    if (
        dtype in _AT_BOUNDARY
        or source.op == "get_attr"
        or (source.target is QUANTIZE and not refuse_result(source))
    ):
        return None
    wider = dtype_name(_WIDER_TYPES.get(dtype, torch.float32))
    return f"TensorRT has no {dtype_name(dtype)} input; cast it to {wider} before the model"


def refuse_result(node: Node) -> str | None:
    """Why `node`'s result cannot reach its users from an engine."""
    dtype, users = value_of(node).dtype, users_behind_views(node)
    if dtype == torch.uint8:
        blocked = [user for user in users if not _reads_a_wider_type(user)]
    elif dtype == torch.float8_e4m3fn:
        blocked = [user for user in users if user.target is not DEQUANTIZE and user.op != "output"]
    else:
        blocked = [user for user in users if dtype not in _AT_BOUNDARY and user.target is not DEQUANTIZE]
    if not blocked:
        return None
    where = "return it" if blocked[0].op == "output" else f"pass it to {blocked[0].target}"
    wider = "float32" if dtype.is_floating_point else "complex" if dtype.is_complex else "int32"
    return f"TensorRT cannot compute on {dtype_name(dtype)} or {where}; use {wider} there"


def refuse_plain_int8(node: Node, settings: Any) -> str | None:
    """A weakly typed network takes an int8 tensor for a quantized one, and wants its range."""
    if not weak_typing.applies(settings):
        return None

    def is_int8(each: Node) -> bool:
        return dtype_of(each) == torch.int8

    sources = [behind_views(each)[0] for each in node.all_input_nodes if is_int8(each)]
    reads = any(
        each.op != "get_attr" and (each.target is not QUANTIZE or refuse_plain_int8(each, settings))
        for each in sources
    )
    writes = is_int8(node) and any(user.target is not DEQUANTIZE for user in users_behind_views(node))
    if reads or writes:
        return "a weakly typed network cannot hold plain int8 tensors; pass use_explicit_typing=True"
    return None


def store(net: Net, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, whose values `dtype` holds, as the result of the node that `net` converts."""
    if dtype == torch.int8 and net.weakly_typed:
        return net.cast(x, torch.int32)
    return net.cast(x, wider_type(dtype))
