"""How far a float scan may be from its float64 result, given fp32 accumulation and one final rounding.

The bounds of sums and products hold for any order that combines neighbouring stretches: in sequence, in
blocks or as a tree. Roundings that are independent grow with the root of their count, and only those that
lean one way grow with the count itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtparity.graph.marks import Lossy

aten = torch.ops.aten

_FP32 = torch.finfo(torch.float32)
_UNIT = _FP32.eps / 2
_MARGIN = 3
"""A rounding's standard deviation is at most 0.58 units, so this is over five of them."""
_LOGADDEXP_UNITS = 10
"""The absolute error of log(1 + exp(gap)), with a GPU's approximate exp and log."""


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _from_then_on(marked: Tensor) -> Tensor:
    return marked.cumsum(-1) > 0


def _roundings(inexact: Tensor) -> Tensor:
    """Combining k operands takes k - 1 steps, in any order."""
    return (inexact.cumsum(-1, dtype=torch.float64) - 1).clamp(min=0)


def _lowest_bit(x: Tensor) -> Tensor:
    """The largest power of two that divides each value."""
    mantissa, exponent = torch.frexp(x)
    digits = (mantissa * 2.0**53).long()
    return torch.ldexp((digits & -digits).double(), exponent - 53.0).where(x != 0, torch.inf)


def _sum_bound(x: Tensor, exact: Tensor) -> Tensor:
    x = _finite(x)
    sums, steps = x.cumsum(-1), _roundings(x != 0)
    largest_stretch = sums.cummax(-1).values.clamp(min=0) - sums.cummin(-1).values.clamp(max=0)
    is_exact = largest_stretch * _UNIT <= _lowest_bit(x).cummin(-1).values
    chance = (_MARGIN * steps.sqrt() * _UNIT * largest_stretch).masked_fill(is_exact, 0)
    # Equal or tiny terms round one way, and most so in sequence, where each meets the whole sum.
    with np.errstate(all="ignore"):
        in_sequence = torch.from_numpy(np.add.accumulate(x.float().numpy(), axis=-1))
    drift = _finite(in_sequence - sums).abs().cummax(-1).values
    error = torch.minimum(chance + 2 * drift, steps * _UNIT * x.abs().cumsum(-1))
    return error.masked_fill(largest_stretch + error > _FP32.max, torch.inf)


def _equal_before(x: Tensor) -> Tensor:
    """For each value, how many earlier ones in its row equal it."""
    ordered, places = x.contiguous().sort(dim=-1, stable=True)
    ranks = torch.arange(x.shape[-1]) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(-1, places, ranks)


def _product_units(x: Tensor) -> Tensor:
    """The relative error of each product, in units of one rounding."""
    sizes = _finite(x).abs()
    rounds = torch.frexp(sizes).mantissa != 0.5
    # Equal factors round alike, so each value counts with the square of how often it has come.
    chance = _MARGIN * ((2 * _equal_before(sizes) + 1) * rounds).cumsum(-1, dtype=torch.float64).sqrt()
    # Near a power of two, the bits that a product drops are not random.
    drift = (rounds & ((sizes / sizes.log2().round().exp2() - 1).abs() < 2**-11)).cumsum(-1)
    return torch.minimum(chance + drift, _roundings(rounds))


def _product_bound(x: Tensor, exact: Tensor) -> Tensor:
    size = _finite(exact).abs()
    error = size * torch.expm1(_product_units(x) * _UNIT).clamp(max=_FP32.max)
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
    rows = torch.atleast_1d(x.detach().to(result.dtype)).transpose(axis, -1).double()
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
