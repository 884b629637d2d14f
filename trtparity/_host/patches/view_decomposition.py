"""Keeps eager's memory layout in front of a model's own `as_strided`, whose strides are written for it.

Torch-TensorRT decomposes each `view` into a copy, and some other ops into results with other strides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from trtparity._host.call.windows import UNFOLDS, windows_by_strides
from trtparity._host.patches.decomposition_table import decomposing_through
from trtparity.graph.calls import calls_of, graph_modules, retarget
from trtparity.graph.layout import example_order, sharing_memory, traced_value
from trtparity.graph.nodes import maker_of

aten = torch.ops.aten

_NAMES = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
STRIDED = (*_NAMES, *(getattr(torch, name) for name in _NAMES), *(getattr(aten, x).default for x in _NAMES))
"""As export and Dynamo spell them."""
_keeps_views = ContextVar("keeps_views", default=False)


def patch() -> AbstractContextManager[None]:
    def decompose_view(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if _keeps_views.get() else stock(*args, **kwargs)

    return decomposing_through(aten.view.default, decompose_view)


def keep_layouts(gm: GraphModule) -> None:
    """Call it right before the decompositions. Nodes change in place, since a signature may name them."""
    read = [node.args[0] for node in calls_of(gm, *STRIDED) if node.args]
    chains = [sharing_memory(node) for node in (*read, *(_crossing_bodies(gm) if read else ()))]
    views = {node for chain in chains for node in chain[:-1]}
    # At dynamic sizes, an `unfold` is decomposed into a copy too.
    retarget({node: windows_by_strides for node in views if node.target in UNFOLDS})
    for node in views:
        _wrap(node, _as_a_view)
    for node in {chain[-1] for chain in chains if not _has_a_body(maker_of(chain[-1]))}:
        value = traced_value(node)
        if torch.is_tensor(value) and (order := example_order(value)) is not None:
            _wrap(node, functools.partial(_in_order, order))
    for module in {chain[0].graph.owning_module for chain in chains}:
        module.recompile()


def _has_a_body(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def _crossing_bodies(gm: GraphModule) -> Iterator[Node]:
    """What enters or leaves a body, such as export makes of an `autocast` block. A chain ends there."""
    for module in graph_modules(gm):
        for node in module.graph.nodes:
            if _has_a_body(node) or (node.op == "output" and module is not gm):
                yield from node.all_input_nodes


def _wrap(node: Node, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    if node.op not in ("call_function", "call_method"):
        return
    target: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target

    def with_eagers_layout(*args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(target, *args, **kwargs))

    node.op, node.target = "call_function", with_eagers_layout


def _as_a_view(call: Callable[[], Any]) -> Any:
    token = _keeps_views.set(True)
    try:
        return call()
    finally:
        _keeps_views.reset(token)


def _in_order(order: list[int], call: Callable[[], Any]) -> Any:
    """No view, since PyTorch refuses a write through `as_strided` of one."""
    x = call()
    strides = [math.prod(x.shape[each] for each in order[order.index(axis) + 1 :]) for axis in range(x.dim())]
    return torch.ops.prims.copy_strided(x, strides)
