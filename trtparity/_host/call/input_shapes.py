"""Tests an engine's input shapes. Before 2.15, the Python runtime goes on with the last ones that fitted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class RequireShapes:
    """A forward pre-hook. The C++ runtime makes this test itself."""

    def __init__(self, specs: Sequence[Any]) -> None:
        self._ranges = [(at, *_ends(spec)) for at, spec in enumerate(specs) if not spec.is_shape_tensor]

    def __call__(self, engine: Any, inputs: Sequence[Any]) -> None:
        if torch.compiler.is_exporting():
            return
        for at, low, high in self._ranges:
            shape = list(getattr(inputs[at], "shape", ()))
            fits = (a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
            if len(shape) != len(low) or not all(fits):
                raise RuntimeError(
                    f"input {at} of {engine.name} has the shape {shape}, but it takes {low} to {high}; "
                    "export the model with a Dim whose range includes these sizes"
                )


def _ends(spec: Any) -> tuple[list[int], list[int]]:
    if isinstance(spec.shape, dict):
        return list(spec.shape["min_shape"]), list(spec.shape["max_shape"])
    return list(spec.shape), list(spec.shape)
