"""How far a float scan may be from its float64 result, given fp32 accumulation and one final rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtparity.checking.verdict.compare import locate, same
from trtparity.report import Difference

aten = torch.ops.aten

_FP32 = torch.finfo(torch.float32)
_UNIT = _FP32.eps / 2
_LOGADDEXP_UNITS = 10
"""The absolute error of log(1 + exp(gap)), with a GPU's approximate exp and log."""


class _Bound(NamedTuple):
    error: Tensor
    """Of the accumulator."""
    unspecified: Tensor
    """Where a partial result may have left fp32's range so that any value can follow."""
    left_range: bool = False


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _from_then_on(marked: Tensor) -> Tensor:
    return marked.cumsum(-1) > 0


def _roundings(inexact: Tensor) -> Tensor:
    """Combining k operands takes k - 1 steps, in any order."""
    return (inexact.cumsum(-1, dtype=torch.float64) - 1).clamp(min=0)


def _sum_bound(x: Tensor, exact: Tensor) -> _Bound:
    gains, losses = (_finite(each).clamp(min=0).cumsum(-1) for each in (x, -x))
    error = _roundings(x != 0) * _UNIT * (gains + losses)
    return _Bound(error, torch.maximum(gains, losses) + error > _FP32.max)


def _product_bound(x: Tensor, exact: Tensor) -> _Bound:
    size = _finite(exact).abs()
    is_power_of_two = torch.frexp(x).mantissa.abs() == 0.5
    error = size * torch.expm1(_roundings(~is_power_of_two) * _UNIT).clamp(max=_FP32.max)
    is_ordinary = ~_from_then_on((x == 0) | ~x.isfinite())
    overflowed = _from_then_on(is_ordinary & (exact.abs() + error > _FP32.max))
    underflowed = is_ordinary & (size < _FP32.tiny)
    # An underflow loses less than the smallest normal number, but later factors multiply that loss.
    log_size = x.abs().log().cumsum(-1)
    growth = (log_size - log_size.where(underflowed, torch.inf).cummin(-1).values).exp()
    error = error + (_FP32.tiny * growth).where(is_ordinary, 0)
    unspecified = overflowed | (_from_then_on(underflowed) & ~exact.isfinite())
    return _Bound(error, unspecified, bool(underflowed.any()))


def _logsumexp_bound(x: Tensor, exact: Tensor) -> _Bound:
    """A combine's error enters the result weighted by its share of the sum of exponentials.

    The shares on one level of a tree add up to 1, and their entropy is at most the log of the count.
    """
    steps = _roundings(x != -torch.inf)
    count = torch.ones_like(x).cumsum(-1)
    depth = torch.minimum(steps, 2 * count.log2() + 4)
    error = depth * _UNIT * (_finite(exact).abs() + steps.log1p() + _LOGADDEXP_UNITS)
    return _Bound(error, torch.zeros_like(x, dtype=torch.bool))


# Each takes the input and the float64 result, with the scan axis last.
_BOUNDS: dict[Any, Callable[[Tensor, Tensor], _Bound]] = {
    aten.cumsum.default: _sum_bound,
    aten.cumprod.default: _product_bound,
    aten.logcumsumexp.default: _logsumexp_bound,
}


def is_bounded(op: Any, dtype: torch.dtype) -> bool:
    return op in _BOUNDS and dtype.is_floating_point


def compare_scan(
    where: str, op: Any, x: Tensor, axis: int, dtype: torch.dtype, got: Tensor
) -> tuple[Difference | None, bool]:
    """Also says whether a partial result left fp32's range, after which eager's own value is no guide."""
    if not x.numel():
        return None, False
    if dtype == torch.float64 and got.dtype != dtype:  # truncate_double
        dtype = torch.float32

    def as_rows(values: Tensor) -> Tensor:
        return torch.atleast_1d(values).transpose(axis, -1)

    x = as_rows(x.to(dtype))
    exact = op(x.double(), -1)
    bound = _BOUNDS[op](x.double(), exact)
    # Rounding is monotonic, so the ends round as the result does, to infinity if need be.
    lowest, highest = ((exact + sign * bound.error).to(dtype).double() for sign in (-1, 1))
    mine = as_rows(got).double()
    right = ((mine >= lowest) & (mine <= highest)) | same(mine, exact) | bound.unspecified
    if not right.all():  # a node left in PyTorch is no tree, and may be further off
        right |= same(mine, op(x, -1).double())
    exact, wrong = (each.transpose(axis, -1).reshape(got.shape) for each in (exact, ~right))
    difference = locate(where, "the bound for fp32 accumulation", got.double(), exact, wrong)
    return difference, bound.left_range or bool(bound.unspecified.any())
