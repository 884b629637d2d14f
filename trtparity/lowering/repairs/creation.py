"""Ops that make a tensor from numbers: `arange`, `full`, `empty` and the random ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, value_of
from trtparity.lowering.repairs.operands import is_beyond_int32
from trtparity.lowering.repairs.shared import refuse_random_numbers
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten


def _mixes_types_in_a_range(node: Node) -> bool:
    start, end, *step = (each.meta["val"] if isinstance(each, Node) else each for each in node.args)
    are_plain = all(type(each) is int for each in (start, *step)) and not isinstance(end, torch.SymFloat)
    return bool(node.all_input_nodes) and (not are_plain or dtype_of(node) in HALVES)


@node_repair(aten.arange.start_step, when=_mixes_types_in_a_range)
def arange_from_zero(node: Node, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    """Torch-TensorRT computes a dynamic `arange` in one type, which may not hold its step or length."""
    wanted = value_of(node)
    return (torch.arange(wanted.shape[0], device=wanted.device) * step + start).to(wanted.dtype)


def _fills_through_int32(node: Node) -> bool:
    sizes: Any = node.args[0]
    is_computed = any(isinstance(each, Node) for each in sizes)
    return isinstance(node.args[1], Node) or (is_computed and is_beyond_int32(node.args[1]))


@node_repair(aten.full.default, when=_fills_through_int32)
def full_as_expand(node: Node, sizes: list[Any], value: Any, **_: Any) -> Tensor:
    """Torch-TensorRT's `full` takes no dynamic size as its value, and no int64 with a dynamic shape."""
    zero = torch.zeros([1] * len(sizes), dtype=torch.int64, device=value_of(node).device)
    return (zero + value).to(dtype_of(node)).expand(sizes)


@node_repair(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, scope="unconverted")
def empty_as_zeros(node: Node, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT converts `empty` only with a static shape and no `device` argument."""
    wanted = value_of(node)
    return torch.zeros(wanted.shape, dtype=wanted.dtype, device=wanted.device)


node_repair(aten.rand, aten.randn, aten.randperm)(refuse_random_numbers)
