"""Cuts work on a large tensor into slices of rows, so that no weight is ever whole in a wide type."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

MOST_ELEMENTS = 2**20
"""Of a slice's temporaries, which then also stay in the CPU's cache."""
_FEWEST_ROWS = 64
"""Fewer would slow a matmul down."""


def row_slices(rows: int, elements: int, fewest: int = _FEWEST_ROWS) -> Iterator[slice]:
    """For a tensor of that many rows and `elements` in all."""
    step = max(fewest, MOST_ELEMENTS * rows // max(elements, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def parameter_rows(parameter: Any, size: int, rows: slice) -> Any:
    """The part of a scale or a zero point that belongs to these rows, of data that has `size` of them."""
    if parameter is None or len(parameter) == 1:
        return parameter
    if len(parameter) == size:
        return parameter[rows]
    return parameter[torch.arange(rows.start, rows.stop, device=parameter.device) // (size // len(parameter))]
