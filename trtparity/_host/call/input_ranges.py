"""Exports a model for the ranges of Torch-TensorRT's `Input`s, as freely as `Dim.DYNAMIC` would."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.utils._sympy.functions import FloorDiv

from trtparity._host.assumptions.arguments import Arguments
from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import attribute_of
from trtparity.graph.sizes import formula, is_dynamic, least_size, shape_env_of, size_range

logger = logging.getLogger("trtparity")


def dims_for(dims: dict[int, Any], spec: Any) -> dict[int, Any]:
    """Torch-TensorRT names an axis after its `Input`, so those of two unnamed ones would have to be equal.

    Without names, export joins the axes that the model needs equal, and may assume that one is even.
    """
    shared = attribute_of(spec, "shared_dims", since=(2, 13)) or {}
    # Export starts a range at 2, so one that also ends there would be static.
    return {
        axis: dim if axis in shared else Dim.DYNAMIC(min=dim.min, max=max(dim.max, 3))
        for axis, dim in dims.items()
    }


def traceable(example: torch.Tensor, dims: dict[int, Any]) -> torch.Tensor:
    """Export freezes an axis whose example has size 1."""
    repeats = [2 if axis in dims and size == 1 else 1 for axis, size in enumerate(example.shape)]
    return example.repeat(repeats) if 2 in repeats else example


def least_frozen(
    at_the_usual_sizes: Callable[[], ExportedProgram], at_the_largest_sizes: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """Export also freezes a size that the model derives, if it is 0 or 1.

    And `traceable` may break a relation between two axes. The largest sizes have neither fault.
    """
    try:
        program = at_the_usual_sizes()
    except Exception:
        with suppress(Exception):
            return at_the_largest_sizes()
        raise
    shape_env = shape_env_of(program.graph.nodes)
    if shape_env and any(_freezes_a_quotient(each.expr) for each in shape_env.guards):
        with suppress(Exception):
            return at_the_largest_sizes()
    return program


def _freezes_a_quotient(guard: Any) -> bool:
    return isinstance(guard, sympy.Eq) and isinstance(guard.lhs, FloorDiv) and guard.rhs == 1


def note_ranges(program: ExportedProgram, specs: Sequence[Any]) -> None:
    """`specs` are the flat arguments. Warns of each axis that the model takes only in part."""
    arguments = Arguments(program)
    for node, value, spec in zip(arguments.nodes, arguments.values, specs, strict=True):
        if not isinstance(ends := getattr(spec, "shape", None), dict):
            continue
        asked = zip(ends["min_shape"], ends["opt_shape"], ends["max_shape"], strict=True)
        for axis, (size, (low, usual, high)) in enumerate(zip(value.shape, asked, strict=True)):
            if not is_dynamic(size):
                continue
            least, most = max(least_size(size, 1), low), min(size_range(size)[1] or high, high)
            if formula(size).is_Symbol:
                model_of(arguments.shape_env).asked_ranges.setdefault(formula(size), (least, usual, most))
            if least > max(low, 1) or most < high:
                message = "the model takes axis %d of %s only from %d to %d, where its Input has %d to %d"
                logger.warning(message, axis, node.name, least, most, low, high)
