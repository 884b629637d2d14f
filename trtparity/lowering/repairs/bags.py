"""`EmbeddingBag`, as a gather and a reduction."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, dtype_of
from trtparity.graph.sizes import largest
from trtparity.lowering.repairs.accumulation import MOST_PAIRS
from trtparity.lowering.rewriter.editor import is_constant
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _uses_only_the_bags(node: Node) -> bool:
    return all(user.args[1] == 0 for user in node.users)


def _is_miscomputed(node: Node) -> bool:
    has_options = argument(node, "include_last_offset") or argument(node, "per_sample_weights") is not None
    return has_options or argument(node, "padding_idx") >= 0 or dtype_of(node.args[0]) != torch.float32


def _common_length(node: Any, offsets: Tensor, count: Any) -> Any:
    """The length of every bag, where they are known to have the same, as the rows of a matrix do."""
    source, bags = node.args[2], offsets.shape[0] - argument(node, "include_last_offset")
    if is_constant(offsets) and len(offsets) > 1:
        length = int(offsets[1])
        is_even = torch.equal(offsets.long(), torch.arange(len(offsets)) * length)
    elif source.target is aten.arange.start_step and source.args[0] == 0 and len(source.args) > 2:
        length, is_even = getattr(source.args[2], "meta", {"val": source.args[2]})["val"], True
    else:
        return None
    return length if is_even and statically_known_true(bags * length == count) else None


@node_repair(aten._embedding_bag.default, when=_uses_only_the_bags)
@node_repair(
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
    when=_uses_only_the_bags,
    scope="unconverted",
)
def reduce_each_bag(node: Node, table: Tensor, indices: Tensor, offsets: Tensor, /, *args: Any) -> Any:
    """Torch-TensorRT counts the padding, drops the last bag, and takes no frozen or 16-bit table."""
    mode, padding = argument(node, "mode"), argument(node, "padding_idx")
    count, width, bags = indices.shape[0], table.shape[1], node.meta["val"][0].shape[0]
    rows = aten.embedding(table, indices).float()
    if argument(node, "per_sample_weights") is not None:
        rows = rows * args[3].float()[:, None]
    is_member = indices != padding
    if length := _common_length(node, offsets, count):
        rows, is_member = rows.reshape(bags, length, width), is_member.reshape(bags, length)
    elif largest(bags) * largest(count) * width <= MOST_PAIRS:
        places = torch.arange(count, device=table.device)
        ends = torch.cat([offsets.long(), places.new_zeros(1) + count])[1 : bags + 1]
        is_member = is_member & (places >= offsets[:bags, None]) & (places < ends[:, None])
    elif not _is_miscomputed(node):
        return aten._embedding_bag(table, indices, offsets, *args)  # its converter loops over the bags
    else:
        raise Refusal("there are too many bags to compare each with each index; pass them as a padded matrix")
    sizes = is_member.float().sum(1, keepdim=True)
    if mode == _MAX:
        result = torch.where(sizes > 0, torch.where(is_member[..., None], rows, -math.inf).amax(1), 0.0)
    else:
        result = torch.where(is_member[..., None], rows, 0.0).sum(1)
        result = result / torch.where(sizes > 0, sizes, 1.0) if mode == _MEAN else result
    return result.to(table.dtype), None, None, None
