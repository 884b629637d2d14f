"""Calls Torch-TensorRT's compiler."""

from __future__ import annotations

import difflib
import inspect
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trtparity._host.loading import host, upstream


def _parameters() -> Mapping[str, Any]:
    return inspect.signature(upstream("dynamo:compile")).parameters


def check_settings(settings: Mapping[str, Any]) -> None:
    """Torch-TensorRT ignores a setting that it does not know, and so would hide a typo."""
    known = {*_parameters(), "enabled_precisions", "use_explicit_typing"}
    known -= {"exported_program", "inputs", "arg_inputs", "kwarg_inputs", "kwargs"}
    for name in settings.keys() - known:
        guesses = difflib.get_close_matches(name, known, 1)
        hint = (
            f"did you mean {guesses[0]!r}?"
            if guesses
            else "see torch_tensorrt.dynamo.compile for the settings"
        )
        raise TypeError(f"Torch-TensorRT {host().__version__} has no compile setting {name!r}; {hint}")
    for name, parameter in _parameters().items():
        if isinstance(parameter.default, int) and isinstance(settings.get(name), str):
            kind = "True or False" if isinstance(parameter.default, bool) else "an integer"
            raise TypeError(f"{name} is {settings[name]!r}; pass {kind}")
    ops = settings.get("torch_executed_ops") or ()
    if isinstance(ops, str) or not isinstance(ops, Collection):
        raise TypeError(
            f"torch_executed_ops is {ops!r}; pass a set, as in {{'torch.ops.aten.cumsum.default'}}"
        )
    for op in ops:
        if isinstance(op, str):
            _check_op_name(op)


def _check_op_name(name: str) -> None:
    """Torch-TensorRT compares names as text, so any other spelling would silently match nothing."""
    path = name.removeprefix("torch.ops.")
    if name.startswith(("_operator.", "operator.", "math.", "builtins.")):
        return
    try:
        found = operator.attrgetter(path)(torch.ops)
    except (AttributeError, RuntimeError):
        found = None
    if isinstance(found, torch._ops.OpOverload | torch._ops.HigherOrderOperator) and name != path:
        return
    guesses = difflib.get_close_matches(f"torch.ops.{path}", _converted_names(), 1)
    if isinstance(found, torch._ops.OpOverloadPacket):
        guesses = [f"torch.ops.{path}.{overload}" for overload in found.overloads()]
    hint = f"did you mean {guesses[0]!r}?" if guesses else "write it as in 'torch.ops.aten.cumsum.default'"
    raise ValueError(f"{name!r} in torch_executed_ops names no operator; {hint}")


def _converted_names() -> set[str]:
    return {
        f"torch.ops.{op}" for op in upstream("dynamo.conversion._ConverterRegistry:DYNAMO_ATEN_CONVERTERS")
    }


@contextmanager
def leaving_no_settings() -> Iterator[None]:
    """Each compile stores its settings, and the ops that it was told to skip, in the converter registry."""
    registry = vars(upstream("dynamo.conversion._ConverterRegistry:DYNAMO_CONVERTERS"))
    before = dict(registry)
    try:
        yield
    finally:
        registry.update(before)


def own_decompositions() -> dict[Any, Any]:
    """The decompositions in force that Torch-TensorRT defines itself. The plugin replaces some."""
    table = upstream("dynamo.lowering._decompositions:get_decompositions")()
    return {
        op: each for op, each in table.items() if getattr(each, "__module__", "").startswith("torch_tensorrt")
    }


def dropped_writes(compiled: Any) -> list[str]:
    """The buffers whose new values a stock module has as its graph's last outputs, and never writes."""
    return list(getattr(compiled, "meta", {}).get("_copyback_mutation_buffers", ()))


def names_of_state(name: str) -> tuple[str, str]:
    """The names that a written buffer may have in a compiled module: with the plugin, and without."""
    return name, f"lifted_buf_{name.replace('.', '_')}"


def compile_program(
    program: ExportedProgram, inputs: Sequence[Any], settings: Mapping[str, Any], structure: Any = None
) -> GraphModule:
    """With the `structure` of the flat `inputs`, they are passed as the user would pass them."""
    # Torch-TensorRT takes the shapes from the program, but insists on examples, in dtypes that it knows.
    unknown = (torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2)
    if structure and inputs and not any(getattr(each, "dtype", None) in unknown for each in inputs):
        args, kwargs = structure.unflatten(inputs)
        return upstream("dynamo:compile")(
            program, arg_inputs=list(args) or [torch.zeros(1)], kwarg_inputs=kwargs, **settings
        )
    examples = [
        each.contiguous() for each in inputs if isinstance(each, torch.Tensor) and each.dtype not in unknown
    ]
    module: GraphModule = upstream("dynamo:compile")(
        program, arg_inputs=examples or [torch.zeros(1)], **settings
    )
    return module
