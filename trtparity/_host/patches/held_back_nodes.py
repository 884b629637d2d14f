"""Keeps single nodes in PyTorch. `torch_executed_ops` can only keep every node of an op there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def kept_in_pytorch(keep: Callable[[Node], bool]) -> AbstractContextManager[None]:
    """Hides Torch-TensorRT's converters from the nodes that `keep` picks, whatever their op."""
    stock_lookup = upstream("dynamo.conversion._ConverterRegistry:ConverterRegistry.__getitem__")

    def lookup(registry: Any, node: Any) -> Any:
        if isinstance(node, Node) and keep(node):
            raise KeyError(f"{node.name} stays in PyTorch")
        return stock_lookup(registry, node)

    return replaced(upstream("dynamo.conversion._ConverterRegistry:ConverterRegistry"), "__getitem__", lookup)
