"""`associative_scan` with a user's pointwise combine, as the parallel scan in blocks that `cumprod` gets.

It becomes nodes and not layers, so that the combine's ops are repaired and checked like any others.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.marks import CONVERSION, Conversion, hold_back
from trtparity.graph.sizes import is_dynamic, size_range
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Refusal

aten = torch.ops.aten

State = Sequence[Tensor]

BLOCK = 4
_LONGEST_AXIS = 2**31 - 1
_EMULATED = Conversion(
    "emulated", "TensorRT's cumulative layer can only sum, so ordinary layers scan in parallel"
)


def is_user_scan(node: Node) -> bool:
    return node.target is associative_scan_op


def expand_user_scans(graph: Lowering) -> None:
    for node in filter(graph.may_rewrite, list(filter(is_user_scan, graph.gm.graph.nodes))):
        try:
            _expand(graph, node)
        except Refusal as refusal:
            hold_back(node, str(refusal))


def _expand(graph: Lowering, node: Any) -> None:
    holder, elements, captured = node.args
    body: GraphModule = operator.attrgetter(holder.target)(graph.gm)

    def scan(elements: State, captured: Sequence[Any]) -> State:
        def combine(earlier: State, later: State) -> State:
            return body.forward(*earlier, *later, *captured)

        return _scan_in_blocks(combine, elements, list(_counts_of_blocks(elements[0].shape[0])))

    with graph.collecting(node) as added:
        results = graph.emit(node, scan, elements, captured)
    for each in added:
        each.meta[CONVERSION] = _EMULATED
    graph.replace(node, results)
    if not holder.users:
        graph.gm.graph.erase_node(holder)
        graph.gm.delete_all_unused_submodules()


def _counts_of_blocks(length: Any) -> Iterator[Any]:
    """For each level of the scan, down to 1. A dynamic length has the levels of its maximum."""
    most = size_range(length)[1]
    # A count that is 1 for the example would be taken for 1 at every length, so a dynamic one has a spare.
    span, spare = BLOCK, int(is_dynamic(length))
    while (_LONGEST_AXIS if most is None else most) > span - spare * span // BLOCK:
        yield (length - 1) // span + 1 + spare
        span *= BLOCK
    yield 1


def _scan_in_blocks(combine: Callable[[State, State], State], state: State, counts: Sequence[Any]) -> State:
    """Scans within each block, then scans the blocks' totals likewise, and hands each block what precedes it.

    A combine has no known identity, so the last block is filled up with the last element, and the first
    block keeps its own values.
    """
    (count, *fewer), length, device = counts, state[0].shape[0], state[0].device
    if statically_known_true(length == 0):
        return [x.clone() for x in state]
    width = BLOCK if is_dynamic(length) else min(BLOCK, length)
    blocks = torch.arange(count, device=device)

    def column(at: int) -> State:
        if not is_dynamic(length) and (count - 1) * width + at < length:
            return [x[at::width] for x in state]
        places = (blocks * width + at).clamp(max=length - 1)
        return [x.index_select(0, places) for x in state]

    columns = list(itertools.accumulate(map(column, range(width)), torch.vmap(combine)))
    state = [torch.cat([x.unsqueeze(1) for x in parts], 1) for parts in zip(*columns, strict=True)]
    if fewer:
        totals = _scan_in_blocks(combine, columns[-1], fewer)
        before = [x.index_select(0, (blocks - 1).clamp(min=0)) for x in totals]
        state = [
            torch.where((blocks > 0)[(..., *[None] * (own.dim() - 1))], carried, own)
            for carried, own in zip(
                torch.vmap(torch.vmap(combine, (None, 0)))(before, state), state, strict=True
            )
        ]
    state = [x.reshape([count * width, *x.shape[2:]]) for x in state]
    if is_dynamic(length):  # a slice would compare the length with the count
        return [x.index_select(0, torch.arange(length, device=device)) for x in state]
    return [x[:length] for x in state]
