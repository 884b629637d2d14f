"""Layers that are reported to give other values on a GPU than TensorRT documents, in forms that hold anyway.

Integer division goes through float32 (NVIDIA/TensorRT#4702), and a minimum, a maximum or a clip drops a NaN
(NVIDIA/TensorRT#4773). Where the top-k layer puts a NaN is not documented at all. The builder fuses the
additions into the op's kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.layers import factors
from trtparity.graph.marks import CONVERSION, REPAIRS, REWRITTEN
from trtparity.graph.nodes import argument, dtype_of, is_pointwise, packet, value_of
from trtparity.graph.top_k_op import top_k
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.editor import is_constant
from trtparity.lowering.rewriter.repairs import repair_new_nodes
from trtparity.quant import HALVES

aten = torch.ops.aten

_REFINEMENTS = {torch.int32: 1, torch.int64: 2}
"""Each step gains 22 bits of the quotient."""
_EXTREMES = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.maximum, aten.minimum)
_TOP_K = (aten.argmax.default, aten.topk.default, aten.sort.default, top_k._opoverload)
"""A repair has made an `argmax` of each `argmin` of floats."""
_EPILOGUES = (aten._native_batch_norm_legit_no_training, aten.native_batch_norm, aten._to_copy)


def _divides_integers(node: Node) -> bool:
    floors = packet(node) is aten.floor_divide or node.kwargs.get("rounding_mode") == "floor"
    return bool(floors) and dtype_of(node) in _REFINEMENTS


def _may_drop_a_nan(node: Node) -> bool:
    """Not where a frontend or a pass computes scales and codes, whose NaNs are unspecified."""
    is_the_models = REWRITTEN not in node.meta or REPAIRS in node.meta
    return packet(node) in _EXTREMES and is_the_models and getattr(dtype_of(node), "is_floating_point", False)


def _may_misplace_a_nan(node: Node) -> bool:
    if node.target not in _TOP_K:
        return False
    return (
        dtype_of(node.args[0]) in (torch.float32, torch.float64, *HALVES) and value_of(node.args[0]).dim() > 0
    )


def is_in_doubt(node: Node) -> bool:
    return _divides_integers(node) or _may_drop_a_nan(node) or _may_misplace_a_nan(node)


def _may_join_a_layers_kernel(node: Node) -> bool:
    """As the ReLU6 behind a convolution does. The builder would give its safe form a kernel of its own."""
    waiting = list(node.all_input_nodes)
    while waiting:
        source: Any = waiting.pop()
        if factors(source):
            return True
        is_unpacking = source.op == "call_function" and not hasattr(source.target, "tags")
        if is_pointwise(source) or is_unpacking or source.target in VIEWS or packet(source) in _EPILOGUES:
            waiting += [each for each in source.all_input_nodes if len(each.users) == 1 or factors(each)]
    return False


def _safe_form(node: Node) -> Callable[..., Any] | None:
    if _divides_integers(node):
        return functools.partial(_floor_divide, dtype_of(node))
    if _may_misplace_a_nan(node):
        return functools.partial(_ranking_nans_highest, node.target, argument(node, "dim"))
    return None if _may_join_a_layers_kernel(node) else functools.partial(_keeping_nans, node.target)


def emit_safe_forms(graph: Lowering) -> None:
    before = list(graph.gm.graph.nodes)
    for node in filter(is_in_doubt, before):
        if graph.converts(node) and (form := _safe_form(node)):
            with graph.collecting(node) as added:
                result = graph.emit(node, form, *node.args, **node.kwargs)
            for each in added if CONVERSION in node.meta else ():
                each.meta[CONVERSION] = node.meta[CONVERSION]
            graph.replace(node, result)
    repair_new_nodes(graph, before)


def _floor_divide(dtype: Any, a: Any, b: Any, **_: Any) -> Tensor:
    """Divides what is left over again, and takes the last step by comparing."""
    a, b = (x.to(dtype) if isinstance(x, Tensor) else x for x in (a, b))
    quotient = aten.div.Tensor_mode(a, b, rounding_mode="floor")
    for _step in range(_REFINEMENTS[dtype]):
        quotient = quotient + aten.div.Tensor_mode(a - quotient * b, b, rounding_mode="floor")
    rest = a - quotient * b
    if not is_constant(b) or not torch.as_tensor(b > 0).all():
        sign = (torch.zeros((), dtype=dtype) + b > 0).to(dtype) * 2 - 1
        rest, b = rest * sign, sign * b
    return quotient - (rest < 0).to(dtype) + (rest >= b).to(dtype)


def _keeping_nans(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = op(*args, **kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor) and x.is_floating_point() and (not is_constant(x) or x.isnan().any()):
            result = torch.where(x.isnan(), math.nan, result)
    return result


def _ranking_nans_highest(op: Any, axis: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Orders fp32 keys in which a NaN is infinity, and infinity is the largest finite number.

    That number in turn becomes the one below it. No 16-bit value is either of the two.
    """
    keys, largest = x.float(), torch.finfo(torch.float32).max
    if x.dtype not in HALVES:
        keys = torch.where(keys == largest, largest * (1 - 2.0**-24), keys)
    keys = torch.where(keys.isnan(), math.inf, torch.where(keys == math.inf, largest, keys))
    result = op(keys, *args, **kwargs)
    return result if op is aten.argmax.default else (x.gather(axis, result[1]), result[1])
