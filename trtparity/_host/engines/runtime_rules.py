"""Refuses the calls that Torch-TensorRT's runtimes would refuse or misread, so that the evaluator takes none.

The rules are those of `core/runtime/execute_engine.cpp` and of the Python `TRTEngine`, whichever is stricter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trtparity._host.builder.binding_table import Binding
from trtparity._host.call import bindings
from trtparity._host.loading import attribute_of, upstream
from trtparity._host.patching import replaced
from trtparity.reference.dtypes import TORCH_DTYPES

Range = tuple[list[int], list[int]]
"""The smallest and the largest shape of an input, or values of a shape tensor."""

_state = SimpleNamespace(takes_empty_inputs=False)


def taking_empty_inputs() -> AbstractContextManager[None]:
    """For `check`, which tries a network at size 0, and says itself that the profile starts at 1."""
    return replaced(_state, "takes_empty_inputs", True)


class RuntimeRules:
    """For one engine, from its interpreter and the builder's table."""

    def __init__(self, interpreter: Any, table: Mapping[str, Binding]) -> None:
        self._table, self._inputs = table, list(interpreter._input_names)
        self._unloadable = _why_unloadable(interpreter, table)
        self._profiles = [
            _ranges(each, self._inputs, table) for each in interpreter.optimization_profiles or ()
        ]
        self._active = 0
        is_bound_by_its_user = bindings.is_for_tensorrts_own_runtime()
        self._binds_empty_outputs = is_bound_by_its_user or interpreter.ctx.requires_output_allocator
        describe = upstream("dynamo.conversion._conversion:extract_symbolic_shape_expressions", since=(2, 15))
        self._numbers = (describe and describe(interpreter.module)) or {}
        """From 2.15 on, the module around an engine knows which of its inputs and outputs are numbers."""

    def as_tensors(self, inputs: Sequence[Any]) -> list[Tensor]:
        """What the module around an engine makes of its arguments."""
        ranks = {at: each.get("binding_rank", 0) for at, each in enumerate(self._numbers.get("inputs", ()))}
        return [
            each if isinstance(each, Tensor) else torch.tensor(each).reshape([1] * ranks.get(at, 0))
            for at, each in enumerate(inputs)
        ]

    def as_results(self, outputs: Sequence[Tensor]) -> list[Any]:
        """What the module around an engine makes of its outputs."""
        numbers = {at for at, each in enumerate(self._numbers.get("outputs", ())) if each.get("is_scalar")}
        return [each.item() if at in numbers else each for at, each in enumerate(outputs)]

    def bind(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """The inputs by name, as the engine reads them."""
        if self._unloadable:
            raise RuntimeError(f"Torch-TensorRT's runtime cannot run this engine: {self._unloadable}")
        if len(inputs) != len(self._inputs):
            raise RuntimeError(f"the engine takes {len(self._inputs)} inputs, and got {len(inputs)}")
        fed = {name: _bound(name, self._table[name], x) for name, x in zip(self._inputs, inputs, strict=True)}
        if self._profiles and (not _state.takes_empty_inputs or all(x.numel() for x in inputs)):
            self._require_a_profile(fed)
        return fed

    def _require_a_profile(self, fed: Mapping[str, Tensor]) -> None:
        """Chooses as the runtime's "auto" does: the last profile if it fits, and by shapes alone."""
        shapes = {name: x for name, x in fed.items() if not self._table[name].is_shape_tensor}
        refusals = {at: self._outside(at, shapes) for at in (self._active, *range(len(self._profiles)))}
        self._active = next((at for at, refusal in refusals.items() if not refusal), self._active)
        if refusal := self._outside(self._active, fed):
            causes = "; ".join(refusals.values()) if all(refusals.values()) else refusal
            raise RuntimeError(f"{causes}; export the model with a Dim whose range includes these sizes")

    def _outside(self, profile: int, fed: Mapping[str, Tensor]) -> str:
        for name, (low, high) in self._profiles[profile].items():
            if name in fed:
                is_values = self._table[name].is_shape_tensor
                verb, sizes = (
                    ("is", fed[name].tolist()) if is_values else ("has the shape", [*fed[name].shape])
                )
                if not all(a <= size <= b for a, size, b in zip(low, sizes, high, strict=True)):
                    return f"{name} {verb} {sizes}, but its engine takes {low} to {high}"
        return ""

    def require_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        """The runtime allocates each output by the table, and not by the network."""
        for name, x in outputs.items():
            binding = self._table[name]
            # The table has the sizes of the first profile, and the runtime asks for those of the active one.
            shape = binding.shape if self._active == 0 else [-1] * len(binding.shape)
            if x.dtype != TORCH_DTYPES.get(binding.type) or not _has_shape(x, shape):
                raise RuntimeError(
                    f"the network computes {name} as {x.dtype} of shape {tuple(x.shape)}, but the builder "
                    f"made it {binding.type} of shape {binding.shape}"
                )
        empty = [name for name, x in outputs.items() if not x.numel()]
        if 0 < len(empty) < len(outputs) and not self._binds_empty_outputs and not _state.takes_empty_inputs:
            raise RuntimeError(
                f"{empty[0]} is empty, so the runtime gives it no address, and TensorRT leaves the other "
                "outputs unwritten"
            )


def _why_unloadable(interpreter: Any, table: Mapping[str, Binding]) -> str | None:
    """What fails whatever the call. An engine for TensorRT's own runtime is bound by its user."""
    for name in (*interpreter._input_names, *interpreter._output_names):
        if name not in table:
            return f"the builder left out its binding {name}"
    if bindings.is_for_tensorrts_own_runtime():
        return None
    if interpreter.ctx.requires_output_allocator and attribute_of(interpreter, "_aliased_io", since=(2, 14)):
        return "it updates a cache in place, and also needs an output allocator"
    if not bindings.binds(interpreter.ctx.net, interpreter.compilation_settings):
        return "the C++ runtime binds no uint8 or FP8 tensor"
    for name, binding in table.items():
        is_copied_to_the_host = binding.is_shape_tensor and name in interpreter._input_names
        if binding.is_on_the_host != is_copied_to_the_host:
            place = "host" if binding.is_on_the_host else "GPU"
            return f"it wants {name} in the memory of the {place}, and the runtime would bind the other"
        if is_copied_to_the_host and binding.type != "INT64" and math.prod(binding.shape) > 1:
            return f"it reads the shape tensor {name} as {binding.type}, and the runtime would write int64"
    return None


def _ranges(profile: Any, inputs: Sequence[str], table: Mapping[str, Binding]) -> dict[str, Range]:
    """An integer that no shape depends on is a plain tensor to the engine, which takes any value for it."""
    found = {}
    for name, binding in table.items():
        if name in inputs and (binding.is_shape_tensor or -1 in binding.shape):
            low, _, high = (profile.get_shape_input if binding.is_shape_tensor else profile.get_shape)(name)
            found[name] = list(low), list(high)
    return found


def _has_shape(x: Tensor, shape: Sequence[int]) -> bool:
    return x.dim() == len(shape) and all(a in (-1, b) for a, b in zip(shape, x.shape, strict=True))


def _bound(name: str, binding: Binding, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f'input "{name}" must be a tensor, not {type(x).__name__}')
    if x.dtype != (dtype := TORCH_DTYPES.get(binding.type, binding.type)):
        raise ValueError(f'input "{name}" must be {dtype}, not {x.dtype}')
    if binding.is_shape_tensor and x.numel() == math.prod(binding.shape):  # only its values are passed on
        return x.reshape(binding.shape)
    if not _has_shape(x, binding.shape):
        raise ValueError(f'input "{name}" must have shape {binding.shape}, not {tuple(x.shape)}')
    return x
