"""Questions about single FX nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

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
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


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
    return getattr(node.target, "_schema", None)


def packet(node: Node) -> Any:
    """The node's op without its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def maker_of(node: Any) -> Any:
    """The node itself, or the op with several results of which it picks one."""
    return node.args[0] if node.target is operator.getitem else node


def argument(node: Node, name: str) -> Any:
    """A node's argument by its name in the op's schema, wherever it was passed."""
    for position, declared in enumerate(schema(node).arguments):
        if declared.name == name:
            return (
                node.args[position]
                if position < len(node.args)
                else node.kwargs.get(name, declared.default_value)
            )
    raise LookupError(f"{node.target} has no argument {name!r}")


def usual_count(node: Any) -> int:
    """A tensor's elements at the example's sizes."""
    sizes: Any = value_of(node).shape
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)


def least_size(size: Any, least_symbol: int, at_least_two: Collection[Any] = ()) -> int:
    """Export starts each symbol's range at 2, also where the user wrote 0 or 1."""
    if isinstance(size, int):
        return size
    ranges = {each: size.node.shape_env.bound_sympy(each) for each in size.node.expr.free_symbols}
    widened = (x for x, each in ranges.items() if each.lower == 2 and x not in at_least_two)
    wider = {x: ValueRanges(least_symbol, ranges[x].upper) for x in widened}
    return int(max(bound_sympy(size.node.expr, ranges | wider).lower, 0))


def assumed_maximum(least: int, usual: int) -> int:
    """For an axis without one. Torch-TensorRT takes 4,096 times the minimum, which may be 0."""
    return 4096 * least if 4096 * least >= max(2 * usual, 1) else max(2 * usual, 4096)


def size_range(size: Any) -> tuple[int, int | None]:
    """The least and the most that a static or dynamic size can be; None where it has no limit."""
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    # PyTorch writes "no limit" as infinity, or as a number near the largest int64.
    return int(max(bounds.lower, 0)), int(bounds.upper) if bounds.upper < 2**40 else None
