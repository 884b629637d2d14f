"""Records each comparison of a dynamic size that the model's Python code makes during export.

Export's own guards are incomplete: it assumes that each size is at least 2, so it keeps none for `n == 1`,
and it keeps no guard twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from trtparity._host.assumptions.model import COMPARING_METHODS, note_comparison
from trtparity._host.patching import replaced


@contextmanager
def patch() -> Iterator[None]:
    with ExitStack() as stack:
        for kind, name in itertools.product((torch.SymInt, torch.SymFloat), COMPARING_METHODS):
            stack.enter_context(replaced(kind, name, _recording(name, getattr(kind, name))))
        yield


def _recording(name: str, stock_method: Any) -> Any:
    def method(size: Any, other: Any) -> Any:
        is_of_numbers = isinstance(other, int | float | torch.SymInt | torch.SymFloat)
        if is_of_numbers and isinstance(size.node, SymNode) and size.node.shape_env is not None:
            note_comparison(name, size, other)
        return stock_method(size, other)

    return method
