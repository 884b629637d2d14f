"""Numbers that a model reads from tensors, as `x[i]` does with a 0-d `i`, stay tensors where they can.

An engine cannot turn a tensor into a number. The repairs have made arithmetic of such indices by now.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_pointwise, packet
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Refusal

READ = torch.ops.aten._local_scalar_dense.default
_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
_OTHERS = (operator.truediv, operator.pow, operator.and_, operator.or_)
_ON_TENSORS: dict[Any, Any] = {
    torch.sym_ite: torch.where,
    torch.sym_not: torch.logical_not,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
}


def _is_read(number: Any) -> bool:
    is_number = isinstance(number, Node) and type(number.meta.get("val")) in _DTYPES
    return is_number and (number.target is READ or any(map(_is_read, number.all_input_nodes)))


def as_tensor(graph: Lowering, before: Node, number: Any) -> Any:
    """A node with the number as a 0-d tensor. Anything but a computed number is returned unchanged."""
    dtype = _DTYPES.get(type(number.meta.get("val"))) if isinstance(number, Node) else None
    if dtype is None:
        return number
    if number.target is READ:
        return graph.emit(before, lambda x: x.reshape(()).to(dtype), number.args[0])
    if dtype == torch.int64 and not _is_read(number):
        return graph.emit(before, lambda size: torch.zeros((), dtype=dtype) + size, number)
    if number.target is torch.sym_float:
        return graph.emit(before, Tensor.float, as_tensor(graph, before, number.args[0]))
    if number.target in _ON_TENSORS:
        operands = (number_as_node(graph, before, each) for each in number.args)
        return graph.emit(before, _ON_TENSORS[number.target], *operands)
    if number.target in (*_COMPARISONS, *_ARITHMETIC, *_OTHERS):
        return graph.emit(before, number.target, *(as_tensor(graph, before, each) for each in number.args))
    raise Refusal(f"an engine cannot compute {number.name} from a number; compute it on tensors")


def number_as_node(graph: Lowering, before: Node, number: Any) -> Any:
    """`as_tensor`, which also makes a constant of a plain integer."""
    if isinstance(number, int):
        return graph.emit(before, torch.tensor, number)
    return as_tensor(graph, before, number)


def keep_numbers_in_tensors(graph: Lowering) -> None:
    for node in list(graph.gm.graph.nodes):
        if is_pointwise(node) and any(map(_is_read, node.args)) and graph.may_rewrite(node):
            with contextlib.suppress(Refusal, RuntimeError):  # the latter if the op takes only a number there
                operands = [as_tensor(graph, node, each) for each in node.args]
                graph.replace(
                    node, graph.emit(node, _call, packet(node), operands, node.kwargs, dtype_of(node))
                )


def _call(op: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Tensor:
    return op(*args, **kwargs).to(dtype)
