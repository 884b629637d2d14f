"""What repairs need to know of a node's operands, and how they cast or crop them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import UNTAGGED_POINTWISE, dtype_of, packet, value_of

aten = torch.ops.aten

POINTWISE = (torch.Tag.pointwise, *UNTAGGED_POINTWISE)
LOGICAL = (aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16)
WIDE_INTEGERS = (torch.int32, torch.int64)


def _first_operand(node: Node) -> int:
    """A condition takes no part in promotion."""
    return 1 if packet(node) is aten.where else 0


def operands(node: Node) -> list[Any]:
    """The nodes and numbers that the op computes on."""
    given = pytree.tree_leaves(node.args[_first_operand(node) :])
    return [each for each in given if isinstance(each, Node | int | float)]


def tensors(node: Node) -> list[Node]:
    return [each for each in operands(node) if dtype_of(each)]


def truncates(node: Node) -> bool:
    """Whether Torch-TensorRT builds the op from a division that rounds towards zero."""
    return packet(node) in (aten.remainder, aten.fmod) or bool(node.kwargs.get("rounding_mode") == "trunc")


def computing_dtype(node: Node) -> torch.dtype | None:
    """The type that eager casts the operands to."""
    if dtype_of(node) != torch.bool or packet(node) in LOGICAL or not tensors(node):
        return dtype_of(node)
    values = (value_of(each) if isinstance(each, Node) else each for each in operands(node))
    return elementwise_dtypes(*values, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)[0]


def call_with(node: Node, change: Any, args: Any, kwargs: Any) -> Any:
    """Calls the node's op on `change` of each operand."""
    first = _first_operand(node)
    changed = pytree.tree_map_only((torch.Tensor, *_NUMBERS), change, list(args[first:]))
    op: Any = node.target
    return op(*args[:first], *changed, **kwargs)


def call_in(dtype: torch.dtype | None, node: Node, args: Any, kwargs: Any) -> Any:
    """Calls the node's op with its tensor operands cast to `dtype`."""
    return call_with(node, lambda x: x.to(dtype) if isinstance(x, torch.Tensor) else x, args, kwargs)


def wrapped(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` as a narrower integer holds it. TensorRT leaves the overflow of a cast undefined."""
    if dtype in (torch.int8, torch.int32):
        half = 2 ** (torch.iinfo(dtype).bits - 1)
        x = (x + half) % (2 * half) - half
    return x.to(dtype)


def cropped(source: Tensor, shape: Any) -> Tensor:
    for dim, size in enumerate(shape):
        if not statically_known_true(size == source.shape[dim]):
            source = aten.slice.Tensor(source, dim, 0, size)
    return source


def is_beyond_int32(operand: Any) -> bool:
    return isinstance(operand, int) and not -(2**31) <= operand < 2**31
