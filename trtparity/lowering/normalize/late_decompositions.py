"""`silu` and `rsqrt`, which Torch-TensorRT would decompose before `check` has seen them.

Their decompositions round differently. With both ops whole, a language model's graph gives eager's exact
bits, so `check` needs no reruns to tell that the export is right, and it compares each op as a whole.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from trtparity import registry
from trtparity.graph.nodes import dtype_of, packet
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.decomposition_table import keep_whole
from trtparity.registry import Stage, rule

aten = torch.ops.aten

keep_whole(aten.silu.default, aten.rsqrt.default)


def _has_no_converter(node: Node) -> bool:
    """Only a user registers one for these ops."""
    return node.target not in registry.converters


def _has_no_converter_or_repair(node: Node) -> bool:
    has_repair = any((Stage.REPAIR, str(op)) in registry.rules for op in (node.target, packet(node)))
    return _has_no_converter(node) and not has_repair


@rule(aten.silu.default, stage=Stage.NORMALIZATION, when=_has_no_converter_or_repair)
@rule(aten.silu.default, stage=Stage.LATE_DECOMPOSITION, when=_has_no_converter)
def decompose_silu(graph: Lowering, node: Node) -> Node:
    """In fp16, the sigmoid would underflow long before its product with `x` does."""
    call, x = functools.partial(graph.call, node), node.args[0]
    is_fp16 = dtype_of(x) == torch.float16
    if is_fp16:
        x = call(aten._to_copy.default, x, dtype=torch.float32)
    product = call(aten.mul.Tensor, x, call(aten.sigmoid.default, x))
    return call(aten._to_copy.default, product, dtype=torch.float16) if is_fp16 else product


@rule(aten.rsqrt.default, stage=Stage.NORMALIZATION, when=_has_no_converter_or_repair)
@rule(aten.rsqrt.default, stage=Stage.LATE_DECOMPOSITION, when=_has_no_converter)
def decompose_rsqrt(graph: Lowering, node: Node) -> Node:
    return graph.call(node, aten.div.Tensor, 1, graph.call(node, aten.sqrt.default, node.args[0]))
