"""Integers of 8 and 16 bits, and FP8, which TensorRT holds for quantization and hardly computes on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import dtype_of, packet, value_of
from trtparity.graph.views import users_behind_views
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import LOGICAL, POINTWISE, is_stored
from trtparity.quant import HALVES, dequantize, quantize
from trtparity.registry import node_repair, repair

aten = torch.ops.aten

_NARROW = (torch.int8, torch.uint8, torch.int16, torch.uint16)
_SELECTING = (aten.clamp, aten.hardtanh, aten.where, aten.maximum, aten.minimum)


def _needs_an_int8_constant(node: Node) -> bool:
    return (
        packet(node) is aten.pow or operands.truncates(node) or any(map(is_stored, operands.operands(node)))
    )


def _compares_narrow_integers(node: Node) -> bool:
    if dtype_of(node) != torch.bool or packet(node) in (*LOGICAL, aten.isinf):
        return False
    dtypes = set(map(dtype_of, operands.tensors(node)))
    if dtypes.isdisjoint(_NARROW) or (dtype := operands.computing_dtype(node)) not in _NARROW:
        # A whole float gets the type of the tensor that it is compared with.
        return dtypes <= set(_NARROW) and bool(dtypes) and bool(operands.numbers(node))
    return dtype != torch.int8 or _needs_an_int8_constant(node)


@node_repair(*POINTWISE, when=_compares_narrow_integers)
def compare_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT compares no uint8 or int16, and no int8 with a constant."""
    dtype = operands.computing_dtype(node)
    if dtype not in _NARROW:
        return operands.call_in(dtype, node, args, kwargs)

    def widened(x: Any) -> Any:
        """Eager wraps a number into the tensor's range."""
        return (
            x.int()
            if isinstance(x, Tensor)
            else torch.tensor(x).to(dtype).item()
            if isinstance(x, int)
            else x
        )

    return operands.call_with(node, widened, args, kwargs)


def _leaves_int8(node: Node) -> bool:
    return dtype_of(node) == torch.int8 and (packet(node) is aten.neg or _needs_an_int8_constant(node))


@node_repair(*POINTWISE, when=_leaves_int8)
def compute_int8_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT takes an int8 constant only in front of a dequantize layer, and negates int8 as floats."""
    result: Tensor = operands.call_in(torch.int32, node, args, kwargs)
    return result.to(torch.int8) if packet(node) in _SELECTING else operands.wrapped(result, torch.int8)


def _writes_an_int8_constant(node: Node) -> bool:
    stored = (each for each in node.all_input_nodes if is_stored(each) and dtype_of(each) == torch.int8)
    return dtype_of(node) == torch.int8 and (packet(node) is aten.constant_pad_nd or any(stored))


@node_repair(
    *(aten.constant_pad_nd, aten.cat, aten.slice_scatter, aten.scatter, aten.index_put, aten.index_copy),
    when=_writes_an_int8_constant,
)
def write_int8_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT takes an int8 constant only in front of a dequantize layer."""
    args = pytree.tree_map_only(Tensor, lambda x: x.int() if x.dtype == torch.int8 else x, args)
    op: Any = node.target
    return op(*args, **kwargs).to(torch.int8)


@node_repair(
    aten.argmax,
    aten.argmin,
    aten.any,
    when=lambda node: dtype_of(node.args[0]) in _NARROW[1:] and dtype_of(node) not in _NARROW,
)
def search_in_float32(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT reduces no uint8 or int16."""
    return packet(node)(x.float(), *args, **kwargs)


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
        each.op == "output" or dtype_of(each) not in (None, *_NARROW) for each in readers
    ) and not is_stored(node.args[0])
    is_held = source in (torch.float32, *HALVES, torch.int64, torch.int32, torch.int8, torch.bool)
    return dtype_of(node) == torch.uint8 and is_held and is_passed_on


@repair(aten._to_copy.default, when=_narrows_for_a_cast_or_an_output)
def quantize_to_uint8(x: Tensor, /, **_: Any) -> Tensor:
    """Torch-TensorRT casts nothing to uint8, and TensorRT passes none between two layers."""
    whole = x.float().trunc() if x.is_floating_point() else (x.long() % 256).float()
    remainder = whole - (whole / 256).floor() * 256  # eager wraps, and a quantize saturates
    return quantize(remainder, torch.ones([1] * x.dim(), device=x.device), format="uint8")
