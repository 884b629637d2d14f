"""Causal attention whose queries and keys differ in number."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, value_of
from trtparity.registry import node_repair

aten = torch.ops.aten


def _is_causal_and_not_square(node: Node) -> bool:
    queries, keys = (value_of(each).shape[-2] for each in node.args[:2])
    return bool(argument(node, "is_causal")) and not statically_known_true(queries == keys)


@node_repair(aten.scaled_dot_product_attention, when=_is_causal_and_not_square)
def mask_from_the_first_key(
    node: Node, query: Tensor, key: Tensor, value: Tensor, /, *_: Any, **__: Any
) -> Tensor:
    """Torch-TensorRT aligns a causal mask with the last key, and PyTorch with the first."""
    rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
    return aten.scaled_dot_product_attention(
        query, key, value, rows[:, None] >= columns, argument(node, "dropout_p"), **node.kwargs
    )
