"""Decompositions that accept the same indices as eager. PyTorch's own accept more, or fewer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.graph.positions import from_the_start
from trtparity.graph.range_op import IN_RANGE
from trtparity.lowering.assertions.indices import length_along, out_of_range
from trtparity.lowering.rewriter.decomposition_table import decomposition

aten = torch.ops.aten


def _assert_in_range(op: str, index: Tensor, size: Any) -> None:
    aten._assert_async.msg(IN_RANGE(index, size, False), out_of_range(op, size))


@decomposition(aten.one_hot.default)
def _one_hot(index: Tensor, num_classes: Any = -1) -> Tensor:
    """PyTorch's decomposition gives a row of zeros for a class that is out of range."""
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = index.max().item() + 1
    _assert_in_range("one_hot", index, num_classes)
    return (index.unsqueeze(-1) == torch.arange(num_classes, device=index.device)).long()


@decomposition(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's decomposition counts a negative index from the end, where eager raises."""
    _assert_in_range("index_add", index, length_along(dim, x))
    return torch._decomp.decomposition_table[aten.index_add.default](x, dim, index, *args, **kwargs)


@decomposition(aten.index_fill.int_Tensor, aten.index_fill.int_Scalar)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """PyTorch's decomposition does not cast the value, and raises for a negative index."""
    value = value.to(x.dtype) if isinstance(value, Tensor) else value
    decompose = torch._decomp.decomposition_table[aten.index_fill.int_Tensor]
    return decompose(x, dim, from_the_start(index, length_along(dim, x)), value)


@decomposition(aten._assert_async.default)
def _assert_with_a_message(flag: Tensor) -> None:
    """FX removes the overload without a message as dead code."""
    aten._assert_async.msg(flag, "an assertion in the model failed")


REPLACED_UNDER_DYNAMO = {torch.nn.functional.one_hot: _one_hot}
"""Under `torch.compile`, these functions never reach the decomposition table."""
