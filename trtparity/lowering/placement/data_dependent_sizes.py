"""The nodes whose sizes depend on data, where no engine can work them out.

An engine's input needs a range of sizes, which starts at 1. Torch-TensorRT makes one up.
"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtparity._host import releases
from trtparity.graph.marks import hold_back
from trtparity.graph.sizes import least_size, size_range
from trtparity.lowering.rewriter.context import Lowering

_REASON = (
    "a size depends on data; use torch.where or output_size, "
    "or bound the size with torch._check(n >= 1) and torch._check(n <= N)"
)


def _unbounded_symbols(node: Node) -> set[object]:
    value = node.meta.get("val")
    sizes = [value] if isinstance(value, torch.SymInt) else getattr(value, "shape", ())
    sizes = (each for each in sizes if isinstance(each, torch.SymInt))
    return {each for size in sizes for each in free_unbacked_symbols(size) if not _is_bounded(size)}


def _is_bounded(size: int | torch.SymInt) -> bool:
    """By `torch._check`. A minimum of 2 does not count: ops such as `nms` declare it, yet may give 0."""
    return least_size(size, 0) >= 1 and size_range(size)[1] is not None


def has_a_data_dependent_size(node: Node) -> bool:
    return bool(_unbounded_symbols(node))


def hold_back_data_dependent_sizes(graph: Lowering) -> None:
    seen: set[object] = set()
    from_pytorch: set[object] = set()
    for node in (each for each in graph.gm.graph.nodes if each.op == "call_function"):
        sizes = set().union(*map(_unbounded_symbols, (node, *node.all_input_nodes)))
        converts = graph.converts(node)
        # Standard TensorRT computes such a size itself, as that of `nonzero`.
        if releases.is_rtx() or not converts:
            from_pytorch |= sizes - seen
        seen |= sizes
        if converts and sizes & from_pytorch:
            hold_back(node, _REASON)
