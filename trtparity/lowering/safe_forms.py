"""Layers that are reported to give other values on a GPU than TensorRT documents, in forms that hold anyway.

Integer division goes through float32 (NVIDIA/TensorRT#4702), and a minimum, a maximum or a clip drops a NaN
(NVIDIA/TensorRT#4773). The additions are pointwise, and the builder fuses them into the op's kernel.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.layers import factors
from trtparity.graph.marks import CONVERSION, REPAIRS, REWRITTEN
from trtparity.graph.nodes import dtype_of, is_pointwise, packet
from trtparity.graph.views import VIEWS
from trtparity.lowering.context import Lowering
from trtparity.lowering.repairing import repair_new_nodes
from trtparity.lowering.rewriting import is_constant

aten = torch.ops.aten

_REFINEMENTS = {torch.int32: 1, torch.int64: 2}
"""Each step gains 22 bits of the quotient."""
_EXTREMES = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.maximum, aten.minimum)
_EPILOGUES = (aten._native_batch_norm_legit_no_training, aten.native_batch_norm, aten._to_copy)


def _divides_integers(node: Node) -> bool:
    floors = packet(node) is aten.floor_divide or node.kwargs.get("rounding_mode") == "floor"
    return bool(floors) and dtype_of(node) in _REFINEMENTS


def _may_drop_a_nan(node: Node) -> bool:
    """Not where a frontend or a pass computes scales and codes, whose NaNs are unspecified."""
    is_the_models = REWRITTEN not in node.meta or REPAIRS in node.meta
    return packet(node) in _EXTREMES and is_the_models and getattr(dtype_of(node), "is_floating_point", False)


def is_in_doubt(node: Node) -> bool:
    return _divides_integers(node) or _may_drop_a_nan(node)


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


def emit_safe_forms(graph: Lowering) -> None:
    before = list(graph.gm.graph.nodes)
    for node in filter(is_in_doubt, before):
        if graph.converts(node) and (_divides_integers(node) or not _may_join_a_layers_kernel(node)):
            form = _floor_divide if _divides_integers(node) else _keeping_nans
            with graph.collecting(node) as added:
                result = graph.emit(node, form, node.target, dtype_of(node), *node.args, **node.kwargs)
            for each in added if CONVERSION in node.meta else ():
                each.meta[CONVERSION] = node.meta[CONVERSION]
            graph.replace(node, result)
    repair_new_nodes(graph, before)


def _floor_divide(op: Any, dtype: torch.dtype, a: Any, b: Any, **_: Any) -> Tensor:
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


def _keeping_nans(op: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = op(*args, **kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor) and x.is_floating_point() and (not is_constant(x) or x.isnan().any()):
            result = torch.where(x.isnan(), math.nan, result)
    return result
