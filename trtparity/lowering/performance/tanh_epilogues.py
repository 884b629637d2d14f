"""Keeps a GELU that is spelt out with `tanh` in the kernel of the linear layer before it.

The builder multiplies matrices, and moves the reshape of the result past pointwise layers, but not past a
`tanh`. It makes an exception for the GELU's own pattern, which a repair's casts hide. So those steps run on
the matrix, and the reshape follows them. No value changes, since each step is pointwise.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_pointwise, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import needs_repair
from trtparity.quant import HALVES

aten = torch.ops.aten

TANH = aten.tanh.default


def flatten_tanh_epilogues(graph: Lowering) -> None:
    for layer in graph.nodes(aten.linear.default):
        shape = list(value_of(layer).shape)
        if dtype_of(layer) not in HALVES or len(shape) < 3 or is_dynamic(*shape) or 0 in shape:
            continue
        steps = _pointwise_steps_after(layer)
        if any(each.target is TANH for each in steps) and any(map(needs_repair, steps)):
            _run_on_rows(graph, layer, steps, shape)


def _pointwise_steps_after(layer: Node) -> list[Node]:
    """Those that read no other tensor, in the graph's order."""
    found = [layer]
    for node in found:
        readers = (each for each in node.users if each not in found and _takes_any_rank(each))
        found += [each for each in readers if set(each.all_input_nodes) <= set(found)]
    return sorted(found[1:])


def _takes_any_rank(node: Node) -> bool:
    return is_pointwise(node) and dtype_of(node) is not None and "memory_format" not in node.kwargs


def _run_on_rows(graph: Lowering, layer: Node, steps: list[Node], shape: list[int]) -> None:
    """The steps keep their nodes, so that `check` still compares each with the model's."""
    rows = graph.call(
        steps[0], aten.reshape.default, layer, [value_of(layer).numel() // shape[-1], shape[-1]]
    )
    for step in steps:
        step.replace_input_with(layer, rows)
        graph.infer_value(step)
        if outside := [each for each in step.users if each not in steps]:
            restored = graph.call(step.next, aten.reshape.default, step, shape)
            for user in outside:
                user.replace_input_with(step, restored)
