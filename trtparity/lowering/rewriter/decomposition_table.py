"""The rules of the earliest stage. Torch-TensorRT applies them itself, from its decomposition table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trtparity.registry import Function, Stage, rule, rules_at


def decomposition(*overloads: Any) -> Callable[[Function], Function]:
    return rule(*overloads, stage=Stage.DECOMPOSITION)


def keep_whole(*overloads: Any) -> None:
    """Takes Torch-TensorRT's decompositions of these ops away, so that a later stage sees them."""
    decomposition(*overloads)(_whole)


def _whole(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented  # PyTorch's word for "not decomposed"


def table_entries() -> dict[Any, Callable[..., Any] | None]:
    """None takes an op out of the table."""
    entries: dict[Any, Callable[..., Any] | None] = {}
    for each in rules_at(Stage.DECOMPOSITION):
        for op in each.ops:
            entries.setdefault(op, None if each.function is _whole else each.function)
    return entries
