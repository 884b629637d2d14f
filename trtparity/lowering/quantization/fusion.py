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

from trtparity._host import capabilities
from trtparity.graph.layers import is_convolution, operands
from trtparity.graph.views import VIEWS

aten = torch.ops.aten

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
    in_blocks: bool
    constant: bool


class Meeting(NamedTuple):
    """A layer that a DQ feeds, and the DQs behind its other operands."""

    convolution: bool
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


def meetings(nodes: Iterable[Node], native: Mapping[Node, Operand]) -> dict[Node, set[Meeting]]:
    """For each native DQ, the kinds of layer that it feeds. One pass each way keeps this linear."""
    nodes = list(nodes)
    behind: dict[Node, frozenset[Operand]] = {node: frozenset([operand]) for node, operand in native.items()}
    for node in filter(is_seen_through, nodes):
        behind[node] = frozenset().union(*(behind.get(each, ()) for each in node.all_input_nodes))
    ahead: dict[Node, set[Meeting]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        multiplied = operands(node)
        for position, operand in enumerate(multiplied):
            others = frozenset().union(
                *(behind.get(each, ()) for i, each in enumerate(multiplied) if i != position)
            )
            ahead[operand].add(Meeting(is_convolution(node), others))
        if is_seen_through(node):
            for each in node.all_input_nodes:
                ahead[each] |= ahead[node]
    return {node: ahead[node] for node in native}


def missing_kernel(operand: Operand, met: Iterable[Meeting]) -> str | None:
    """Why `operand` must not stay a DQ. Of a weight and an activation, the activation gives way."""
    for meeting in sorted(met, key=lambda each: (each.convolution, sorted(each.others))):
        for other in sorted(meeting.others):
            if operand.constant and not other.constant:
                continue
            name = operand.element.upper()
            if (
                other.element != operand.element
                or name not in ("INT8", "FP8")
                or operand.in_blocks
                or other.in_blocks
            ):
                blocks = " in blocks" if other.in_blocks else ""
                return f"TensorRT has no kernel for {name} against {other.element.upper()}{blocks}"
            if meeting.convolution and not capabilities.has(f"{operand.element}_convolution"):
                return no_convolution(name)
    return None


def no_convolution(name: str) -> str:
    return f"this TensorRT builds no convolution on {name} activations (RTX 1.7 does); weights stay narrow"
