"""`silu` and `rsqrt`, which Torch-TensorRT would decompose before `check` has seen them.

Their parts round otherwise than they do. With the two whole, a language model's graph gives eager's very
bits, so `check` needs no reruns to tell that the export is right, and judges each as the op that it is.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from trtparity import registry
from trtparity.graph.nodes import dtype_of, packet
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


def _silu(call: Any, x: Node) -> Any:
    """In fp16, the sigmoid would underflow long before its product with `x` does."""
    if dtype_of(x) != torch.float16:
        return call(aten.mul.Tensor, x, call(aten.sigmoid.default, x))
    wide = _silu(call, call(aten._to_copy.default, x, dtype=torch.float32))
    return call(aten._to_copy.default, wide, dtype=torch.float16)


def _rsqrt(call: Any, x: Node) -> Any:
    return call(aten.div.Tensor, 1, call(aten.sqrt.default, x))


DECOMPOSED_LATE: dict[Any, Any] = {aten.silu.default: _silu, aten.rsqrt.default: _rsqrt}


def decompose_late(graph: Lowering, *, before_repairs: bool = False) -> None:
    """An op that the user has a converter or a repair for is left to that."""
    for node in filter(graph.may_rewrite, graph.nodes(*DECOMPOSED_LATE)):
        has_repair = any(registry.repairs.get(str(op)) for op in (node.target, packet(node)))
        if node.target not in registry.converters and not (before_repairs and has_repair):
            call = functools.partial(graph.call, node)
            graph.replace(node, DECOMPOSED_LATE[node.target](call, *node.args))
