"""PyTorch's type promotion, where Torch-TensorRT's converters compute in an operand's own type."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import releases
from trtparity.graph.nodes import dtype_of, is_integral, packet
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.half_precision import scales_by_a_wider_0d_tensor
from trtparity.lowering.repairs.operands import LOGICAL, POINTWISE, is_stored, truncates
from trtparity.registry import node_repair

aten = torch.ops.aten

_WITHOUT_A_CONSTANT_TYPE = (torch.float64, torch.int8, torch.uint8, torch.int16, torch.uint16)
_ACTIVATIONS = (aten.sigmoid, aten.tanh)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def _converter_promotes(node: Node, wanted: torch.dtype) -> bool:
    """It promotes two tensors, and gives a number its tensor's type. Some converters go further."""
    tensors, numbers = operands.tensors(node), operands.numbers(node)
    dtypes = set(map(dtype_of, tensors))
    if any(is_stored(each) and dtype_of(each) in _WITHOUT_A_CONSTANT_TYPE for each in tensors):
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


def _accumulator(node: Node) -> torch.dtype | None:
    """A float64 result gets here only under `truncate_double`."""
    return torch.float32 if dtype_of(node) == torch.float64 else dtype_of(node)


def _ignores_dtype(node: Node) -> bool:
    given, wanted = dtype_of(node.args[0]), _accumulator(node)
    counts = packet(node) is aten.sum and given == torch.bool and wanted in (torch.int32, torch.int64)
    return given not in (wanted, dtype_of(node)) and not counts


@node_repair(aten.sum, aten.prod, aten.mean, when=_ignores_dtype)
def promote_reduction(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT reduces in the input's type, not in the result's."""
    op: Any = node.target
    return op(x.to(_accumulator(node)), *args, **kwargs)


@node_repair(aten.slice_scatter, when=lambda node: dtype_of(node.args[1]) != dtype_of(node))
def cast_source(node: Node, x: Tensor, source: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT does not cast what it writes to the destination's type."""
    return aten.slice_scatter.default(x, source.to(x.dtype), *args, **kwargs)


def _joins_an_unstorable_constant(node: Node) -> bool:
    parts: Any = node.args[0]
    others = [each for each in parts if dtype_of(each) != dtype_of(node)]
    return any(is_stored(each) and dtype_of(each) in _WITHOUT_A_CONSTANT_TYPE for each in others)


@node_repair(aten.cat.default, when=_joins_an_unstorable_constant)
def promote_constant_parts(node: Node, parts: list[Tensor], dim: int = 0) -> Tensor:
    """Torch-TensorRT casts a constant in the engine, which holds none of this type."""
    return torch.cat([each.to(dtype_of(node)) for each in parts], dim)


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


@node_repair(
    *(aten.amax, aten.amin, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim),
    *(aten.argmax, aten.argmin, aten.sort.default, aten.topk),
    when=lambda node: dtype_of(node.args[0]) == torch.bool,
)
def order_bools_as_numbers(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT neither reduces nor sorts bools."""
    op: Any = node.target
    result = op(x.float(), *args, **kwargs)
    return (result[0].bool(), result[1]) if isinstance(result, tuple) else result.to(dtype_of(node))
