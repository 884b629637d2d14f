"""Attention for which the builder has no single kernel, so that its scores go through memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.nodes import dtype_of, value_of
from trtparity.graph.sizes import example_of, usual_count
from trtparity.report import Kernel, text

_WIDEST_FUSED_HEAD = 256
_LEAST_EXCESS = 10**6


def unfused_attention_warnings(lowered: Sequence[Node], kernels: Sequence[Kernel]) -> list[str]:
    """One for each way out, where the scores at least double what the attention moves."""
    of_node: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        for name in kernel.nodes:
            of_node.setdefault(name, []).append(kernel)
    found: dict[str, list[tuple[Node, int, int]]] = {}
    for node in (each for each in lowered if layer_kind(each) == "attention"):
        own = of_node.get(node.name, [])
        moved, floor = sum(each.bytes_moved or 0 for each in own), _floor(node)
        is_unfused = not any("mha" in each.name.lower() for each in own)
        if is_unfused and moved > 2 * floor and moved - floor > _LEAST_EXCESS:
            found.setdefault(_way_out(node), []).append((node, moved, floor))
    return [_warning(way_out, *zip(*members, strict=True)) for way_out, members in found.items()]


def _floor(node: Node) -> int:
    """The bytes of its query, key, value and result."""
    result = pytree.tree_leaves(node.meta["val"])[0]
    written = torch.Size(example_of(size) or 1 for size in result.shape).numel() * result.itemsize
    return int(written + sum(usual_count(each) * value_of(each).itemsize for each in factors(node)))


def _way_out(node: Node) -> str:
    query = factors(node)[0]
    if dtype_of(query) == torch.float32:
        return "the builder fuses it only in fp16 or bf16, so give the query, key, value and mask that type"
    if (example_of(value_of(query).shape[-1]) or 0) > _WIDEST_FUSED_HEAD:
        return f"the builder fuses only heads up to {_WIDEST_FUSED_HEAD} wide; narrow them, or tile the input"
    return "the builder has no kernel for these sizes on this GPU; shorter inputs cost quadratically less"


def _warning(way_out: str, nodes: Sequence[Node], moved: Sequence[int], floors: Sequence[int]) -> str:
    subject = f'{text.counted(len(nodes), "attention")}, first "{nodes[0].name}",'
    cost = f"{text.size(sum(moved))}, {sum(moved) / sum(floors):.1f} times its operands and result"
    return f"{subject} did not fuse into one kernel, and moves {cost}: {way_out}"
