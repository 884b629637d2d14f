"""Resizes uint8 as eager does: with 16-bit weights, rounding after each axis. TensorRT truncates a float."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from trtparity.graph.nodes import dtype_of, packet, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Refusal, Stage, rule

aten = torch.ops.aten

_MOST_BITS = 22


@rule(
    *(aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec),
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default),
    stage=Stage.NORMALIZATION,
    when=lambda node: dtype_of(node) == torch.uint8,
)
def resize_in_fixed_point(graph: Lowering, node: Node) -> Any:
    if is_dynamic(*value_of(node.args[0]).shape[2:], *value_of(node).shape[2:]):
        raise Refusal("TensorRT cannot compute on uint8 at a dynamic image size; cast to float first")
    return graph.emit(node, functools.partial(_resized, node), node.args[0])


def _resized(node: Node, x: Tensor) -> Tensor:
    sizes, factors = value_of(node).shape[2:], (*tree_leaves(node.args[3:]), None, None)
    x = x.int()
    for axis in (1, 0):  # each is the last axis in its turn
        if x.shape[-1] != sizes[axis]:
            places, weights, one = _taps(node, x.shape[-1], sizes[axis], factors[axis])
            taken = x.index_select(-1, places.flatten().to(x.device)).unflatten(-1, places.shape)
            x = (((taken * weights.to(x.device)).sum(-1) + one // 2) // one).clamp(0, 255).int()
        x = x.mT
    return x.to(torch.uint8)


def _taps(node: Node, old: int, new: int, factor: float | None) -> tuple[Tensor, Tensor, int]:
    """The places that each element of the result reads, their weights, and the weight that stands for 1."""
    identity = torch.eye(old, dtype=torch.float64)[None, None]
    weights = packet(node).default(identity, [old, new], node.args[2], None, factor)[0, 0].T
    bits = next((n for n in range(_MOST_BITS) if 0.5 + weights.max() * 2 ** (n + 1) >= 2**15), _MOST_BITS)
    weights = (weights.sign() * (weights.abs() * 2**bits + 0.5).floor()).int()
    places = weights.abs().topk(int(weights.count_nonzero(1).max())).indices
    return places, weights.gather(1, places), 2**bits
