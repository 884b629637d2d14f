"""How far a float scan may be from its float64 result, given fp32 accumulation and one final rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtparity.graph.marks import Lossy

aten = torch.ops.aten

_FP32 = torch.finfo(torch.float32)
_UNIT = _FP32.eps / 2
_LOGADDEXP_UNITS = 10
"""The absolute error of log(1 + exp(gap)), with a GPU's approximate exp and log."""


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _from_then_on(marked: Tensor) -> Tensor:
    return marked.cumsum(-1) > 0


def _roundings(inexact: Tensor) -> Tensor:
    """Combining k operands takes k - 1 steps, in any order."""
    return (inexact.cumsum(-1, dtype=torch.float64) - 1).clamp(min=0)


def _sum_bound(x: Tensor, exact: Tensor) -> Tensor:
    gains, losses = (_finite(each).clamp(min=0).cumsum(-1) for each in (x, -x))
    error = _roundings(x != 0) * _UNIT * (gains + losses)
    return error.masked_fill(torch.maximum(gains, losses) + error > _FP32.max, torch.inf)


def _product_bound(x: Tensor, exact: Tensor) -> Tensor:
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
    return error.masked_fill(overflowed | (_from_then_on(underflowed) & ~exact.isfinite()), torch.inf)


def _logsumexp_bound(x: Tensor, exact: Tensor) -> Tensor:
    """A combine's error enters the result weighted by its share of the sum of exponentials.

    The shares on one level of a tree add up to 1, and their entropy is at most the log of the count.
    """
    steps = _roundings(x != -torch.inf)
    count = torch.ones_like(x).cumsum(-1)
    depth = torch.minimum(steps, 2 * count.log2() + 4)
    return depth * _UNIT * (_finite(exact).abs() + steps.log1p() + _LOGADDEXP_UNITS)


def _along_the_axis(
    op: Any, of_rows: Callable[[Tensor, Tensor], Tensor], args: Any, kwargs: Any, result: Tensor
) -> Tensor:
    """`of_rows` takes the input and the float64 result, with the scan axis last."""
    x, axis = args[:2]
    rows = torch.atleast_1d(x.to(result.dtype)).transpose(axis, -1).double()
    return of_rows(rows, op(rows, -1)).transpose(axis, -1).reshape(result.shape)


SCAN_LOSSES = {
    op: Lossy("a scan accumulates in fp32", functools.partial(_along_the_axis, op, bound), is_total=True)
    for op, bound in (
        (aten.cumsum.default, _sum_bound),
        (aten.cumprod.default, _product_bound),
        (aten.logcumsumexp.default, _logsumexp_bound),
    )
}
"""A bound is infinite where a partial result may have left fp32's range, so that any value can follow."""
