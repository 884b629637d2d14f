"""From histograms to activation scales: the four methods, and the warning about clipping."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from trtparity.ptq.histogram import Histogram
from trtparity.ptq.moments import check_scenario, histogram_moments
from trtparity.quant import Format, Rounding, format_named

METHODS = ("auto", "max", "percentile", "mse", "distribution")
DEFAULT_PERCENTILE = 99.99
E4M3_STD = 100.0577260866  # of the 254 finite values
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # kernels multiply by 1 / scale, which must be finite
TOLERATED_CLIPPING = 0.01
_MOST_SHARED_RATIO = 4  # two of the eight bits


class ClippingWarning(UserWarning):
    """A scale clips more than 1% of a tensor's calibration values."""


@dataclass(frozen=True)
class ScaleRule:
    format: Format
    method: str
    percentile: float
    scenario: str

    @staticmethod
    def checked(format: str, method: str | None, percentile: float | None, scenario: str | None) -> ScaleRule:
        if format not in ("int8", "fp8"):
            raise ValueError(f"cannot calibrate for format {format!r}; use 'int8' or 'fp8'")
        if method is None:
            method = "auto"
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}; use one of {', '.join(METHODS)}")
        if method == "distribution" and format != "fp8":
            raise ValueError("method 'distribution' is for format='fp8'; use 'max', 'percentile' or 'mse'")
        if percentile is not None:
            if not isinstance(percentile, Real) or not 0 < percentile <= 100:
                raise ValueError(f"percentile is {percentile!r}; pass a number above 0 and at most 100")
            if method != "percentile":
                raise ValueError(f"method {method!r} takes no percentile; pass method='percentile'")
        if scenario is not None:
            check_scenario(scenario)
            if method != "distribution":
                raise ValueError(f"method {method!r} takes no scenario; pass method='distribution'")
        return ScaleRule(format_named(format), method, percentile or DEFAULT_PERCENTILE, scenario or "same")

    def amax(self, histogram: Histogram, only_pooled: bool) -> float:
        """The magnitude that the format's highest code should stand for; 0 if any would do."""
        if self.method == "max" or not histogram.largest:
            return histogram.largest
        if self.method == "percentile":
            amax = _percentile(histogram, self.percentile)
        elif self.method in ("mse", "auto"):
            amax = _least_squares_amax(histogram, self.format)
            if self.method == "auto" and only_pooled and self.format.is_integer:
                # Averaging hides a clipped peak, and the averages, which share the scale, need a small one.
                amax = min(amax, _percentile(histogram, DEFAULT_PERCENTILE) or amax)
        else:
            std = float(histogram_moments(*histogram.signed(), self.scenario)[1])
            amax = std / E4M3_STD * self.format.highest
        # A constant has no deviation, and the percentile of a very sparse tensor is 0.
        return amax or histogram.largest


def choose_amaxes(
    shared_scales: Sequence[Sequence[str]],
    averages: Iterable[tuple[str, str]],
    only_pooled: Collection[str],
    max_pool_inputs: Collection[str],
    histograms: Mapping[str, Histogram],
    rule: ScaleRule,
) -> tuple[dict[str, float], set[str]]:
    """Each tensor's amax, and the tensors that share theirs with no other.

    Tensors that share a scale take the largest one; max-pool inputs do not count.
    """
    amaxes: dict[str, float] = {}
    group_of = {name: list(names) for names in shared_scales for name in names}
    for names in shared_scales:
        amax = max(
            rule.amax(histograms[name], name in only_pooled) for name in names if name not in max_pool_inputs
        )
        amaxes.update(dict.fromkeys(names, amax))
    for source, average in averages:
        # Averages of zero-mean values are so small that their input's scale would leave them few codes.
        low, high = sorted((amaxes[source], amaxes[average]))
        if average not in group_of[source] and (
            high <= _MOST_SHARED_RATIO * low or not rule.format.is_integer
        ):
            names = group_of[source] + group_of[average]
            group_of.update(dict.fromkeys(names, names))
            amaxes.update(dict.fromkeys(names, high))
    unshared = {name for name, names in group_of.items() if len(names) == 1}
    return {name: amax or 1.0 for name, amax in amaxes.items()}, unshared


def scale_for(amax: float, format: Format) -> float:
    return max(amax / format.highest, SMALLEST_SCALE)


def _occupied_midpoints(histogram: Histogram) -> tuple[Any, Any]:
    counts, edges = histogram.magnitudes()
    return counts[counts > 0], ((edges[:-1] + edges[1:]) / 2)[counts > 0]


def _percentile(histogram: Histogram, percentile: float) -> float:
    counts, edges = histogram.magnitudes()
    wanted = histogram.total * (percentile / 100) - histogram.zeros
    return float(edges[np.searchsorted(counts.cumsum(), wanted) + 1]) if wanted > 0 else 0.0


def _least_squares_amax(histogram: Histogram, format: Format) -> float:
    counts, midpoints = _occupied_midpoints(histogram)
    # As fractions of the largest magnitude, so that no square leaves float32's range.
    values = torch.from_numpy(midpoints / histogram.largest).float()
    candidates = torch.logspace(0, -8, 8 * 24 + 1, base=2)
    scales = candidates[:, None] / format.highest
    codes = Rounding().codes(values / scales, None, format, 0, format.highest)
    errors = (codes * scales - values).square().double() @ torch.from_numpy(counts).double()
    return float(candidates[errors.argmin()]) * histogram.largest


def _fraction_above(histogram: Histogram, amax: float) -> float:
    counts, midpoints = _occupied_midpoints(histogram)
    return int(counts[midpoints > amax].sum()) / max(histogram.total, 1)


def warn_about_clipping(
    amaxes: Mapping[str, float], histograms: Mapping[str, Histogram], method: str
) -> None:
    clipped = {name: _fraction_above(histograms[name], amax) for name, amax in amaxes.items()}
    worst = sorted(
        (name for name in clipped if clipped[name] > TOLERATED_CLIPPING), key=lambda n: -clipped[n]
    )
    if worst:
        listed = ", ".join(f"{clipped[name]:.1%} of {name!r}" for name in worst[:5])
        more = f", and {len(worst) - 5} more tensors" if len(worst) > 5 else ""
        warnings.warn(
            f"method {method!r} clips more than {TOLERATED_CLIPPING:.0%} of the calibration values: "
            f"{listed}{more}. Check the model's accuracy, pass method='max', or exclude these layers",
            ClippingWarning,
            stacklevel=4,
        )
