"""Workarounds for layers that are reported to give other values on a GPU than TensorRT documents.

Integer division goes through float32 (NVIDIA/TensorRT#4702), and a minimum, a maximum or a clip drops a NaN
(NVIDIA/TensorRT#4773). Where the top-k layer puts a NaN is not documented at all. The builder fuses the
additions into the op's kernel.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.layers import factors
from trtparity.graph.marks import REPAIRS, REWRITTEN
from trtparity.graph.nodes import argument, dtype_of, is_pointwise, packet, upstream_of, value_of
from trtparity.graph.top_k_op import top_k
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import HALVES
from trtparity.registry import Stage, rule

aten = torch.ops.aten

_REFINEMENTS = {torch.int32: 1, torch.int64: 2}
"""Each step gains 22 bits of the quotient."""
_EXTREMES = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.maximum, aten.minimum)
_TOP_K = (aten.argmax.default, aten.topk.default, aten.sort.default, top_k)
"""A repair has turned each `argmin` of floats into an `argmax`."""
_EPILOGUES = (aten._native_batch_norm_legit_no_training, aten.native_batch_norm, aten._to_copy)


def _divides_integers(node: Node) -> bool:
    floors = packet(node) is aten.floor_divide or node.kwargs.get("rounding_mode") == "floor"
    return bool(floors) and dtype_of(node) in _REFINEMENTS


def _may_drop_a_nan(node: Node) -> bool:
    """Not where a frontend or a pass computes scales and codes, whose NaNs are unspecified."""
    is_the_models = REWRITTEN not in node.meta or REPAIRS in node.meta
    is_float = getattr(dtype_of(node), "is_floating_point", False)
    return is_the_models and is_float and not _may_fuse_into_a_layer(node) and not _gates_its_input(node)


def _gates_its_input(node: Any) -> bool:
    """As in `hardswish`, where the product with the input brings a NaN back."""
    sources = set()
    source = node
    while _makes_no_nan(source):
        sources.add(source := source.all_input_nodes[0])
    while len(node.users) == 1:
        (node,) = node.users
        if node.target is aten.mul.Tensor and len(node.all_input_nodes) == 2:
            return not sources.isdisjoint(node.all_input_nodes)
        if not _makes_no_nan(node):
            break
    return False


def _makes_no_nan(node: Any) -> bool:
    """Arithmetic or a clip of one tensor, with finite numbers."""
    if packet(node) not in (*_EXTREMES, aten.add, aten.sub, aten.mul, aten.div) or node.kwargs:
        return False
    numbers = [each for each in node.args[1:] if each is not None]
    may_be_zero = packet(node) not in (aten.mul, aten.div)
    return all(isinstance(x, int | float) and math.isfinite(x) and (x or may_be_zero) for x in numbers)


def _may_misplace_a_nan(node: Node) -> bool:
    x = node.args[0]
    return dtype_of(x) in (torch.float32, torch.float64, *HALVES) and value_of(x).dim() > 0


def _may_fuse_into_a_layer(node: Node) -> bool:
    """As the ReLU6 behind a convolution does. With the workaround, it would need a kernel of its own."""

    def fused_inputs(source: Node) -> list[Node]:
        is_unpacking = source.op == "call_function" and not hasattr(source.target, "tags")
        if is_pointwise(source) or is_unpacking or source.target in VIEWS or packet(source) in _EPILOGUES:
            return [each for each in source.all_input_nodes if len(each.users) == 1 or factors(each)]
        return []

    return any(map(factors, upstream_of(node.all_input_nodes, fused_inputs)))


@rule(aten.floor_divide, aten.div, stage=Stage.GPU_WORKAROUND, when=_divides_integers, scope="converted")
def refine_integer_quotient(node: Node, a: Any, b: Any, /, **_: Any) -> Tensor:
    """Divides the remainder again, and takes the last step by comparing."""
    dtype = value_of(node).dtype
    a, b = (x.to(dtype) if isinstance(x, Tensor) else x for x in (a, b))
    quotient = aten.div.Tensor_mode(a, b, rounding_mode="floor")
    for _step in range(_REFINEMENTS[dtype]):
        quotient = quotient + aten.div.Tensor_mode(a - quotient * b, b, rounding_mode="floor")
    rest = a - quotient * b
    if not is_constant(b) or not torch.as_tensor(b > 0).all():
        sign = (torch.zeros((), dtype=dtype) + b > 0).to(dtype) * 2 - 1
        rest, b = rest * sign, sign * b
    return quotient - (rest < 0).to(dtype) + (rest >= b).to(dtype)


@rule(*_EXTREMES, stage=Stage.GPU_WORKAROUND, when=_may_drop_a_nan, scope="converted")
def keep_nans(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    op: Any = node.target
    result: Tensor = op(*args, **kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor) and x.is_floating_point() and (not is_constant(x) or x.isnan().any()):
            result = torch.where(x.isnan(), math.nan, result)
    return result


@rule(*_TOP_K, stage=Stage.GPU_WORKAROUND, when=_may_misplace_a_nan, scope="converted")
def rank_nans_highest(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Orders fp32 keys in which a NaN is infinity, and infinity is the largest finite number.

    That number in turn becomes the one below it. No 16-bit value is either of the two.
    """
    keys, largest = x.float(), torch.finfo(torch.float32).max
    if x.dtype not in HALVES:
        keys = torch.where(keys == largest, largest * (1 - 2.0**-24), keys)
    keys = torch.where(keys.isnan(), math.inf, torch.where(keys == math.inf, largest, keys))
    op: Any = node.target
    result = op(keys, *args, **kwargs)
    return result if op is aten.argmax.default else (x.gather(argument(node, "dim"), result[1]), result[1])
