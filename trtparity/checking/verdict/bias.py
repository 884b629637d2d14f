"""Tells a steady error from rounding, which averages out."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

STEADY_SHARE = 3 / 8
"""The share of the tolerance that may be steady. In a 16-bit type, that is three rounded factors."""


def _chance(count: Tensor, distinct: Any) -> Tensor:
    """What rounding errors may add up to, in units of what a value is allowed. Equal values round alike."""
    return (0.25 + 0.35 / distinct) * count / distinct**0.5


class Bias(NamedTuple):
    rule: str
    elements: Tensor


def find_bias(got: Tensor, wanted: Tensor, allowed: Tensor, tolerance: Tensor) -> Bias | None:
    """A gain or an offset, in the whole tensor or at one index of an axis, such as a channel.

    Each error counts in units of what its value is `allowed`, so that large values do not outvote small ones.
    """
    differs = (got != wanted) & wanted.isfinite()
    errors, own, steady = (
        each.where(differs, 0) / allowed for each in (got - wanted, wanted.abs(), STEADY_SHARE * tolerance)
    )
    kinds = {"gain": errors * wanted.sign().where(differs, 0), "offset": errors}
    for axis in (None, *(each for each, size in enumerate(wanted.shape) if 1 < size < wanted.numel())):

        def summed(values: Tensor, axis: int | None = axis) -> Tensor:
            others = [each for each in range(values.dim()) if each != axis]
            return values.sum(others, dtype=torch.float32).reshape(-1)

        counts, limits = summed(differs), summed(steady)
        for kind, signed in kinds.items():
            totals = summed(signed)
            excess = totals.abs() - limits
            for index in (excess > _chance(counts, counts)).nonzero().flatten().tolist():
                place = (...,) if axis is None else (*[slice(None)] * axis, index)
                distinct = wanted[place][differs[place]].unique().numel()
                if excess[index] > _chance(counts[index], distinct):
                    elements = torch.zeros_like(differs)
                    elements[place] = differs[place]
                    share = float(totals[index] / summed(own)[index])
                    within = "" if axis is None else f" at index {index} of axis {axis}"
                    return Bias(f"a steady {kind} of {share * 100:+.2g}%{within} is not rounding", elements)
    return None
