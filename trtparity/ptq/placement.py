"""Decides which activations get a Q/DQ pair, and which of them share a scale.

The rules follow the Q/DQ placement advice in TensorRT's guide to explicit quantization.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from trtparity.graph.constants import with_ancestors
from trtparity.graph.layers import is_convolution
from trtparity.graph.nodes import argument, packet, value_of
from trtparity.ptq.batch_norm import fold_batch_norms
from trtparity.ptq.exclusions import Exclusions
from trtparity.ptq.layers import Layer, find_layers, find_tables, why_not_float_constant
from trtparity.ptq.node_queries import (
    is_float,
    module_paths,
    only_rearranges,
    op_name,
    sole_user,
    value_users,
)
from trtparity.ptq.program_editor import ProgramEditor

aten = torch.ops.aten


def _pools(kind: str) -> set[str]:
    return {
        f"aten::{adaptive}{kind}_pool{rank}d{suffix}"
        for adaptive in ("", "adaptive_", "_adaptive_")
        for rank in (1, 2, 3)
        for suffix in ("", "_with_indices")
    }


_MAX_POOLS = _pools("max")
_POOLS = _MAX_POOLS | _pools("avg")
_MASKS = {aten.masked_fill, aten.where}  # their fill value would set the scale
_CONCATENATIONS = {aten.cat, aten.concat, aten.concatenate}
_ACTIVATION_FUNCTIONS = {
    *(aten.relu, aten.relu6, aten.leaky_relu, aten.hardtanh, aten.clamp, aten.clamp_min),
    *(aten.silu, aten.gelu, aten.hardswish),
}


@dataclass(frozen=True)
class Placement:
    layers: list[Layer]
    consumers: dict[Node, list[Node]]
    """For each quantized tensor, the nodes that read its dequantized value. Others keep the float."""
    names: dict[Node, str]
    shared_scales: list[list[str]]
    """The names of the tensors that share each scale."""
    averages: list[tuple[str, str]]
    """The input and the output of each average pool, which share a scale only if their ranges are alike."""
    tables: list[Layer]
    """The embeddings to quantize."""
    exclusion_names: dict[Node, str]
    """For each layer and table, what leaves it out, and as little else as possible."""
    without: Callable[[Iterable[Layer]], Placement]
    """Plans again with more layers left out. Only until the Q/DQ nodes are inserted."""

    @property
    def only_pooled(self) -> set[str]:
        return {
            self.names[t] for t, nodes in self.consumers.items() if all(_role(n) == "pool" for n in nodes)
        }

    @property
    def only_max_pooled(self) -> set[str]:
        """They take the scale of the pool's output, since only maxima matter. So they may hold masks."""
        return {
            self.names[tensor]
            for tensor, nodes in self.consumers.items()
            if all(op_name(node) in _MAX_POOLS for node in nodes)
        }

    @property
    def channel_axes(self) -> dict[str, int]:
        """For each input of a layer, the axis on which its first consumer finds the channels."""
        return {
            self.names[layer.input.get()]: layer.input_axis for layer in self.layers[::-1] if layer.input_axis
        }


def place(editor: ProgramEditor, exclusions: Exclusions, *, embeddings: bool = False) -> Placement:
    """Folds the batch norms of `editor`, and plans its Q/DQ pairs."""
    # First, because folding replaces the weights whose names say which module owns a layer.
    weights = {
        each.node: _weight_names(editor, each) for each in (*find_layers(editor), *find_tables(editor))
    }
    left_out = {node for node, names in weights.items() if exclusions.cover(names)}
    left_out |= {node for node in editor.graph.nodes if exclusions.cover(module_paths(node))}
    fold_batch_norms(editor)
    candidates = [
        layer
        for layer in find_layers(editor)
        if not why_not_float_constant(editor, layer.weight.get())
        and _is_activation(editor, layer.input.get())
    ]
    tables = find_tables(editor) if embeddings else []
    tables = [table for table in tables if not why_not_float_constant(editor, table.weight.get())]
    names, exclusion_names = _tensor_names(editor, candidates), _exclusion_names(weights)

    def plan(left_out: set[Node]) -> Placement:
        planner = _Planner(editor, candidates, left_out)
        consumers = {
            node: list(planner.consumers[node])[::-1]
            for node in editor.graph.nodes
            if node in planner.consumers
        }
        by_owner: dict[Node, list[str]] = {}
        for tensor in consumers:
            by_owner.setdefault(planner.scale_owner(tensor), []).append(names[tensor])
        return Placement(
            [layer for layer in candidates if layer.node not in left_out],
            consumers,
            {tensor: names[tensor] for tensor in consumers},
            list(by_owner.values()),
            [(names[source], names[average]) for source, average in planner.averages],
            [table for table in tables if table.node not in left_out],
            exclusion_names,
            without=lambda layers: plan(left_out | {layer.node for layer in layers}),
        )

    return plan(left_out)


class _Planner:
    def __init__(self, editor: ProgramEditor, layers: list[Layer], left_out: set[Node]) -> None:
        """Leaving out more only ever removes Q/DQ pairs, so the same histograms still serve."""
        self.consumers: dict[Node, dict[Node, None]] = {}  # as ordered sets
        self.averages: list[tuple[Node, Node]] = []
        self._draft, self._left_out = editor, left_out
        self._by_node = {layer.node: layer for layer in layers}
        self._by_output = {layer.output: layer for layer in layers}
        self._shares_with: dict[Node, Node] = {}
        self._depth: dict[Node, int] = {}
        for node in editor.graph.nodes:
            deepest = max((self._depth[source] for source in node.all_input_nodes), default=0)
            self._depth[node] = deepest + (node in self._by_node)
        # Backwards: whether a node's inputs are quantized depends on what happens to its output.
        for node in reversed(editor.graph.nodes):
            if node not in left_out:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        if node in self._by_node:
            self._quantize(self._by_node[node].input.get(), node)
        elif _role(node) == "add":
            self._quantize_skip_connection(node)
        elif _role(node):
            self._share_scale_across(node)

    def scale_owner(self, tensor: Node) -> Node:
        while tensor in self._shares_with:
            parent = self._shares_with[tensor]
            self._shares_with[tensor] = self._shares_with.get(parent, parent)  # keeps the chains short
            tensor = parent
        return tensor

    def _quantize(self, tensor: Node, consumer: Node) -> None:
        self.consumers.setdefault(tensor, {})[consumer] = None

    def _share_scale_across(self, node: Node) -> None:
        inputs = [source for source in node.all_input_nodes if _is_activation(self._draft, source)]
        outputs = self._quantized_forms(node)
        if not outputs or any(value_of(source).dtype != value_of(outputs[0]).dtype for source in inputs):
            return
        for source in inputs:
            self._quantize(source, node)
        if not commutes_with_rounding(node):
            self.averages += [(source, outputs[0]) for source in inputs]
            inputs = []
        owner, *others = dict.fromkeys(self.scale_owner(tensor) for tensor in (*outputs, *inputs))
        self._shares_with.update(dict.fromkeys(others, owner))

    def _quantized_forms(self, node: Node) -> list[Node]:
        """The quantized tensors that `node` is rearranged into; none if anything needs it as a float."""
        forms = []
        for user in value_users(node):
            if user in self.consumers.get(node, ()):
                forms.append(node)
            elif (only_rearranges(user) or _is_first_item(user)) and (further := self._quantized_forms(user)):
                forms += further
            else:
                return []
        return forms

    def _quantize_skip_connection(self, add: Node) -> None:
        """A layer fuses with an addition and the next Q only if the other summand is quantized."""
        summands = add.all_input_nodes
        if len(summands) != 2 or not all(_is_activation(self._draft, node) for node in summands):
            return
        if len({_layout(node) for node in summands}) != 1:
            return
        fusable = [(layer, node) for node in summands if (layer := self._layer_feeding_only(node))]
        if fusable:
            layer, main = max(fusable, key=lambda pair: self._depth[pair[1]])
            # A transformer normalises the sum in float, so a Q on its residual would only add noise.
            skip = summands[1 - summands.index(main)]
            is_fused = is_convolution(layer.node) or self._is_quantized_next(add)
            if is_fused and layer.node not in self._left_out and packet(skip) not in _MASKS:
                self._quantize(skip, add)

    def _layer_feeding_only(self, node: Node) -> Layer | None:
        while sole_user(node):
            if not only_rearranges(node):
                return self._by_output.get(node)
            node = node.all_input_nodes[0]
        return None

    def _is_quantized_next(self, node: Node) -> bool:
        return node in self.consumers or any(
            self._is_quantized_next(user)
            for user in value_users(node)
            if only_rearranges(user) or packet(user) in _ACTIVATION_FUNCTIONS
        )


def _role(node: Node) -> str | None:
    """The kinds of node, other than layers, whose inputs may be quantized."""
    op = packet(node)
    if op_name(node) in _POOLS or (node.target is aten.mean.dim and _averages_over_space(node)):
        return "pool"
    if op in _CONCATENATIONS and is_float(node):
        return "cat"
    return "add" if op is aten.add and is_float(node) else None


def commutes_with_rounding(node: Node) -> bool:
    return op_name(node) in _MAX_POOLS or packet(node) in _CONCATENATIONS


def _averages_over_space(mean: Node) -> bool:
    """Global average pooling, as written by hand or decomposed."""
    rank = value_of(mean.all_input_nodes[0]).dim()
    return bool(rank >= 4 and {dim % rank for dim in argument(mean, "dim") or ()} == set(range(2, rank)))


def _is_first_item(node: Node) -> bool:
    return node.target is operator.getitem and node.args[1:] == (0,)


def _is_activation(editor: ProgramEditor, node: Node) -> bool:
    return is_float(node) and not editor.is_constant(node)


def _layout(node: Node) -> tuple[object, ...]:
    """Equal for two summands unless one of them is cast or broadcast."""
    return value_of(node).dtype, *(isinstance(size, int) and size == 1 for size in value_of(node).shape)


def _weight_names(editor: ProgramEditor, layer: Layer) -> list[str]:
    """The weight's own name counts where a parent uses it without calling its module."""
    if not editor.is_constant(layer.weight.get()):
        return []
    names = (editor.state_name(node) for node in with_ancestors(layer.weight.get()))
    return [name for name in names if name and name.startswith("".join(module_paths(layer.node)[-1:]))]


def _exclusion_names(weights: dict[Node, list[str]]) -> dict[Node, str]:
    """A layer goes by its module, or by its weight where that module is the model or holds other layers."""
    parents = {path for node in weights for path in module_paths(node)[:-1] if path != module_paths(node)[-1]}
    names = {}
    for node, own in weights.items():
        module = "".join(module_paths(node)[-1:])
        names[node] = own[0] if own and (not module or module in parents) else module or node.name
    return names


def _tensor_names(editor: ProgramEditor, layers: list[Layer]) -> dict[Node, str]:
    """Names each tensor for its first consumer, so that shapes and exclusions do not change the name.

    Saved histograms are keyed by these names: changing them needs a new version of that format.
    """
    uses = [(layer.node, "input", [layer.input.get()]) for layer in layers]
    uses += [(node, kind, node.all_input_nodes) for node in editor.graph.nodes if (kind := _role(node))]
    names: dict[Node, str] = {}
    seen: Counter[str] = Counter()
    for consumer, kind, tensors in uses:
        name = f"{(module_paths(consumer) or ['model'])[-1]}:{kind}"
        seen[name] += 1
        if seen[name] > 1:
            name += f"#{seen[name]}"
        for index, tensor in enumerate(tensors):
            names.setdefault(tensor, name if len(tensors) == 1 else f"{name}[{index}]")
    return names
