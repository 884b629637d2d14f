"""Avoids the fused kernel that is reported to give wrong 16-bit values for `nn.MultiheadAttention`.

That module reshapes (length, batch, width) to (length, batch * heads, size), swaps the first two axes, and
attends by matmuls. TensorRT 11.3 and 11.4 and TensorRT-RTX 1.7 may fuse this wrongly. They are right where
batch and heads stay apart during the swap. Torch-TensorRT 2.15 reports it, and rewrites one spelling of it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import releases
from trtparity.graph.nodes import dtype_of, has_shape, packet, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.graph.views import REARRANGEMENTS, RESHAPES
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import HALVES

aten = torch.ops.aten

SOFTMAX = aten._softmax.default
_MATMULS = (aten.bmm, aten.matmul, aten.baddbmm)
_SCALES_AND_MASKS = (aten._to_copy, aten.mul, aten.div, aten.add, aten.where)


def may_be_fused_wrongly(node: Node) -> bool:
    """Later versions count too, until they are known to be right."""
    return node.target is SOFTMAX and releases.has_tensorrt(standard=(11, 3), rtx=(1, 7))


def split_heads_before_the_swap(graph: Lowering) -> None:
    for softmax in graph.nodes(SOFTMAX):
        scores, result = _first_behind(softmax.args[0], _is_matmul), _matmul_that_reads(softmax)
        if scores is None or result is None or not all(map(graph.may_rewrite, (scores, softmax, result))):
            continue
        swaps = [_first_behind(each, _swaps_merged_heads) for each in (*scores.args[-2:], result.args[-1])]
        key = swaps[1]
        # Keys that come from one projection with the values are fused rightly.
        if key is None or _before_the_split(key).target is aten.select.int:
            continue
        if _heads(key) == 1:  # there is nothing to keep apart
            graph.replace(softmax, graph.emit(softmax, _unfused_softmax, *softmax.args))
            continue
        for swap in filter(graph.may_rewrite, dict.fromkeys(filter(None, swaps))):
            source, shape = _before_the_split(swap), value_of(swap).shape
            graph.replace(swap, graph.emit(swap, _split_and_swap, source, _heads(swap), shape[2]))


def _is_matmul(node: Node) -> bool:
    return packet(node) in _MATMULS and value_of(node).dim() == 3


def _passes_on(node: Node) -> bool:
    """Whether the builder may take this step into the attention's kernel."""
    if node.target is aten.permute.default:
        return list(node.args[1]) == [0, 2, 1]  # type: ignore[arg-type]
    is_idle = node.target in REARRANGEMENTS and has_shape(node.args[0], value_of(node).shape)
    return is_idle or packet(node) in _SCALES_AND_MASKS


def _first_behind(node: Any, is_wanted: Any) -> Any:
    waiting, seen = [node], set()
    for each in waiting:
        if each not in seen and dtype_of(each) and value_of(each).dim() == 3:
            seen.add(each)
            if is_wanted(each):
                return each
            if _passes_on(each):
                waiting += each.all_input_nodes
    return None


def _matmul_that_reads(softmax: Node) -> Any:
    """None if anything else reads the weights too, since the builder then fuses nothing."""
    node = softmax
    while len(node.users) == 1:
        (node,) = node.users
        if _is_matmul(node):
            return node
        if not _passes_on(node):
            break
    return None


def _before_the_split(swap: Any) -> Any:
    return swap.args[0].args[0]


def _heads(swap: Node) -> int:
    return int(value_of(_before_the_split(swap)).shape[-1] // value_of(swap).shape[2])


def _swaps_merged_heads(node: Any) -> bool:
    if node.target is not aten.permute.default or list(node.args[1]) != [1, 0, 2]:
        return False
    if node.args[0].target not in RESHAPES or dtype_of(node) not in HALVES:
        return False
    source, (merged, length, size) = value_of(_before_the_split(node)), value_of(node).shape
    if source.dim() != 3 or is_dynamic(source.shape[2], size) or not size or source.shape[2] % size:
        return False
    return statically_known_true(source.shape[0] == length) and not statically_known_true(
        merged * length == 0
    )


def _split_and_swap(x: Tensor, heads: int, size: int) -> Tensor:
    length, batch, _ = x.shape
    apart = aten._reshape_copy(x, [length, batch, heads, size]).permute(1, 2, 0, 3)
    swapped: Tensor = aten._reshape_copy(apart, [batch * heads, length, size])
    return swapped


def _unfused_softmax(scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """A scan of one element changes nothing, and the builder fuses no attention across it."""
    weights: Tensor = SOFTMAX(scores, dim, half_to_float)
    return weights.unsqueeze(-1).cumsum(-1).squeeze(-1)
