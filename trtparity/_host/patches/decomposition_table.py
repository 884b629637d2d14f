"""Replaces decompositions of Torch-TensorRT's, which run before any pass can see their op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trtparity._host.loading import seam


@contextmanager
def decomposing(changes: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """None keeps an op whole. A decomposition that the user registered stays."""
    table = seam("dynamo.lowering._decomposition_groups:TORCH_TRT_DECOMPOSITIONS")
    stock = {op: table.get(op) for op in changes}
    stock = {
        op: each for op, each in stock.items() if not each or each.__module__.startswith("torch_tensorrt.")
    }

    def put(op: Any, decomposition: Any) -> None:
        table[op] = decomposition
        if decomposition is None:
            del table[op]

    for op in stock:
        put(op, changes[op])
    try:
        yield
    finally:
        for op in (each for each in stock if table.get(each) is changes[each]):
            put(op, stock[op])
