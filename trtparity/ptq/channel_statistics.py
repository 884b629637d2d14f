"""Streaming statistics per input channel of a layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(eq=False)
class ChannelStatistics:
    axis: int
    """Counted from the end: -1 for a linear layer, less for a convolution."""
    count: int
    """Values per channel."""
    sums: torch.Tensor
    squares: torch.Tensor
    largest: torch.Tensor
    neighbour_differences: float
    """The squared differences of neighbouring pixels: their mean in each batch, times its count."""

    @staticmethod
    def of(values: torch.Tensor, axis: int) -> ChannelStatistics:
        values = values.detach().float()
        rows = values.reshape(-1, values.shape[axis], values.shape[axis:][1:].numel())
        largest = rows.abs().amax((0, 2))
        unit = float(largest.max().clamp(min=torch.finfo(torch.float32).tiny))  # keeps the squares finite
        rows = rows / unit
        count = rows.numel() // len(largest)
        differences = rows.view(values.shape).diff() if axis < -1 and values.shape[-1] > 1 else None
        return ChannelStatistics(
            axis,
            count,
            sums=rows.sum((0, 2)).cpu().double() * unit,
            squares=rows.square().sum((0, 2)).cpu().double() * unit**2,
            largest=largest.cpu().double(),
            neighbour_differences=0.0
            if differences is None
            else float(differences.square().mean()) * unit**2 * count,
        )

    def merged(self, other: ChannelStatistics) -> ChannelStatistics:
        return ChannelStatistics(
            self.axis,
            self.count + other.count,
            self.sums + other.sums,
            self.squares + other.squares,
            self.largest.maximum(other.largest),
            self.neighbour_differences + other.neighbour_differences,
        )

    @property
    def mean(self) -> torch.Tensor:
        return self.sums / self.count

    @property
    def mean_square(self) -> torch.Tensor:
        return self.squares / self.count

    @property
    def neighbour_correlation(self) -> float:
        variance = float((self.mean_square - self.mean**2).mean())
        return (
            1 - self.neighbour_differences / self.count / (2 * variance)
            if self.neighbour_differences and variance > 0
            else 0.0
        )
