"""Keeps single nodes in PyTorch. `torch_executed_ops` can only keep every node of an op there."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.marks import HELD_BACK


def patch() -> AbstractContextManager[None]:
    """Hides Torch-TensorRT's converters from the nodes that are marked `HELD_BACK`, whatever their op."""
    stock_lookup = upstream("dynamo.conversion._ConverterRegistry:ConverterRegistry.__getitem__")

    def lookup(registry: Any, node: Any) -> Any:
        if isinstance(node, Node) and HELD_BACK in node.meta:
            raise KeyError(f"{node.name} stays in PyTorch")
        return stock_lookup(registry, node)

    return replaced(upstream("dynamo.conversion._ConverterRegistry:ConverterRegistry"), "__getitem__", lookup)
