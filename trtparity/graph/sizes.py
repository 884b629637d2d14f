"""All that is known of a graph's dynamic sizes: their formulas, their examples and their ranges."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Point = Mapping[Any, int]
"""A value for each size symbol."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def fake_mode_of(nodes: Iterable[Node]) -> Any:
    """None if no node has a fake tensor."""
    values = (each for node in nodes for each in pytree.tree_leaves(node.meta.get("val")))
    return next((each.fake_mode for each in values if isinstance(each, FakeTensor)), None)


def shape_env_of(nodes: Iterable[Node]) -> Any:
    """Where PyTorch keeps the ranges and guards of the nodes' sizes. It may be None for static ones."""
    mode = fake_mode_of(nodes)
    return mode.shape_env if mode else None


def is_dynamic(*sizes: Any) -> bool:
    return any(isinstance(each, torch.SymInt) for each in sizes)


def formula(number: Any) -> Any:
    """A SymPy expression, or a static number as it is."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def example_of(size: Any) -> Any:
    """Its value while the model was traced. None for a size that depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def symbol_example(shape_env: Any, symbol: Any) -> int | None:
    """A loaded program may not know it."""
    hint = shape_env.create_symintnode(symbol, hint=None).node.hint
    return None if hint is None else int(hint)


def usual_count(node: Any) -> int:
    """A tensor's elements at the example's sizes."""
    return math.prod(example_of(size) or 1 if is_dynamic(size) else size for size in node.meta["val"].shape)


def number_at(number: Any, point: Point) -> Any:
    """Raises `TypeError` for a number that depends on data."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = formula(number)
    values = {each: sympy.Integer(point[each]) for each in expression.free_symbols if each in point}
    return number.node.pytype(expression.xreplace(values))


def shape_at(tensor: torch.Tensor, point: Point) -> list[int]:
    return [number_at(size, point) for size in tensor.shape]


def called_range(exported: ValueRanges[Any], least: int = 1) -> ValueRanges[Any]:
    """Export starts a symbol's range at 2, also where the user wrote 0 or 1, and an engine takes 1."""
    return ValueRanges(least, exported.upper) if exported.lower == 2 else exported


def least_size(size: Any, least_symbol: int, at_least_two: Collection[Any] = ()) -> int:
    """If each symbol that export starts at 2 can be `least_symbol`, but for those in `at_least_two`."""
    if isinstance(size, int):
        return size
    ranges = {
        each: called_range(size.node.shape_env.bound_sympy(each), 2 if each in at_least_two else least_symbol)
        for each in formula(size).free_symbols
    }
    return int(max(bound_sympy(formula(size), ranges).lower, 0))


def number_range(number: Any, at_least_two: Collection[Any] = (), maxima: Point | None = None) -> Any:
    """All that an integer can be, which may be negative. `maxima` is for the symbols without a limit."""
    if isinstance(number, int):
        return ValueRanges(number, number)
    ranges = {}
    for each in formula(number).free_symbols:
        called = called_range(number.node.shape_env.bound_sympy(each), 2 if each in at_least_two else 1)
        most = maxima.get(each) if maxima and called.upper >= 2**40 else None
        ranges[each] = called if most is None else ValueRanges(called.lower, most)
    return bound_sympy(formula(number), ranges)


def is_at_most(number: Any, limit: Any) -> bool:
    """In every call. `statically_known_true` also counts on sizes of 2 or more, and on dropped guards."""
    return bool(number_range(limit - number).lower >= 0)


def fits_int32(number: Any, maxima: Point | None = None) -> bool:
    bounds = number_range(number, maxima=maxima)
    return bool(bounds.lower >= -(2**31) and bounds.upper < 2**31)


def size_range(size: Any) -> tuple[int, int | None]:
    """The least and the most that a static or dynamic size can be; None where it has no limit."""
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(formula(size))
    # PyTorch writes "no limit" as infinity, or as a number near the largest int64.
    return int(max(bounds.lower, 0)), int(bounds.upper) if bounds.upper < 2**40 else None


def largest(size: Any) -> int:
    """The upper end of a size's range, or the example's size if it has none."""
    most = size_range(size)[1]
    return int(example_of(size) or 1) if most is None else most


def assumed_maximum(least: int, usual: int) -> int:
    """For an axis without one. Torch-TensorRT takes 4,096 times the minimum, which may be 0."""
    return 4096 * least if 4096 * least >= max(2 * usual, 1) else max(2 * usual, 4096)


def mend_derived_sizes(nodes: Iterable[Node]) -> None:
    """`torch.export.load` takes a size such as `2 * n` for a symbol, and PyTorch then cannot decompose it."""
    if (shape_env := shape_env_of(nodes)) is None:
        return
    is_renamed = hasattr(shape_env, "backed_var_to_val")
    examples = shape_env.backed_var_to_val if is_renamed else shape_env.var_to_val
    for size in [each for each in shape_env.var_to_range if not each.is_Symbol]:
        del shape_env.var_to_range[size]
        if size in examples and len(size.free_symbols) == 1:
            examples[next(iter(size.free_symbols))] = sympy.solve(size - examples.pop(size))[0]
