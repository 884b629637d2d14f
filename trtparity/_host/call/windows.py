"""Respells an `unfold` that is written through. PyTorch's decompositions zero what no window covers."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.calls import calls_of, retarget
from trtparity.graph.constants import written_nodes
from trtparity.graph.layout import traced_value

UNFOLDS = (torch.ops.aten.unfold.default, "unfold", Tensor.unfold)


def written_unfolds(gm: GraphModule) -> list[Node]:
    """Of a graph from export, or from Dynamo, where a write raises the version of each view's fake tensor."""
    unfolds = calls_of(gm, *UNFOLDS)
    written = {node for graph in {each.graph for each in unfolds} for node in written_nodes(graph.nodes)}
    return [node for node in unfolds if node in written or getattr(traced_value(node), "_version", None)]


def respell_written_unfolds(gm: GraphModule) -> None:
    retarget(dict.fromkeys(written_unfolds(gm), _windows))


def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.dim() or size > step:  # PyTorch refuses a write to windows that overlap
        return x.unfold(dimension, size, step)
    axis = dimension % x.dim()
    count = (x.shape[axis] - size) // step + 1
    if size == step or statically_known_true(count * step <= x.shape[axis]):
        steps = x.narrow(axis, 0, count * step).unflatten(axis, (count, step))
        return steps.narrow(axis + 1, 0, size).movedim(axis + 1, -1)
    return windows_by_strides(x, axis, size, step)


def windows_by_strides(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.unfold(dimension, size, step)
    axis = dimension % x.dim()
    sizes, strides = [*x.shape, size], [*x.stride(), x.stride(axis)]
    sizes[axis], strides[axis] = (sizes[axis] - size) // step + 1, step * strides[axis]
    return x.as_strided(sizes, strides)
