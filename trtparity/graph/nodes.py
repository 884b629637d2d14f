"""Questions about single FX nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.sizes import SYMBOLIC

UNTAGGED_POINTWISE = (torch.ops.aten.floor_divide, torch.ops.aten.hardtanh, torch.ops.prims.div)
"""They lack PyTorch's tag in some or all releases."""


def value_of(node: Any) -> torch.Tensor:
    """The fake tensor with a node's shape and dtype."""
    value: torch.Tensor = node.meta["val"]
    return value


def dtype_of(node: Any) -> torch.dtype | None:
    """None for a number, and for a node whose value is no tensor."""
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, Node) else None


def has_shape(node: Any, shape: Sequence[Any]) -> bool:
    """Whatever the dynamic sizes turn out to be."""
    own = value_of(node).shape
    return len(own) == len(shape) and all(
        statically_known_true(a == b) for a, b in zip(own, shape, strict=True)
    )


def is_number(node: Node) -> bool:
    """A size, or another Python number that is computed at run time."""
    return isinstance(node.meta.get("val"), SYMBOLIC)


def is_integral(dtype: torch.dtype | None) -> bool:
    """Integers and bool."""
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet(node) in UNTAGGED_POINTWISE


def is_step_function(node: Node) -> bool:
    """Whether its floats jump with its input's last bit."""
    steps = ("ceil", "floor", "round", "sign", "trunc", "frac", "floor_divide", "fmod", "remainder")
    is_step = getattr(packet(node), "__name__", "") in (*steps, "hardshrink", "heaviside", "threshold")
    return is_step or node.kwargs.get("rounding_mode") is not None


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def schema(node: Node) -> Any:
    """None for what is no operator."""
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def packet(node: Node) -> Any:
    """The node's op without its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def maker_of(node: Any) -> Any:
    """The node itself, or the op with several results of which it picks one."""
    return node.args[0] if node.target is operator.getitem else node


def upstream_of(first: Iterable[Node], inputs_to_follow: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Those nodes, and all that are reached from them, each once."""
    seen, waiting = set(), list(first)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += inputs_to_follow(node)


def bind_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument in the op's schema, by name and in its order. One that is not given has its default."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def arguments_of(node: Node) -> dict[str, Any]:
    return bind_arguments(node.target, node.args, node.kwargs)


def argument(node: Node, name: str) -> Any:
    return arguments_of(node)[name]


def number_of(node: Node, name: str) -> Any:
    given = argument(node, name)
    return given.meta["val"] if isinstance(given, Node) else given


def is_stored(operand: Any) -> bool:
    """Whether a converter makes a constant layer of it."""
    return not isinstance(operand, Node) or operand.op == "get_attr"


def stored_value(constant: Node) -> Any:
    """The tensor or the body that a `get_attr` node reads."""
    return operator.attrgetter(str(constant.target))(constant.graph.owning_module)
