"""What repairs need to know of sizes that may be dynamic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def largest(size: Any) -> int:
    """The upper end of a size's range, or the example's size if it has none."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node: Any = size.node
    upper = node.shape_env.bound_sympy(node.expr).upper
    return int(upper) if upper.is_Integer else int(node.hint or 1)


def is_dynamic(*sizes: Any) -> bool:
    return any(isinstance(each, torch.SymInt) for each in sizes)


def positions(x: Tensor, dim: int, length: Any = None) -> Tensor:
    """0, 1, 2 and so on along `dim`, with the rank of `x`."""
    dim %= x.dim()
    steps = torch.arange(x.shape[dim] if length is None else length, device=x.device)
    return steps.reshape([-1 if axis == dim else 1 for axis in range(x.dim())])
