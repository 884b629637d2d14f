"""Folds batch norm into the layer before it, unless something else reads that layer's output."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from trtparity.graph.nodes import argument, packet, value_of
from trtparity.ptq.layers import Layer, find_layers, why_not_float_constant
from trtparity.ptq.node_queries import (
    sole_user,
)
from trtparity.ptq.program_editor import ProgramEditor

aten = torch.ops.aten

_STATISTICS = ("running_mean", "running_var", "weight", "bias")


def fold_batch_norms(editor: ProgramEditor) -> None:
    for layer in find_layers(editor):
        if (user := sole_user(layer.node)) and _can_fold(editor, layer, user):
            _fold(editor, layer, user)


def _uses_running_statistics(node: Node) -> bool:
    if packet(node) is aten.batch_norm:
        return not argument(node, "training")
    return packet(node) is aten._native_batch_norm_legit_no_training


def _can_fold(editor: ProgramEditor, layer: Layer, norm: Node) -> bool:
    if not _uses_running_statistics(norm) or layer.bias is None:
        return False
    if any(user.target is operator.getitem and user.args[1] != 0 and user.users for user in norm.users):
        return False
    operands = [layer.weight.get(), layer.bias.get(), *(argument(norm, name) for name in _STATISTICS)]
    # Batch norm works on axis 1, which holds the layer's channels only at the weight's rank.
    return value_of(layer.node).dim() == value_of(layer.weight.get()).dim() and not any(
        why_not_float_constant(editor, node) for node in operands if node is not None
    )


def _fold(editor: ProgramEditor, layer: Layer, norm: Node) -> None:
    def in_float64(node: Node | None, default: float) -> torch.Tensor | float:
        return default if node is None else editor.value(node).double()

    assert layer.bias is not None
    mean, variance = (editor.value(argument(norm, name)).double() for name in _STATISTICS[:2])
    gain = in_float64(argument(norm, "weight"), 1) / (variance + argument(norm, "eps")).sqrt()
    bias = (in_float64(layer.bias.get(), 0) - mean) * gain + in_float64(argument(norm, "bias"), 0)

    weight = editor.value(layer.weight.get())
    if layer.axis == 0:
        folded = weight.flatten(1) * gain[:, None]
    else:  # the input channels come first, group by group
        by_group = weight.reshape(layer.repeats, weight.shape[0] // layer.repeats, weight.shape[1], -1)
        folded = by_group * gain.view(layer.repeats, 1, -1, 1)
    folded, bias = folded.reshape(weight.shape).to(weight.dtype), bias.to(weight.dtype)
    if not (folded.isfinite().all() and bias.isfinite().all()):
        return  # as when a large gain overflows fp16

    layer.weight.set(editor.add_buffer(f"{layer.name}.folded_weight", folded))
    layer.bias.set(editor.add_buffer(f"{layer.name}.folded_bias", bias))
    if isinstance(value_of(norm), torch.Tensor):
        norm.replace_all_uses_with(layer.node)
    for item in list(norm.users):
        item.replace_all_uses_with(layer.node)
        editor.graph.erase_node(item)
    editor.graph.erase_node(norm)
