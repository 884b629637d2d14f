"""The types and shapes of any pointwise op's operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import dtype_of, is_integral, is_stored, packet, value_of
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import (
    LOGICAL,
    NARROW_INTEGERS,
    POINTWISE,
    is_beyond_int32,
)
from trtparity.lowering.repairs.pointwise.half_precision import scales_by_a_wider_0d_tensor
from trtparity.lowering.repairs.shared import is_split_after_a_bias, unsqueeze_bias
from trtparity.registry import node_repair

aten = torch.ops.aten

_SELECTING = (aten.clamp, aten.hardtanh, aten.where, aten.maximum, aten.minimum)


def _needs_an_int8_constant(node: Node) -> bool:
    return (
        packet(node) is aten.pow or operands.truncates(node) or any(map(is_stored, operands.operands(node)))
    )


def _int8_needs_widening(node: Node) -> bool:
    return dtype_of(node) == torch.int8 and (packet(node) is aten.neg or _needs_an_int8_constant(node))


@node_repair(*POINTWISE, when=_int8_needs_widening)
def compute_int8_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT takes an int8 constant only in front of a dequantize layer, and negates int8 as floats."""
    result: Tensor = operands.call_in(torch.int32, node, args, kwargs)
    return result.to(torch.int8) if packet(node) in _SELECTING else operands.wrapped(result, torch.int8)


def _needs_promotion(node: Node) -> bool:
    """Torch-TensorRT promotes fp32 and 16-bit floats as PyTorch does, so only other types count."""
    op: Any = node.target
    if op.namespace not in ("aten", "prims") or packet(node) is aten.masked_fill:
        return False  # an operand may be a mask or an index
    if op in (aten.mul.Tensor, aten.div.Tensor) and scales_by_a_wider_0d_tensor(node):
        return False  # eager does not round that factor, and another repair keeps it wide
    dtypes = {
        each for each in map(dtype_of, operands.tensors(node)) if is_integral(each) or each == torch.float64
    }
    wanted = operands.computing_dtype(node) if dtypes else None
    return wanted is not None and not wanted.is_complex and dtypes != {wanted}


@node_repair(*POINTWISE, when=_needs_promotion)
def promote_operands(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT does not always cast operands to the type that PyTorch promotes them to."""
    return operands.call_in(operands.computing_dtype(node), node, args, kwargs)


def _compares_narrow_integers(node: Node) -> bool:
    if dtype_of(node) != torch.bool or packet(node) in (*LOGICAL, aten.isinf):
        return False
    dtype = operands.computing_dtype(node)
    return _needs_an_int8_constant(node) if dtype == torch.int8 else dtype in NARROW_INTEGERS


# Tried before `promote_operands`, whose casts to uint8 or int16 would stay in PyTorch.
@node_repair(*POINTWISE, when=_compares_narrow_integers)
def compare_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT cannot compare uint8 or int16, or int8 with a constant."""
    dtype: Any = operands.computing_dtype(node)
    limits = torch.iinfo(dtype)

    def wrap(x: Any) -> Any:
        return (x - limits.min) % 2**limits.bits + limits.min

    def widened(x: Any) -> Any:
        """Eager wraps a number, or a 0-d tensor of a wider type, into the common type's range."""
        if not isinstance(x, Tensor):
            return wrap(x) if isinstance(x, int) else x
        return x.int() if x.dim() or x.dtype == dtype else wrap(x.long()).int()

    return operands.call_with(node, widened, args, kwargs)


def _scales_in_another_type(node: Node) -> bool:
    alpha: Any = node.kwargs.get("alpha", 1)
    dtype = dtype_of(node)
    if isinstance(alpha, Node) or alpha == 1:
        return False
    return dtype_of(node.args[1]) not in (dtype, None) or dtype == torch.int8 or abs(alpha) >= 2**31


@node_repair(aten.add, aten.sub, when=_scales_in_another_type)
def promote_before_alpha(node: Node, a: Any, b: Any, /, *, alpha: Any) -> Tensor:
    """Torch-TensorRT multiplies by `alpha` before it promotes the operands."""
    return packet(node)(a, (b.to(dtype_of(node)) if isinstance(b, Tensor) else b) * alpha)


def _empty_operand(node: Node) -> int | None:
    """The position of an operand that has the shape of the result, if that is empty."""
    shape = getattr(node.meta["val"], "shape", ())
    if len(node.args) < 2 or not any(statically_known_true(size == 0) for size in shape):
        return None
    shapes = [str(value_of(each).shape) if dtype_of(each) else None for each in node.args]
    return shapes.index(str(shape)) if str(shape) in shapes and len(set(shapes)) > 1 else None


@node_repair(*POINTWISE, when=lambda node: _empty_operand(node) is not None)
def keep_empty_result(node: Node, /, *args: Any, **_: Any) -> Tensor:
    """Torch-TensorRT broadcasts an empty axis to one element."""
    position = _empty_operand(node)
    assert position is not None
    return args[position].to(dtype_of(node))


node_repair(aten.add.Tensor, when=is_split_after_a_bias)(unsqueeze_bias)


@node_repair(*POINTWISE, when=lambda node: any(map(is_beyond_int32, node.args)))
def widen_large_scalars(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT stores every integer scalar as int32."""
    dtype, result = operands.computing_dtype(node), value_of(node)
    if not is_integral(dtype):
        return operands.call_with(node, lambda x: float(x) if isinstance(x, int) else x, args, kwargs)

    def as_tensor(x: Any) -> Any:
        is_number = isinstance(x, int)
        return torch.full([1] * result.dim(), x, device=result.device).to(dtype) if is_number else x

    op = aten.clamp if packet(node) is aten.hardtanh else packet(node)
    return op(*map(as_tensor, args), **kwargs)
