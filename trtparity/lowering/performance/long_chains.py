"""Keeps a long pointwise chain out of the kernel of a reduction or a gather, which would take hours to build.

There the builder walks every path through the chain, and a step that reads a result twice doubles them.
A scan of one element changes no value, and nothing fuses across it.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.graph.layers import factors
from trtparity.graph.nodes import dtype_of, is_pointwise, is_step_function, maker_of, packet, schema
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, QUANTIZE

aten = torch.ops.aten

_MOST_PATHS = 10_000
"""A path takes the builder about 3 microseconds, and converters add some that the graph does not show."""
_PATHS_IN_A_ROUNDING = 4
_FUSED_COPIES = (
    *(aten._to_copy, aten.cat, aten.split, aten.split_with_sizes),
    *(aten.flip, aten.roll, aten.repeat, aten.constant_pad_nd),
)
_SCANNED = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)


def may_walk_a_chain(node: Node) -> bool:
    """Any op that is not a step of one, but for matmuls and convolutions, which are known not to."""
    is_an_op = schema(node) and any(map(dtype_of, node.all_input_nodes))
    return bool(is_an_op) and not _fuses(node) and not factors(node) and packet(node) is not aten.cumsum


def _fuses(node: Node) -> bool:
    op = maker_of(node)
    return is_pointwise(op) or op.target in (*VIEWS, QUANTIZE, DEQUANTIZE) or packet(op) in _FUSED_COPIES


def end_kernels_at_long_chains(graph: Lowering) -> None:
    nodes = [each for each in graph.gm.graph.nodes if not graph.constants.is_known(each)]
    steps = {node: _paths_from_operands(node) for node in nodes if _fuses(node)}
    before, after = Counter[Node](), Counter[Node]()
    for node, operands in steps.items():
        before[node] = 1 + sum(count * before[each] for each, count in operands.items())
    for node, operands in reversed(steps.items()):
        for each, count in operands.items():
            after[each] += count * (1 + after[node])
    for node in (each for each in nodes if dtype_of(each) in _SCANNED):
        if before[node] > _MOST_PATHS:
            _end_the_kernel(graph, node, list(filter(may_walk_a_chain, node.users)))
        elif after[node] > _MOST_PATHS and may_walk_a_chain(maker_of(node)):
            _end_the_kernel(graph, node, [each for each in node.users if each in steps])


def _paths_from_operands(node: Node) -> Counter[Node]:
    paths, each_read = Counter[Node](), _PATHS_IN_A_ROUNDING if is_step_function(node) else 1
    map_arg((node.args, node.kwargs), lambda each: paths.update({each: each_read}))
    return paths


def _end_the_kernel(graph: Lowering, node: Node, readers: list[Node]) -> None:
    if readers := sorted(filter(graph.converts, readers)):
        scanned = graph.emit(readers[0], _scanned, node)
        for reader in readers:
            reader.replace_input_with(node, scanned)


def _scanned(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).cumsum(-1).squeeze(-1).to(x.dtype)
