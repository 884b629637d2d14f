"""Spares eager a convolution that the evaluator has just computed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.bits import LARGE, have_same_bits
from trtparity.graph.dispatch import EagerMode
from trtparity.graph.layers import is_convolution


class SharedConvolutions(EagerMode):
    """Where a converter is right, both sides give one kernel the same arguments, bit for bit.

    Nothing may write to a convolution's tensors meanwhile.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        super().__init__()
        shapes = (node.meta["val"].shape for node in nodes if is_convolution(node))
        self._is_worth_it = any(math.prod(x for x in each if isinstance(x, int)) >= LARGE for each in shapes)
        self._last: tuple[Any, Tensor] | None = None

    def on(self) -> AbstractContextManager[Any]:
        return self if self._is_worth_it else nullcontext()

    @contextmanager
    def off(self) -> Iterator[None]:
        """Within `on`. A mode slows every op down."""
        with ExitStack() as stack:
            if self._is_worth_it:
                self.__exit__(None, None, None)
                stack.callback(self.__enter__)
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.convolution.default or types or kwargs:
            return op(*args, **(kwargs or {}))
        last, self._last = self._last, None
        if last and all(_are_equal(mine, other) for mine, other in zip(args, last[0], strict=True)):
            return last[1]
        del last
        self._last = args, op(*args)
        return self._last[1]


def _are_equal(mine: Any, other: Any) -> bool:
    if isinstance(mine, Tensor) and isinstance(other, Tensor):
        return have_same_bits(mine, other)
    return type(mine) is type(other) and bool(mine == other)
