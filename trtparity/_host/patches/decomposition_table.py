"""Replaces some of Torch-TensorRT's decompositions, which run before any pass can see their op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trtparity._host.loading import upstream

_TABLE = "dynamo.lowering._decomposition_groups:TORCH_TRT_DECOMPOSITIONS"


@contextmanager
def decomposing(changes: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """None keeps an op whole. A decomposition that the user registered stays."""
    table = upstream(_TABLE)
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


@contextmanager
def decomposing_through(op: Any, wrap: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrap(decomposition, *args, **kwargs)`, also for the variant that `use_fp32_acc` chooses."""
    tables = [
        upstream(_TABLE),
        upstream("dynamo.lowering._decompositions:FP32_ACC_ATTENTION_DECOMPOSITIONS", since=(2, 14)),
    ]
    changes = [
        (table, table[op], functools.partial(wrap, table[op])) for table in tables if op in (table or ())
    ]
    for table, _, wrapped in changes:
        table[op] = wrapped
    try:
        yield
    finally:
        for table, stock, wrapped in changes:
            if table.get(op) is wrapped:
                table[op] = stock
