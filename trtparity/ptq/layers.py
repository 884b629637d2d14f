"""Finds convolutions, transposed convolutions and linear layers, decomposed or not."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from trtparity.graph.constants import with_ancestors
from trtparity.graph.layers import factor_names, is_convolution, is_transposed_convolution, layer_kind
from trtparity.graph.nodes import argument, arguments_of, packet, value_of
from trtparity.ptq.node_queries import (
    is_float,
    is_quantized,
    module_paths,
    sole_user,
)
from trtparity.ptq.program_editor import ProgramEditor

aten = torch.ops.aten

# What a decomposed `matmul` puts around its product.
_MATMUL_VIEWS = {aten.view, aten._unsafe_view}
_MATMUL_BROADCASTS = {*_MATMUL_VIEWS, aten.expand, aten.clone}


@dataclass(frozen=True)
class Argument:
    """One argument of one node. Writing to it leaves the value's other users alone."""

    user: Node
    name: str

    def get(self) -> Node:
        node: Node = argument(self.user, self.name)
        return node

    @property
    def is_filled(self) -> bool:
        return isinstance(argument(self.user, self.name), Node)

    def set(self, value: Node) -> None:
        node = self.user
        index = list(arguments_of(node)).index(self.name)
        if self.name in node.kwargs or index > len(node.args):
            node.update_kwarg(self.name, value)
        else:
            node.args = (*node.args[:index], value, *node.args[index + 1 :])


@dataclass(frozen=True)
class Layer:
    node: Node
    input: Argument
    weight: Argument
    bias: Argument | None
    """None where the op has no place for one."""
    axis: int
    """The weight's axis of output channels."""
    repeats: int = 1
    """Output channels per entry of that axis: the groups of a transposed convolution."""

    @property
    def input_axis(self) -> int | None:
        """Where the input has its channels, from the end. None for a transposed convolution or `W @ x`."""
        if is_convolution(self.node):
            return None if self.axis else 1 - int(value_of(self.weight.get()).dim())
        return -1 if self.axis or packet(self.node) is aten.linear else None

    @property
    def input_channels(self) -> int:
        """The size of the input along `input_axis`."""
        groups = argument(self.node, "groups") if is_convolution(self.node) else 1
        return int(value_of(self.weight.get()).shape[1 - self.axis] * groups)

    @property
    def name(self) -> str:
        return (module_paths(self.node) or [self.node.name])[-1]

    @property
    def output(self) -> Node:
        """The last node of the layer, which is a separate addition in some decomposed ones."""
        return self.bias.user if self.bias else self.node


def find_layers(editor: ProgramEditor) -> list[Layer]:
    layers = (
        _as_layer(editor, node)
        for node in editor.graph.nodes
        if layer_kind(node) in ("matmul", "convolution")
    )
    return [layer for layer in layers if layer is not None]


def find_tables(editor: ProgramEditor) -> list[Layer]:
    """Embeddings that are looked up at run time. Each row is a channel."""
    lookups = editor.graph.find_nodes(op="call_function", target=aten.embedding.default)
    tables = (Layer(node, Argument(node, "indices"), Argument(node, "weight"), None, 0) for node in lookups)
    return [table for table in tables if not editor.is_constant(table.input.get())]


def why_not_float_constant(editor: ProgramEditor, node: Node) -> str | None:
    if not editor.is_constant(node):
        return "is not a plain constant"
    if any(map(is_quantized, with_ancestors(node))):
        return "is already quantized"
    return None if is_float(node) and value_of(node).numel() else "is empty or not a float tensor"


def _as_layer(editor: ProgramEditor, node: Node) -> Layer | None:
    if not is_convolution(node) and packet(node) is not aten.linear:
        return _product_as_layer(editor, node)
    data, weight = (Argument(node, name) for name in factor_names(node))
    if value_of(weight.get()).dim() < 2:
        return None
    arguments = data, weight, Argument(node, "bias")
    if is_transposed_convolution(node):
        return Layer(node, *arguments, axis=1, repeats=argument(node, "groups"))
    return Layer(node, *arguments, axis=0)


def _product_as_layer(editor: ProgramEditor, node: Node) -> Layer | None:
    if packet(node) is aten.mv:  # saved histograms hold nothing for its vector
        return None
    left, right = (Argument(node, name) for name in factor_names(node))
    for data, factor, axis in ((left, right, 1), (right, left, 0)):
        weight = _matrix_behind(factor)
        if weight is not None and editor.is_constant(weight.get()):
            bias = _bias_of_product(editor, node, value_of(weight.get()).shape[axis]) if axis == 1 else None
            return Layer(node, data, weight, bias, axis)
    return None


def _matrix_behind(factor: Argument) -> Argument | None:
    """Looks through the `expand` with which a decomposed linear layer may feed `bmm`."""
    shape = value_of(factor.get()).shape[-2:]
    while value_of(factor.get()).dim() > 2:
        node = factor.get()
        if packet(node) not in _MATMUL_BROADCASTS or not sole_user(node):
            return None
        factor = Argument(node, "self")
    return factor if len(shape) == 2 and value_of(factor.get()).shape == shape else None


def _bias_of_product(editor: ProgramEditor, node: Node, channels: int) -> Argument | None:
    if packet(node) is aten.addmm:
        return Argument(node, "self") if argument(node, "beta") == argument(node, "alpha") == 1 else None
    while (user := sole_user(node)) and packet(user) in _MATMUL_VIEWS:
        node = user
    if user is None or packet(user) is not aten.add or argument(user, "alpha") != 1:
        return None
    bias = Argument(user, "other")
    fits = bias.is_filled and editor.is_constant(bias.get()) and is_float(bias.get())
    return bias if fits and value_of(bias.get()).shape == (channels,) else None
