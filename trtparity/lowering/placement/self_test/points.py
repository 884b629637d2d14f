"""The sizes at which a graph's conversions are tried."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.formulas import holds
from trtparity.graph.sizes import Point, assumed_maximum, called_range, formula, shape_env_of, symbol_example

_SMALL = (7, 4, 8, 16, 32)
"""The first of these that the model takes. Ranges mostly have even ends, which hide a wrong rounding."""
_MOST_ELEMENTS = 2**31 - 1
"""Of a tensor in TensorRT. No call reaches sizes at which one is larger."""


def points_of(graph: Graph) -> list[Point]:
    """The example, the smallest sizes, a few above those, and the largest. A static graph has one point."""
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    shapes = {tuple(map(formula, each.shape)) for each in values if isinstance(each, torch.Tensor)}
    numbers = {formula(each) for each in values if isinstance(each, torch.SymInt)}
    symbols = {x for each in numbers.union(*shapes) for x in getattr(each, "free_symbols", ())}
    shape_env, ends = shape_env_of(graph.nodes), {}
    for symbol in sorted(symbols, key=str):
        if not free_unbacked_symbols(symbol) and (usual := symbol_example(shape_env, symbol)) is not None:
            bounds = called_range(shape_env.var_to_range[symbol])
            low = min(int(max(bounds.lower, 1)), usual)
            high = int(bounds.upper) if bounds.upper < 2**40 else assumed_maximum(low, usual)
            ends[symbol] = usual, low, max(high, usual)
    example, smallest, largest = ({x: sizes[at] for x, sizes in ends.items()} for at in range(3))
    near = [{x: min(_from(low, size), high) for x, (_, low, high) in ends.items()} for size in _SMALL]
    small = next((each for each in near if _meets_the_guards(shape_env, each)), near[1])
    counts = {math.prod(shape) for shape in shapes if not all(isinstance(each, int) for each in shape)}
    while largest != example and any(_count_at(each, largest) > _MOST_ELEMENTS for each in counts):
        above = (symbol for symbol in largest if largest[symbol] > example[symbol])
        widest = max(above, key=lambda symbol: largest[symbol] / max(example[symbol], 1))
        largest[widest] = max(largest[widest] // 2, example[widest])
    points = [example, smallest, small, largest]
    return [each for at, each in enumerate(points) if each not in points[:at]]


def _from(low: int, size: int) -> int:
    """`size`, or the first number from `low` on that has its remainder by 8."""
    return size if size >= low else low + (size - low) % 8


def _meets_the_guards(shape_env: Any, point: Point) -> bool:
    guards = (each.expr for each in (shape_env.guards if point else ()))
    return all(holds(each, point) for each in guards if each.free_symbols <= point.keys())


def _count_at(count: Any, point: Point) -> int:
    """0 for a tensor whose size depends on data."""
    if isinstance(count, int):
        return count
    return int(count.subs(point)) if count.free_symbols <= point.keys() else 0
