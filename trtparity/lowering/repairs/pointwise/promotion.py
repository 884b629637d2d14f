"""The types and shapes of any pointwise op's operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import releases
from trtparity.graph.nodes import dtype_of, is_integral, is_stored, packet, value_of
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import (
    LOGICAL,
    NARROW_INTEGERS,
    POINTWISE,
    WITHOUT_A_CONSTANT_TYPE,
    is_beyond_int32,
    truncates,
)
from trtparity.lowering.repairs.pointwise.half_precision import scales_by_a_wider_0d_tensor
from trtparity.lowering.repairs.shared import give_the_bias_every_axis, is_split_after_a_bias
from trtparity.registry import node_repair

aten = torch.ops.aten

_ACTIVATIONS = (aten.sigmoid, aten.tanh)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_SELECTING = (aten.clamp, aten.hardtanh, aten.where, aten.maximum, aten.minimum)


def _needs_an_int8_constant(node: Node) -> bool:
    return (
        packet(node) is aten.pow or operands.truncates(node) or any(map(is_stored, operands.operands(node)))
    )


def _compares_narrow_integers(node: Node) -> bool:
    if dtype_of(node) != torch.bool or packet(node) in (*LOGICAL, aten.isinf):
        return False
    dtypes = set(map(dtype_of, operands.tensors(node)))
    if dtypes.isdisjoint(NARROW_INTEGERS) or (dtype := operands.computing_dtype(node)) not in NARROW_INTEGERS:
        # A whole float gets the type of the tensor that it is compared with.
        return dtypes <= set(NARROW_INTEGERS) and bool(dtypes) and bool(operands.numbers(node))
    return dtype != torch.int8 or _needs_an_int8_constant(node)


@node_repair(*POINTWISE, when=_compares_narrow_integers)
def compare_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT compares no uint8 or int16, and no int8 with a constant."""
    dtype = operands.computing_dtype(node)
    if dtype not in NARROW_INTEGERS:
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


def _converter_promotes(node: Node, wanted: torch.dtype) -> bool:
    """It promotes two tensors, and gives a number its tensor's type. Some converters go further."""
    tensors, numbers = operands.tensors(node), operands.numbers(node)
    dtypes = set(map(dtype_of, tensors))
    if any(is_stored(each) and dtype_of(each) in WITHOUT_A_CONSTANT_TYPE for each in tensors):
        return False
    if packet(node) in LOGICAL:
        return not any(is_stored(each) and dtype_of(each) != torch.bool for each in tensors)
    # Older releases promote neither bool beside a number, nor a 0-d tensor rightly. No engine takes float64.
    if releases.is_before(2, 14) or torch.float64 in dtypes - {wanted}:
        is_scaling = node.target in (aten.mul.Tensor, aten.div.Tensor)
        return is_scaling and scales_by_a_wider_0d_tensor(node)  # which has a repair of its own
    if truncates(node):  # its steps take the operands one at a time
        return False
    if node.kwargs.get("alpha", 1) != 1 or packet(node) in (aten.where, aten.clamp):
        # These take more steps than one, in which a number may meet an integer or a narrow tensor.
        is_mixed = any(isinstance(each, float) for each in (*numbers, node.kwargs.get("alpha")))
        if is_mixed or torch.uint8 in dtypes:
            return False
    if operands.dtype_of_tensors(node) == wanted:
        return True
    if dtypes == {torch.bool} and numbers:
        is_exact = not wanted.is_floating_point or any(isinstance(each, float) for each in numbers)
        return is_exact and packet(node) in (aten.add, aten.sub, aten.mul, aten.div, *_COMPARISONS)
    if dtype_of(node) == torch.bool and numbers:  # `x > 2.0` is `x > 2`
        return all(abs(each) < 2**24 and each == int(each) for each in numbers)
    if len(operands.operands(node)) == 1:
        is_cast = dtypes == {torch.int32} or (dtypes == {torch.int8} and packet(node) is not aten.log1p)
        return is_cast and packet(node) not in _ACTIVATIONS
    is_division = packet(node) is aten.div and len(tensors) == 2 and not any(map(is_stored, tensors))
    return packet(node) is aten.atan2 or (is_division and dtypes == {torch.int32})


def _is_not_promoted(node: Node) -> bool:
    suspects = {
        each for each in map(dtype_of, operands.tensors(node)) if is_integral(each) or each == torch.float64
    }
    wanted = operands.computing_dtype(node) if suspects else None
    if wanted is None or wanted.is_complex or suspects == {wanted}:
        return False
    return not _converter_promotes(node, wanted)


@node_repair(*POINTWISE, when=_is_not_promoted)
def promote_operands(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT computes in an operand's type, not in the one that PyTorch promotes to."""
    return operands.call_in(operands.computing_dtype(node), node, args, kwargs)


def _scales_in_another_type(node: Node) -> bool:
    alpha: Any = node.kwargs.get("alpha", 1)
    dtype = dtype_of(node)
    if isinstance(alpha, Node) or alpha == 1:
        return False
    return dtype_of(node.args[1]) not in (dtype, None) or dtype == torch.int8 or abs(alpha) >= 2**31


@node_repair(aten.add, aten.sub, when=_scales_in_another_type)
def scale_by_alpha_first(node: Node, a: Any, b: Any, /, *, alpha: Any) -> Tensor:
    """Torch-TensorRT multiplies by `alpha` before it promotes."""
    return packet(node)(a, (b.to(dtype_of(node)) if isinstance(b, Tensor) else b) * alpha)


def _empty_operand(node: Node) -> int | None:
    """The position of an operand that has the shape of the result, if that is empty."""
    shape = getattr(node.meta["val"], "shape", ())
    if len(node.args) < 2 or not any(statically_known_true(size == 0) for size in shape):
        return None
    shapes = [str(value_of(each).shape) if dtype_of(each) else None for each in node.args]
    return shapes.index(str(shape)) if str(shape) in shapes and len(set(shapes)) > 1 else None


@node_repair(*POINTWISE, when=lambda node: _empty_operand(node) is not None)
def pass_on_what_is_empty(node: Node, /, *args: Any, **_: Any) -> Tensor:
    """Torch-TensorRT broadcasts an empty axis to one element."""
    return args[_empty_operand(node) or 0].to(dtype_of(node))


node_repair(aten.add.Tensor, when=is_split_after_a_bias)(give_the_bias_every_axis)


@node_repair(*POINTWISE, when=lambda node: any(map(is_beyond_int32, node.args)))
def widen_numbers(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT makes an int32 of every whole number."""
    dtype, result = operands.computing_dtype(node), value_of(node)
    if not is_integral(dtype):
        return operands.call_with(node, lambda x: float(x) if isinstance(x, int) else x, args, kwargs)

    def as_tensor(x: Any) -> Any:
        is_number = isinstance(x, int)
        return torch.full([1] * result.dim(), x, device=result.device).to(dtype) if is_number else x

    op = aten.clamp if packet(node) is aten.hardtanh else packet(node)
    return op(*map(as_tensor, args), **kwargs)
