"""Repairs that ops of several families need. Each family registers them for its own ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import argument, dtype_of, is_stored, packet, value_of
from trtparity.graph.sizes import example_of, is_dynamic
from trtparity.graph.views import users_behind_views
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import HALVES
from trtparity.registry import Function, Refusal, node_repair

aten = torch.ops.aten

MOST_PAIRS = 2**28
"""How many pairs of elements one comparison may have. The builder need not fuse it with its reduction."""
_FORMULAS: dict[Any, Callable[..., Any]] = {}


def formula(*ops: Any) -> Callable[[Function], Function]:
    """Registers PyTorch code for ops that have no converter. It gets 16-bit floats as float32."""

    def register(function: Function) -> Function:
        _FORMULAS.update(dict.fromkeys(ops, function))
        node_repair(*ops, scope="unconverted")(decompose_op)
        return function

    return register


def use_pytorchs_decomposition(*ops: Any) -> None:
    """As the formula of each op."""
    for op in ops:
        formula(op)(torch._decomp.decomposition_table[op])


def decompose_op(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT has no converter for this op, but converts the ops that it decomposes into."""
    args = pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype in HALVES else x, args)
    result = _FORMULAS[node.target](*args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(node.meta["val"].dtype)
    return [each.to(wanted.dtype) for each, wanted in zip(result, node.meta["val"], strict=True)]


def has_a_0d_operand(node: Node) -> bool:
    return any(getattr(each.meta["val"], "ndim", 1) == 0 for each in node.all_input_nodes)


def unsqueeze_0d_operands(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Eager works along an axis of a 0-d tensor, and TensorRT's layers do not."""
    op: Any = node.target
    result = op(*pytree.tree_map_only(Tensor, lambda x: x if x.dim() else x[None], args), **kwargs)
    return pytree.tree_map(lambda x, wanted: x.reshape(wanted.shape), result, node.meta["val"])


def takes_bools(node: Node) -> bool:
    return dtype_of(node.args[0]) == torch.bool


def cast_bools_to_float(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT cannot reduce or sort bools."""
    op: Any = node.target
    result = op(x.float(), *args, **kwargs)
    return (result[0].bool(), result[1]) if isinstance(result, tuple) else result.to(dtype_of(node))


def takes_int32(node: Node) -> bool:
    return dtype_of(node.args[0]) == torch.int32


def compute_in_int64(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT computes this op on int32 in float32, which is exact only up to 2**24."""
    result = packet(node)(x.long(), *args, **{key: each for key, each in kwargs.items() if key != "dtype"})
    return (result[0].int(), result[1]) if isinstance(result, tuple) else result.to(dtype_of(node))


def writes_more_than_its_axis_holds(node: Node) -> bool:
    """Of a `scatter` or an `index_copy`, at the example's sizes. Its index then names a place twice."""
    x, index, dim = value_of(node.args[0]), value_of(node.args[2]), argument(node, "dim")
    if not x.dim() or index.dim() not in (1, x.dim()):
        return False
    size, count = example_of(x.shape[dim]), example_of(index.shape[dim if index.dim() > 1 else 0])
    return size is not None and count is not None and count > size > 0


def writes_an_int8_constant(node: Node) -> bool:
    has_constant = any(is_stored(each) and dtype_of(each) == torch.int8 for each in node.all_input_nodes)
    return dtype_of(node) == torch.int8 and (packet(node) is aten.constant_pad_nd or has_constant)


def write_int8_in_int32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT takes an int8 constant only in front of a dequantize layer."""
    args = pytree.tree_map_only(Tensor, lambda x: x.int() if x.dtype == torch.int8 else x, args)
    op: Any = node.target
    return op(*args, **kwargs).to(torch.int8)


def _is_a_constant_of_lower_rank(operand: Any, node: Node) -> bool:
    return (
        dtype_of(operand) is not None
        and is_stored(operand)
        and 0 < value_of(operand).dim() < value_of(node).dim()
    )


def is_split_after_a_bias(node: Node) -> bool:
    addends = node.args[:1] if packet(node) is aten.addmm else node.args[:2]
    has_bias = any(_is_a_constant_of_lower_rank(each, node) for each in addends)
    cuts = (aten.split, aten.split_with_sizes, aten.slice, aten.select)
    return (
        has_bias
        and not is_dynamic(*value_of(node).shape)
        and any(packet(each) in cuts for each in users_behind_views(node))
    )


def unsqueeze_bias(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT expands a bias of lower rank, and the builder fails if the sum is then split."""
    op: Any = node.target
    rank = value_of(node).dim()
    return op(*(x[(None,) * (rank - x.dim())] if is_constant(x) else x for x in args), **kwargs)


def refuse_random_numbers(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("an engine draws no random numbers at run time; call .eval(), or pass them as an input")
