"""Writes a placement into the graph: codes for the weights, Q/DQ pairs for the activations."""

from __future__ import annotations

from collections import Counter

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.ptq.activation_scales import ScaleRule, choose_amaxes, scale_for, warn_about_clipping
from trtparity.ptq.channel_statistics import ChannelStatistics
from trtparity.ptq.error_compensation import compensated_codes, correct_bias
from trtparity.ptq.layers import Layer
from trtparity.ptq.node_queries import (
    before_rearranging,
)
from trtparity.ptq.outlier_smoothing import Smoothing, plan_smoothing, smooth_weight
from trtparity.ptq.placement import Placement
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.saved_histograms import Histograms
from trtparity.ptq.weight_codes import WeightWriter
from trtparity.quant import DEQUANTIZE, FORMATS, QUANTIZE, Format, Rounding


def insert_qdq(editor: ProgramEditor, placement: Placement, histograms: Histograms, rule: ScaleRule) -> None:
    _check(editor, placement, histograms)
    names, is_auto = placement.names, rule.method == "auto"
    max_pool_inputs = placement.only_max_pooled
    amaxes, unshared = choose_amaxes(
        placement.shared_scales, placement.averages, placement.only_pooled, max_pool_inputs, histograms, rule
    )
    channels = {
        layer: _channels(layer, placement, histograms) if is_auto else None for layer in placement.layers
    }
    smoothed = (
        _plan_smoothing(editor, placement, channels, amaxes, unshared) if rule.format.is_integer else {}
    )
    unsmoothed = {
        name: amaxes[name]
        for tensor, name in names.items()
        if tensor not in smoothed and name not in max_pool_inputs
    }
    warn_about_clipping(unsmoothed, histograms, rule.method)

    writer = WeightWriter(editor)
    by_node = {layer.node: layer for layer in (*placement.layers, *placement.tables)}
    # In the graph's order, since a table may share its codes with a layer.
    for layer in [by_node[node] for node in editor.graph.nodes if node in by_node]:
        if layer in channels:
            smoothing = smoothed.get(layer.input.get())
            _quantize_weight(editor, writer, layer, rule.format, channels[layer], smoothing)
        else:  # a lookup needs no FP8 kernel, and INT8 is finer
            writer.quantize_weight(layer, FORMATS["int8"])
    for tensor, consumers in placement.consumers.items():
        source, amax = tensor, amaxes[names[tensor]]
        if tensor in smoothed:
            factors = (1 / smoothed[tensor].divisors).to(value_of(tensor).device, value_of(tensor).dtype)
            buffer = editor.add_buffer(f"{tensor.name}_factors", factors)
            source = editor.call(torch.ops.aten.mul.Tensor, tensor, buffer, before=consumers[0])
            amax = smoothed[tensor].amax
        dequantized = _insert_pair(
            editor, source, scale_for(amax, rule.format), rule.format, before=consumers[0]
        )
        for consumer in consumers:
            consumer.replace_input_with(tensor, dequantized)


def _check(editor: ProgramEditor, placement: Placement, histograms: Histograms) -> None:
    unmatched = [name for name in placement.names.values() if name not in histograms]
    for layer in (*placement.layers, *placement.tables):
        if not editor.value(layer.weight.get()).isfinite().all():
            raise ValueError(
                f"the weight of {layer.name!r} holds NaN or infinity; repair or exclude that layer"
            )
    for layer in placement.layers:
        channels = _channels(layer, placement, histograms)
        if channels and len(channels.sums) != layer.input_channels:
            unmatched.append(placement.names[layer.input.get()])
    if unmatched:
        raise ValueError(
            f"the histograms have nothing that fits the tensor {unmatched[0]!r}; they come from "
            "another model, or from a calibration that excluded more layers. Calibrate again"
        )


def _channels(layer: Layer, placement: Placement, histograms: Histograms) -> ChannelStatistics | None:
    channels = histograms.channels.get(placement.names[layer.input.get()])
    return channels if channels and channels.axis == layer.input_axis else None


def _plan_smoothing(
    editor: ProgramEditor,
    placement: Placement,
    channels: dict[Layer, ChannelStatistics | None],
    amaxes: dict[str, float],
    unshared: set[str],
) -> dict[Node, Smoothing]:
    """Only for a tensor with its own scale, read by linear layers whose weights nothing else uses."""
    uses = Counter(_weight_source(layer) for layer in placement.layers)
    linear = {
        layer.node: layer
        for layer in placement.layers
        if layer.input_axis == -1 and uses[_weight_source(layer)] == 1
    }
    plans = {}
    for tensor, consumers in placement.consumers.items():
        name = placement.names[tensor]
        if name in unshared and all(consumer in linear for consumer in consumers):
            layers = [linear[consumer] for consumer in consumers]
            if (seen := channels[layers[0]]) and (plan := plan_smoothing(editor, layers, seen, amaxes[name])):
                plans[tensor] = plan
    return plans


def _weight_source(layer: Layer) -> Node:
    return before_rearranging(layer.weight.get())


def _quantize_weight(
    editor: ProgramEditor,
    writer: WeightWriter,
    layer: Layer,
    format: Format,
    channels: ChannelStatistics | None,
    smoothing: Smoothing | None,
) -> None:
    if channels is None:
        writer.quantize_weight(layer, format)
        return
    if smoothing:
        smooth_weight(editor, layer, smoothing)
    weight = editor.value(layer.weight.get())
    codes = writer.quantize_weight(
        layer, format, encode=lambda: compensated_codes(layer, weight, format, channels)
    )
    correct_bias(editor, layer, weight, codes, channels.mean / (smoothing.divisors if smoothing else 1))


def _insert_pair(editor: ProgramEditor, tensor: Node, scale: float, format: Format, *, before: Node) -> Node:
    value = value_of(tensor)
    stored = editor.add_buffer(
        f"{tensor.name}_scale", torch.full([1] * value.dim(), scale, dtype=torch.float32, device=value.device)
    )
    bounds = float(format.lowest), float(format.highest)
    codes = editor.call(QUANTIZE, tensor, stored, None, format.name, *bounds, str(Rounding()), before=before)
    return editor.call(DEQUANTIZE, codes, stored, None, format.name, value.dtype, False, before=before)
