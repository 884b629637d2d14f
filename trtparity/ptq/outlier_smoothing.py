"""Moves the range of a few outlier channels from a layer's input into its weight, as SmoothQuant does.

In a transformer, a handful of channels are up to a hundred times larger than the rest. One INT8 scale
must then either clip them or round the rest to nothing. Dividing those channels by a power of two, and
multiplying the weight by the same, changes no float result and allows a smaller scale.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from trtparity.ptq.channel_statistics import ChannelStatistics
from trtparity.ptq.layers import Layer
from trtparity.ptq.program_editor import ProgramEditor

_OUTLIER_FRACTION = 0.05  # of the channels, at most
_LARGEST_DIVISOR = 2**10  # its reciprocal is still a normal fp16 number
_REQUIRED_GAIN = 2.0  # in predicted noise power: the multiplication before the Q has to pay for itself


@dataclass(frozen=True)
class Smoothing:
    divisors: torch.Tensor
    amax: float
    """The largest calibration value after the division."""


def plan_smoothing(
    editor: ProgramEditor, layers: list[Layer], channels: ChannelStatistics, amax: float
) -> Smoothing | None:
    """The divisors that leave the least noise in the outputs of `layers`, if they clearly beat `amax`."""
    lowest = float(channels.largest.quantile(1 - _OUTLIER_FRACTION, interpolation="lower"))
    weights = [editor.value(layer.weight.get()).movedim(layer.axis, 0) for layer in layers]
    dtype, weight = weights[0].dtype, torch.cat(weights).abs().float().cpu()
    column_power = weight.square().sum(0).double()

    def noise(plan: Smoothing) -> float:
        """Up to a constant: each rounding error is uniform within its step."""
        weight_amaxes = (weight * plan.divisors.float()).amax(1).to(dtype).double()
        from_inputs = plan.amax**2 * (column_power * plan.divisors**2).sum()
        return float(
            from_inputs + weight_amaxes.square().sum() * (channels.mean_square / plan.divisors**2).sum()
        )

    plans, ceiling = [], amax / 2**0.5
    while ceiling >= max(lowest, float(channels.largest.max()) / _LARGEST_DIVISOR) > 0:
        divisors = (channels.largest / ceiling).clamp(min=1).log2().ceil().exp2()
        plans.append(Smoothing(divisors, float((channels.largest / divisors).max())))
        ceiling /= 2**0.5
    best = min(plans, key=noise, default=None)
    unchanged = Smoothing(torch.ones_like(column_power), amax)
    return best if best and noise(best) * _REQUIRED_GAIN < noise(unchanged) else None


def smooth_weight(editor: ProgramEditor, layer: Layer, smoothing: Smoothing) -> None:
    weight = editor.value(layer.weight.get())
    smoothed = weight * smoothing.divisors.to(weight).unsqueeze(layer.axis)
    layer.weight.set(editor.add_buffer(f"{layer.name}.smoothed_weight", smoothed))
