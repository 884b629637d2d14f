"""Computes a large result a few rows at a time, so that no weight is ever whole in a wide type."""

from collections.abc import Callable

from torch import Tensor

MOST_ELEMENTS = 2**20
"""Of a slice's temporaries, which then also stay in the CPU's cache."""
_FEWEST_ROWS = 64
"""Fewer would slow a matmul down."""


def in_slices(result: Tensor, axis: int, elements: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """Fills `result` along `axis`. Computing all of it at once would take temporaries of `elements`."""
    if result.is_meta:
        return result
    size = result.shape[axis]
    step = max(_FEWEST_ROWS, MOST_ELEMENTS * size // max(elements, 1))
    for start in range(0, size, step):
        rows = slice(start, min(start + step, size))
        result.narrow(axis, start, rows.stop - start).copy_(compute(rows))
    return result
