"""Cancels part of a weight's rounding error, from the statistics of the layer's input."""

from __future__ import annotations

import torch

from trtparity.graph.nodes import argument, value_of
from trtparity.ptq.channel_statistics import ChannelStatistics
from trtparity.ptq.layers import Layer, why_not_float_constant
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.weight_codes import Codes, weight_codes
from trtparity.quant import Format, dequantize, quantize

_USEFUL_CORRELATION = 0.3
_TRUSTED_CORRELATION = 0.8  # beyond it, sharper images than the calibration's would suffer
_SCALES_PER_OCTAVE = 16


def compensated_codes(
    layer: Layer, weight: torch.Tensor, format: Format, channels: ChannelStatistics
) -> Codes:
    """Rounds a kernel tap by tap, and passes each error on to the taps that are still to come.

    Neighbouring pixels are alike, so errors of opposite sign on neighbouring taps cancel in the output.
    """
    nearest = weight_codes(weight, layer.axis, format)
    if weight.shape[2:].numel() == 1:
        return nearest if format.is_integer else _with_best_scales(weight, nearest, format, channels)
    spacing = max(argument(layer.node, "dilation") or [1])
    correlation = min(max(channels.neighbour_correlation, 0), _TRUSTED_CORRELATION) ** spacing
    if correlation < _USEFUL_CORRELATION:
        return nearest

    positions = torch.ones(weight.shape[2:]).nonzero().double()
    covariance = correlation ** torch.cdist(positions, positions)
    # Row i, over its diagonal entry, is the least-squares way to make up for an error on tap i.
    factor = torch.linalg.cholesky(covariance.inverse(), upper=True).float().to(weight.device)
    taps, scale = weight.flatten(2).permute(2, 0, 1).float().clone(), nearest.scale.view(-1, 1)
    codes = []
    for index, tap in enumerate(taps):
        codes.append(quantize(tap, scale, format=format.name, qmin=-format.highest))
        error = (tap - dequantize(codes[-1], scale)) / factor[index, index]
        taps[index + 1 :] -= factor[index, index + 1 :, None, None] * error
    return Codes(torch.stack(codes, dim=-1).reshape(weight.shape), nearest.scale, layer.axis)


def _with_best_scales(
    weight: torch.Tensor, nearest: Codes, format: Format, channels: ChannelStatistics
) -> Codes:
    """Gives each output channel the scale that best rounds the weights of the inputs that vary most.

    A float format loses next to nothing under a scale up to twice as large, so that choice is free.
    """
    variance = (channels.mean_square - channels.mean**2).clamp(min=0)
    importance = (variance / (variance.max() or 1)).float().to(weight.device)

    def noise(scale: torch.Tensor) -> torch.Tensor:
        dequantized = dequantize(quantize(weight, scale, format=format.name), scale).to(weight.dtype)
        error = (dequantized.float() - weight.float()) / nearest.scale
        return _summed_over_inputs(error.square(), nearest.axis, importance).view_as(scale)

    best, least = nearest.scale, noise(nearest.scale)
    for step in range(1, _SCALES_PER_OCTAVE):
        scale = nearest.scale * 2 ** (step / _SCALES_PER_OCTAVE)
        better = (current := noise(scale)) < least
        best, least = scale.where(better, best), current.where(better, least)
    return Codes(quantize(weight, best, format=format.name), best, nearest.axis)


def _summed_over_inputs(values: torch.Tensor, axis: int, per_input: torch.Tensor) -> torch.Tensor:
    """For each output channel, the sum of weight-shaped `values` times their input channel's factor."""
    values = values.movedim(axis, 0)
    groups = len(per_input) // values.shape[1]
    by_group = values.reshape(groups, len(values) // groups, values.shape[1], -1).sum(-1)
    return (by_group @ per_input.to(values).view(groups, -1, 1)).flatten()


def correct_bias(
    editor: ProgramEditor, layer: Layer, weight: torch.Tensor, codes: Codes, mean: torch.Tensor
) -> None:
    """Takes the output's mean error, for inputs of this `mean` per channel, out of the bias."""
    if layer.bias is None or (layer.bias.is_filled and why_not_float_constant(editor, layer.bias.get())):
        return
    sizes = zip(value_of(layer.input.get()).shape[::-1], weight.shape[:1:-1], strict=False)
    if any(isinstance(size, int) and size < taps for size, taps in sizes):
        return  # most taps meet padding, not the mean
    shift = _summed_over_inputs(dequantize(codes.codes, codes.scale) - weight.float(), layer.axis, mean)
    bias = editor.value(layer.bias.get()) if layer.bias.is_filled else weight.new_zeros(())
    corrected = (bias.float() - shift).to(bias.dtype)
    if corrected.isfinite().all():
        layer.bias.set(editor.add_buffer(f"{layer.name}.corrected_bias", corrected))
