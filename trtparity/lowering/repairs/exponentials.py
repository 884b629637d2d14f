"""Functions that Torch-TensorRT computes beside 1, so that they lose every small value.

Near zero, a short series takes over. All of it is pointwise, so it joins its neighbours' kernel. No formula
relies on the rounding of `(1 + x) - 1`, which a compiler may cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of
from trtparity.registry import node_repair

aten = torch.ops.aten

_SERIES_BELOW = 0.25
"""Up to here the series are within fp32's last bit, and from here on the plain formulas within a few."""


def _polynomial(x: Tensor, factors: Sequence[float]) -> Tensor:
    """`factors` go from the constant term up."""
    result = x * factors[-1]
    for factor in reversed(factors[1:-1]):
        result = (result + factor) * x
    return result + factors[0]


@node_repair(aten.expm1.default)
def keep_small_exponentials(node: Node, x: Tensor) -> Tensor:
    """Torch-TensorRT computes `exp(x) - 1`, which is 0 for a small `x`."""
    x = x.float()
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 7)])
    return torch.where(x.abs() < _SERIES_BELOW, series, x.exp() - 1).to(dtype_of(node))


@node_repair(aten.log1p.default)
def keep_small_logarithms(node: Node, x: Tensor) -> Tensor:
    """Torch-TensorRT computes `log(1 + x)`, which is 0 for a small `x`."""
    x = x.float()
    share = (x + 2).reciprocal()  # log1p(x) is 2 * atanh(x / (x + 2))
    ratio = x * share
    series = x * (share * _polynomial(ratio * ratio, [2, 2 / 3, 2 / 5, 2 / 7]))
    return torch.where(x.abs() < _SERIES_BELOW, series, (x + 1).log()).to(dtype_of(node))
