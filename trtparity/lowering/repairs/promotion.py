"""Spells out PyTorch's type promotion where the host's ops read integers that came from ours.

The host's converters compute in their operand's type, so `counts / 3` would divide as integers. Its own
cumsum hides that by returning floats.
"""

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from trtparity.graph.nodes import value_of
from trtparity.graph.rewriting import Rewriter
from trtparity.lowering.replacing import is_ours

aten = torch.ops.aten
_JOINING = (aten.cat.default,)
_WITH_A_CONDITION = (aten.where.self,)
_ROUNDINGS = (aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default)
_SELECTING = (aten.relu.default, aten.clamp.default, aten.max_pool2d.default, aten.max_pool3d.default)
_OPERAND_TYPES = {
    **dict.fromkeys((aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not), torch.bool),
    **dict.fromkeys((aten.isinf, aten.isnan), torch.float32),
}


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _is_whole(node: Node) -> bool:
    dtype = _dtype(node)
    return dtype is None or not (dtype.is_floating_point or dtype.is_complex)


def _operands(node: Node) -> list[Any]:
    if node.target in _JOINING:
        return list(node.args[0])  # type: ignore[arg-type]
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or node.target is aten.clone.default:
        return []
    given = node.args[node.target in _WITH_A_CONDITION :]
    return [each for each in given if isinstance(each, Node | int | float)]


def _computing_dtype(node: Node, operands: list[Any]) -> torch.dtype | None:
    """The type that eager casts the operands to, or a wider one where the host has no such arithmetic."""
    result, packet = _dtype(node), getattr(node.target, "overloadpacket", None)
    if packet in _OPERAND_TYPES:
        return _OPERAND_TYPES[packet]
    if result != torch.bool or len(operands) != 2:
        return result
    common = torch.result_type(*map_arg(operands, value_of)) if all(map(_has_type, operands)) else None
    return torch.int32 if common in (torch.int8, torch.uint8, torch.int16, torch.uint16) else common


def _has_type(operand: Any) -> bool:
    return not isinstance(operand, Node) or _dtype(operand) is not None


def _cast_operands(graph: Rewriter, node: Node, operands: list[Node], dtype: torch.dtype) -> None:
    casts = {each: graph.emit(node, torch.Tensor.to, each, dtype) for each in operands}
    first = int(node.target in _WITH_A_CONDITION)
    node.args = (*node.args[:first], *map_arg(node.args[first:], lambda each: casts.get(each, each)))


def _is_beyond_int32(operand: Any) -> bool:
    return isinstance(operand, int) and not -(2**31) <= operand < 2**31


def _with_int64_numbers(node: Any, *args: Any) -> Any:
    """The host makes int32 of every number."""
    device = value_of(node).device
    tensors = [torch.tensor(each, device=device) if _is_beyond_int32(each) else each for each in args]
    return node.target.overloadpacket(*tensors, **node.kwargs)


def _where_in_int64(condition: torch.Tensor, then: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    """The host selects integers in int32."""
    return otherwise.long() + (then.long() - otherwise.long()) * condition.long()


def _rewritten(graph: Rewriter, node: Node) -> Node | None:
    """For what the host gets wrong even with the right types."""
    dtype = _dtype(node)
    if node.target in _ROUNDINGS:  # they change no integer, and TensorRT's take none
        return graph.emit(node, torch.add, node.args[0], 0)
    if node.target is aten.where.self and dtype == torch.int64:
        return graph.emit(node, _where_in_int64, *node.args)
    if node.target in _SELECTING and dtype == torch.int8:
        floats = graph.emit(node, torch.Tensor.float, node.args[0])
        selected = graph.call(node, node.target, floats, *node.args[1:], **node.kwargs)
        return graph.emit(node, torch.Tensor.to, selected, dtype)
    if dtype in (torch.int64, torch.bool) and any(map(_is_beyond_int32, _operands(node))):
        return graph.emit(node, functools.partial(_with_int64_numbers, node), *node.args)
    return None


def promote_integers(graph: Rewriter) -> None:
    for node in readers_of_our_integers(graph.gm):
        if not _operands(node) and node.target not in _SELECTING:
            continue
        operands = _operands(node)
        dtype = _computing_dtype(node, operands)
        if (result := _rewritten(graph, node)) is not None:
            graph.replace(node, result)
        elif dtype is not None and not dtype.is_complex:
            tensors = [each for each in operands if isinstance(each, Node) and _dtype(each)]
            _cast_operands(graph, node, list(filter(_is_whole, tensors)), dtype)


def readers_of_our_integers(gm: GraphModule) -> list[Node]:
    """The host's nodes that read integers or booleans made from the results of our ops."""
    integers: set[Node] = set()
    readers = []
    for node in gm.graph.nodes:
        if is_ours(node):
            integers |= {node} if _is_whole(node) else set()
        elif node.op == "call_function" and any(each in integers for each in node.all_input_nodes):
            readers += (
                [node] if any(each in integers and _dtype(each) for each in node.all_input_nodes) else []
            )
            integers |= {node} if _is_whole(node) else set()
    return readers
