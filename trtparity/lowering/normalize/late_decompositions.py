"""`silu` and `rsqrt`, which Torch-TensorRT would decompose before `check` has seen them.

Their decompositions round differently. With both ops whole, a language model's graph gives eager's exact
bits, so `check` needs no reruns to tell that the export is right, and it compares each op as a whole.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from trtparity import registry
from trtparity.graph.marks import LOSSY, Lossy
from trtparity.graph.nodes import dtype_of, packet
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.decomposition_table import keep_whole
from trtparity.registry import Stage, rule

aten = torch.ops.aten

keep_whole(aten.silu.default, aten.rsqrt.default)


def _half_a_subnormal_step(args: Any, kwargs: Any, result: torch.Tensor) -> Any:
    """Below -9.7 the sigmoid is subnormal in fp16. This is at most 5e-7, and exactly what can be lost."""
    x = args[0].float()
    return torch.where(x < -9.7, x.abs() * x.sigmoid().clamp(max=2**-25), 0).nan_to_num(0)


SUBNORMAL_SIGMOID = Lossy("the group norm's kernel may round the sigmoid to fp16", _half_a_subnormal_step)


def _has_no_converter(node: Node) -> bool:
    """Only a user registers one for these ops."""
    return node.target not in registry.converters


def _has_no_converter_or_repair(node: Node) -> bool:
    has_repair = any((Stage.REPAIR, str(op)) in registry.rules for op in (node.target, packet(node)))
    return _has_no_converter(node) and not has_repair


@rule(aten.silu.default, stage=Stage.NORMALIZATION, when=_has_no_converter_or_repair)
@rule(aten.silu.default, stage=Stage.LATE_DECOMPOSITION, when=_has_no_converter)
def decompose_silu(graph: Lowering, node: Node) -> Node:
    """In fp16, the sigmoid would underflow long before its product with `x` does.

    Behind a group norm, the builder has one kernel for both, which a cast between them would split.
    """
    call, x = functools.partial(graph.call, node), node.args[0]
    is_fp16 = dtype_of(x) == torch.float16
    is_widened = is_fp16 and not _is_a_group_norm(x)
    if is_widened:
        x = call(aten._to_copy.default, x, dtype=torch.float32)
    product = call(aten.mul.Tensor, x, call(aten.sigmoid.default, x))
    if is_widened:
        return call(aten._to_copy.default, product, dtype=torch.float16)
    if is_fp16:
        product.meta[LOSSY] = SUBNORMAL_SIGMOID
    return product


def _is_a_group_norm(node: Any) -> bool:
    return node.target is operator.getitem and node.args[0].target is aten.native_group_norm.default


@rule(aten.rsqrt.default, stage=Stage.NORMALIZATION, when=_has_no_converter_or_repair)
@rule(aten.rsqrt.default, stage=Stage.LATE_DECOMPOSITION, when=_has_no_converter)
def decompose_rsqrt(graph: Lowering, node: Node) -> Node:
    return graph.call(node, aten.div.Tensor, 1, graph.call(node, aten.sqrt.default, node.args[0]))
