"""Which DQ layers the builder will fuse into one kernel, and whether it has that kernel.

The builder looks from a matmul or convolution back through views, pooling and multiplications. If it finds
a DQ behind both operands it insists on a narrow kernel, and refuses the network where there is none.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.constants import Constants
from trtparity.graph.layers import factors, is_convolution, is_transposed_convolution
from trtparity.graph.marks import RECIPE
from trtparity.graph.nodes import value_of
from trtparity.graph.views import VIEWS
from trtparity.quant import DEQUANTIZE, ROUND_TO_BLOCKS
from trtparity.quant.blocks import blocked_axes

aten = torch.ops.aten

NVFP4 = ("fp4", 16)
NO_INT8_KERNEL = "this TensorRT has no convolution that reads INT8"

_SEEN_THROUGH = {*VIEWS, operator.getitem}
_SEEN_THROUGH_PACKETS = {
    *(aten._to_copy, aten.cat, aten.constant_pad_nd, aten.div, aten.flip, aten.mul, aten.neg, aten.repeat),
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d),
    *(aten.pixel_shuffle, aten.pixel_unshuffle, aten.split, aten.split_with_sizes, aten.native_dropout),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad1d, aten.replication_pad2d),
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
}


class Operand(NamedTuple):
    """What the builder sees in a DQ."""

    element: str
    block: int
    """The elements to a scale; 0 where there is one scale, or one per channel."""
    constant: bool


class Consumer(NamedTuple):
    """A layer that a DQ feeds, and the DQs behind its other operands."""

    convolution: bool
    transposed: bool
    others: frozenset[Operand]


def is_seen_through(node: Node) -> bool:
    return (
        node.target in _SEEN_THROUGH or getattr(node.target, "overloadpacket", None) in _SEEN_THROUGH_PACKETS
    )


def ops_ahead(node: Node) -> set[Any]:
    """The ops that the builder would move a DQ across, as their packets."""
    seen: set[Node] = set()
    waiting = list(filter(is_seen_through, node.users))
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            waiting.extend(filter(is_seen_through, each.users))
    return {getattr(each.target, "overloadpacket", each.target) for each in seen}


def operand_of(constants: Constants, node: Any, element: str) -> Operand:
    """For a dequantize or a `round_to_blocks`."""
    if node.target is ROUND_TO_BLOCKS:
        return Operand(element, node.args[3], constant=False)
    data, scale = value_of(node).shape, value_of(node.args[1]).shape
    blocks = [data[axis] // scale[axis] for axis in blocked_axes(data, scale)]
    return Operand(element, int(blocks[0]) if blocks else 0, constants.is_known(node.args[0]))


def native_operands(constants: Constants, nodes: Iterable[Node]) -> dict[Node, Operand]:
    """The nodes whose recipe is a DQ layer with their scale."""
    recipes = (
        (node, node.meta.get(RECIPE)) for node in nodes if node.target in (DEQUANTIZE, ROUND_TO_BLOCKS)
    )
    return {
        node: operand_of(constants, node, recipe.element)
        for node, recipe in recipes
        if recipe and recipe.scaling == "layer" and not recipe.fenced
    }


def operands_behind(nodes: Iterable[Node], native: Mapping[Node, Operand]) -> dict[Node, frozenset[Operand]]:
    """For each node, the native DQs that the builder finds when it looks back from there."""
    behind = {node: frozenset([operand]) for node, operand in native.items()}
    for node in filter(is_seen_through, nodes):
        behind[node] = frozenset().union(*(behind.get(each, ()) for each in node.all_input_nodes))
    return behind


def consumers(nodes: Iterable[Node], native: Mapping[Node, Operand]) -> dict[Node, set[Consumer]]:
    """For each native DQ, the kinds of layer that it feeds. One pass each way keeps this linear."""
    nodes = list(nodes)
    behind = operands_behind(nodes, native)
    ahead: dict[Node, set[Consumer]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        multiplied = factors(node)
        for position, operand in enumerate(multiplied):
            others = frozenset().union(
                *(behind.get(each, ()) for i, each in enumerate(multiplied) if i != position)
            )
            ahead[operand].add(Consumer(is_convolution(node), is_transposed_convolution(node), others))
        if is_seen_through(node):
            for each in node.all_input_nodes:
                ahead[each] |= ahead[node]
    return {node: ahead[node] for node in native}


def missing_kernel(operand: Operand, fed: Iterable[Consumer]) -> str | None:
    """Why `operand` must not stay a DQ. Of a weight and an activation, the activation gives way."""
    for consumer in sorted(fed, key=lambda each: (each.convolution, sorted(each.others))):
        for other in sorted(consumer.others):
            if operand.constant and not other.constant:
                continue
            if {(each.element, each.block) for each in (operand, other)} == {NVFP4}:
                continue
            name = operand.element.upper()
            if (
                other.element != operand.element
                or name not in ("INT8", "FP8")
                or operand.block
                or other.block
            ):
                blocks = " in blocks" if other.block else ""
                return f"TensorRT has no kernel for {name} against {other.element.upper()}{blocks}"
            is_plain_convolution = consumer.convolution and not consumer.transposed
            if is_plain_convolution and not capabilities.has(f"{operand.element}_convolution"):
                return no_convolution(name)
    return None


def no_convolution(name: str) -> str:
    return f"this TensorRT builds no convolution on {name} activations (RTX 1.7 does; see docs/limits.md)"
