"""Runs an engine that is built already, in the runtime that Torch-TensorRT would have chosen for it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from trtparity._host.builder import targets
from trtparity._host.builder.building import collected_errors, deserialized
from trtparity._host.builder.probing import Probe, built
from trtparity._host.loading import attribute_of, upstream
from trtparity._host.patches import interpret_module
from trtparity._host.silence import STDERR, diverted


def obstacle(target: targets.Target) -> str | None:
    """Why the GPU that is present cannot run engines for `target`."""
    assert target.device is not None
    present = targets.device_capability(target.device)
    if present not in target.capabilities:
        here = targets.Target((present,), None) if present else "none"
        return f"they are built for compute capability {target}, and this GPU has {here}"
    return None if _runs(target) else f"this TensorRT cannot run on this GPU, of compute capability {target}"


@functools.cache
def _runs(target: targets.Target) -> bool:
    def network(probe: Probe) -> Any:
        return probe.linear(
            probe.net.add_input("x", probe.type("HALF"), (8, 8)), probe.constant("HALF", 8, 8)
        )

    with collected_errors(), diverted(STDERR), target.on_its_device():
        engine = (result := built(network)) and deserialized(result.engine)
        return engine is not None and engine.create_execution_context() is not None


def runtime_module(interpreter: Any, engine: bytes, aliased_io: Mapping[str, Any], name: str) -> Any:
    """What Torch-TensorRT's `convert_module` returns, without building the interpreter's network again."""
    source, ctx = interpreter.module, interpreter.ctx
    shapes = upstream("dynamo.conversion._conversion:extract_symbolic_shape_expressions", since=(2, 11))
    result = SimpleNamespace(  # all that any release reads
        serialized_engine=engine,
        input_names=interpreter._input_names,
        output_names=interpreter._output_names,
        requires_output_allocator=ctx.requires_output_allocator,
        weight_name_map=None,
        symbolic_shape_expressions=shapes and shapes(source),
        requires_native_multidevice=attribute_of(ctx, "requires_native_multidevice", since=(2, 12)),
        aliased_io=dict(aliased_io),
        num_user_outputs=attribute_of(interpreter, "_num_user_outputs", since=(2, 15)),
        pytorch_plugin_ops=sorted(attribute_of(ctx, "pytorch_plugin_ops", since=(2, 15), otherwise=())),
    )
    with interpret_module.returning(result):
        return upstream("dynamo.conversion._conversion:convert_module")(
            source, interpreter.input_specs, settings=interpreter.compilation_settings, name=name
        )


class Engine:
    """A loaded engine that takes and returns CPU tensors."""

    def __init__(self, interpreter: Any, engine: bytes, aliased_io: Mapping[str, Any], name: str) -> None:
        self._target = targets.current()
        written = {input_name for input_name, _ in aliased_io.values()}
        self._written = [at for at, each in enumerate(interpreter._input_names) if each in written]
        with self._target.on_its_device():
            self._module = runtime_module(interpreter, engine, aliased_io, name)
            if interpreter.compilation_settings.lazy_engine_init:
                self._module.setup_engine()
            if len(interpreter.optimization_profiles or ()) > 1:
                self._module.set_optimization_profile("auto")

    def __call__(self, inputs: Sequence[Any]) -> Any:
        with self._target.on_its_device():
            moved = [each.cuda() if isinstance(each, torch.Tensor) else each for each in inputs]
            result = self._module(*moved)
        for at in self._written:
            inputs[at].copy_(moved[at])
        return result.cpu() if isinstance(result, torch.Tensor) else tuple(each.cpu() for each in result)
