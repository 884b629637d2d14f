"""A streaming histogram of fixed size.

A bin is a run of float32 bit patterns, so bins are narrow near zero and wide far from it: an outlier
costs the other values no resolution. A later, larger value moves the bins' range up by whole bins. No
count is ever split, and the result does not depend on how the data was ordered or batched.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

DROPPED_BITS = 14  # of float32's 23, which leaves 512 bins per power of two
BINS = 24 * 512  # per sign
_CHUNK = 1 << 18  # bounds the temporaries, and keeps them in the cache


@dataclass(eq=False)
class Histogram:
    largest: float = 0.0
    """The largest magnitude seen, exactly. It lies in the last bin."""
    zeros: int = 0
    """Counted apart, because every scale represents them exactly."""
    counts: Any = field(default_factory=lambda: np.zeros((2, BINS), np.int64))
    """Positive and negative values, by ascending magnitude. Bin 0 reaches down to zero."""

    def add(self, values: torch.Tensor) -> None:
        """Counts `values`. Raises `FloatingPointError`, and counts nothing, unless all are finite."""
        if not values.numel():
            return
        values = values.detach().reshape(-1)
        extremes = torch.stack(values.aminmax()).float().abs()
        if not extremes.isfinite().all():
            raise FloatingPointError("NaN" if extremes.isnan().any() else "infinity")
        self._widen(float(extremes.max()))
        for chunk in values.split(_CHUNK):
            self._count(chunk.float().contiguous().view(torch.int32))

    def magnitudes(self) -> tuple[Any, Any]:
        """`(counts, edges)` of the absolute values, without the zeros."""
        return self.counts.sum(axis=0), self._edges()

    def signed(self) -> tuple[Any, Any]:
        """`(counts, edges)` of all values. The zeros have a bin of no width."""
        edges = self._edges()
        counts = np.concatenate([self.counts[1, ::-1], [self.zeros], self.counts[0]])
        return counts, np.concatenate([-edges[::-1], edges])

    @property
    def total(self) -> int:
        return self.zeros + int(self.counts.sum())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Histogram)
            and (self.largest, self.zeros) == (other.largest, other.zeros)
            and bool(np.array_equal(self.counts, other.counts))
        )

    @property
    def _first_key(self) -> int:
        return max(0, (int(np.float32(self.largest).view(np.int32)) >> DROPPED_BITS) - BINS + 1)

    def _edges(self) -> Any:
        keys = self._first_key + np.arange(BINS + 1, dtype=np.int32)
        keys[0] = 0
        return np.minimum((keys << DROPPED_BITS).view(np.float32).astype(np.float64), self.largest)

    def _widen(self, largest: float) -> None:
        before = self._first_key
        self.largest = max(self.largest, largest)
        shift = min(self._first_key - before, BINS - 1)
        if shift:
            moved = np.zeros_like(self.counts)
            moved[:, : BINS - shift] = self.counts[:, shift:]
            moved[:, 0] += self.counts[:, :shift].sum(axis=1)
            self.counts = moved

    def _count(self, bits: torch.Tensor) -> None:
        magnitude = bits & 0x7FFFFFFF
        bins = ((magnitude >> DROPPED_BITS) - self._first_key).clamp_(min=0)
        bins += (bits >> 31) & BINS  # the shift spreads the sign bit into a mask
        counts = torch.bincount(bins.masked_fill_(magnitude == 0, 2 * BINS), minlength=2 * BINS + 1)
        self.counts += counts[:-1].view(2, BINS).cpu().numpy()
        self.zeros += int(counts[-1])
