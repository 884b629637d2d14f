"""Block formats on activations that `prepare` has not seen, and so arrive as arithmetic on bits.

Torch-TensorRT fails on parts of it, so all of it stays in PyTorch, with the way out as its reason.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from trtparity.graph.marks import hold_back
from trtparity.graph.nodes import dtype_of
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import has_frontend

_REASON = (
    "it is part of a block format's bit arithmetic, which TensorRT cannot do; "
    "for torchao's MX and NVFP4 and FBGEMM's MX4, compile trtparity.prepare(model) instead"
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def reinterprets_bits(node: Node) -> bool:
    return node.target is torch.ops.aten.view.dtype


def _carries_bits(node: Node) -> bool:
    return dtype_of(node) not in (None, *_FLOATS)


def _joined_by_bits(graph: Lowering, start: Node) -> set[Node]:
    region, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        is_run_time = node.op == "call_function" and not graph.constants.is_known(node)
        if is_run_time and node not in region and not has_frontend(node):
            region.add(node)
            waiting += filter(_carries_bits, node.all_input_nodes)
            waiting += node.users if _carries_bits(node) else ()
    return region


def _is_block_format(region: set[Node]) -> bool:
    dtypes = set(map(dtype_of, region))
    shifts = any("shift" in str(node.target) for node in region)
    return torch.float8_e8m0fnu in dtypes or (shifts and bool(dtypes & {torch.uint8, torch.int8}))


def hold_back_bit_arithmetic(graph: Lowering) -> None:
    region: set[Node] = set()
    for start in filter(reinterprets_bits, graph.gm.graph.nodes):
        if start not in region:
            region |= _joined_by_bits(graph, start)
    if _is_block_format(region):
        for node in region:
            hold_back(node, _REASON)
