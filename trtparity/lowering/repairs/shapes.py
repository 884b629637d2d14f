"""Tensors with fewer axes than TensorRT's layers need, and results that are not known until a run."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import argument, dtype_of, packet, schema, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.graph.views import users_behind_views
from trtparity.lowering.repairs.operands import POINTWISE, is_stored
from trtparity.lowering.rewriter.editor import is_constant
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten


@node_repair(
    *(
        aten.sum,
        torch.ops.prims.sum,
        aten.prod,
        aten.mean,
        aten.amax,
        aten.amin,
        aten.max,
        aten.min,
        aten.any,
    ),
    *(aten.argmax, aten.argmin, aten.topk, aten.flip, aten.roll, aten.squeeze),
    *(aten.gather, aten.scatter, aten.index_select, aten.index_copy),
    when=lambda node: any(getattr(each.meta["val"], "ndim", 1) == 0 for each in node.all_input_nodes),
)
def give_0d_tensors_an_axis(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT has no layer that works along an axis of a 0-d tensor, as eager does."""
    op: Any = node.target
    result = op(*pytree.tree_map_only(Tensor, lambda x: x if x.dim() else x[None], args), **kwargs)
    return pytree.tree_map(lambda x, wanted: x.reshape(wanted.shape), result, node.meta["val"])


@node_repair(aten.sort.default, aten.topk.default, when=lambda node: value_of(node.args[0]).dim() == 1)
def sort_a_vector_as_a_row(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Any:
    """TensorRT's top-k layer needs two axes."""
    if packet(node) is aten.sort:
        values, indices = aten.sort.default(x[None], 1, argument(node, "descending"))
    else:
        values, indices = x[None].topk(argument(node, "k"), 1, argument(node, "largest"))
    return values[0], indices[0]


@node_repair(aten._softmax, when=lambda node: value_of(node).dim() < 2)
def take_the_softmax_of_a_row(node: Node, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """TensorRT's softmax layer needs two axes."""
    return aten._softmax(x.reshape(1, -1), 1, half_to_float).reshape(x.shape)


def _may_be_empty(node: Node) -> bool:
    """PyTorch takes a dynamic size for 2 or more, but an engine also takes 1, so `n - 1` can be 0."""
    sizes = value_of(node.args[0]).shape
    return not all(statically_known_true(size > 1) or statically_known_true(size == 1) for size in sizes)


@node_repair(aten.any, when=_may_be_empty)
def count_what_may_be_empty(node: Node, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Torch-TensorRT's `any` takes a maximum, and that of nothing is true."""
    counts = x.bool() if dim == [] else x.bool().sum(dim, keepdim)
    return counts.bool().to(value_of(node).dtype)


def _empty_operand(node: Node) -> int | None:
    """The position of an operand that has the shape of the result, if that is empty."""
    shape = getattr(node.meta["val"], "shape", ())
    if len(node.args) < 2 or not any(statically_known_true(size == 0) for size in shape):
        return None
    shapes = [str(value_of(each).shape) if dtype_of(each) else None for each in node.args]
    return shapes.index(str(shape)) if str(shape) in shapes and len(set(shapes)) > 1 else None


@node_repair(*POINTWISE, when=lambda node: _empty_operand(node) is not None)
def pass_on_what_is_empty(node: Node, /, *args: Any, **_: Any) -> Tensor:
    """Torch-TensorRT broadcasts an empty axis to one element."""
    return args[_empty_operand(node) or 0].to(dtype_of(node))


def _broadcasts(node: Node) -> bool:
    wanted, given = value_of(node).shape, getattr(node.args[1], "meta", {}).get("val")
    if not isinstance(given, Tensor):
        return False
    return given.dim() != len(wanted) or any(
        map(statically_known_true, map(lambda a, b: a != b, given.shape, wanted))
    )


@node_repair(aten.copy.default, when=_broadcasts)
def broadcast_a_copy(node: Node, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Torch-TensorRT's copy keeps the source's shape."""
    return source.to(x.dtype).expand(x.shape)


@node_repair(aten.native_group_norm, when=lambda node: value_of(node.args[0]).dim() == 2)
def normalize_groups_of_one_position(node: Node, x: Tensor, /, *args: Any) -> Any:
    """Torch-TensorRT's group norm needs an axis after the channels."""
    result, *statistics = aten.native_group_norm(x.unsqueeze(-1), *args)
    return result.squeeze(-1), *statistics


def _is_random(node: Node) -> bool:
    is_attention = any(each.name == "dropout_p" for each in schema(node).arguments)
    return not is_attention or bool(argument(node, "dropout_p"))


@node_repair(
    *(aten.rand, aten.randn, aten.randperm, aten.scaled_dot_product_attention),
    *(aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention),
    aten._scaled_dot_product_cudnn_attention,
    when=_is_random,
)
def refuse_random_numbers(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("an engine draws no random numbers at run time; call .eval(), or pass them as an input")


def _is_a_short_constant(operand: Any, node: Node) -> bool:
    return (
        dtype_of(operand) is not None
        and is_stored(operand)
        and 0 < value_of(operand).dim() < value_of(node).dim()
    )


def _is_cut_up_with_a_bias(node: Node) -> bool:
    has_bias = any(
        _is_a_short_constant(each, node) for each in node.args[: 1 + (packet(node) is not aten.addmm)]
    )
    cuts = (aten.split, aten.split_with_sizes, aten.slice, aten.select)
    return (
        has_bias
        and not is_dynamic(*value_of(node).shape)
        and any(packet(each) in cuts for each in users_behind_views(node))
    )


@node_repair(aten.addmm, aten.add.Tensor, when=_is_cut_up_with_a_bias)
def give_the_bias_every_axis(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT expands a bias with fewer axes, and the builder fails when it splits that."""
    op: Any = node.target
    rank = value_of(node).dim()
    return op(*(x[(None,) * (rank - x.dim())] if is_constant(x) else x for x in args), **kwargs)
