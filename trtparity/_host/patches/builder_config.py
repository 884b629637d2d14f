"""Completes the builder's configuration.

Before 2.15, TensorRT-RTX gets no target. It then builds for a default list of GPUs, which lacks compute
capability 7.5, and not for the one that the graph was lowered for.

Before 2.13, a network may be weakly typed, and then the types of trtparity's layers are pinned.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.builder import targets
from trtparity._host.builder.weak_typing import constraints
from trtparity._host.loading import tensorrt, upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


@only_on(before=(2, 15))
def patch() -> AbstractContextManager[None]:
    interpreter_class = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_config = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter._populate_trt_builder_config")

    def populate_config(interpreter: Any, *args: Any, **kwargs: Any) -> Any:
        config = stock_config(interpreter, *args, **kwargs)
        network, settings = interpreter.ctx.net, interpreter.compilation_settings
        if not settings.hardware_compatible:  # which asks for an engine that serves other GPUs too
            targets.follow(settings)
            targets.configure(config)
        if not network.get_flag(tensorrt().NetworkDefinitionCreationFlag.STRONGLY_TYPED):
            _constrain(network, config)
        return config

    return replaced(interpreter_class, "_populate_trt_builder_config", populate_config)


def _constrain(network: Any, config: Any) -> None:
    trt = tensorrt()
    known = trt.BuilderFlag.__members__
    pins, flags = constraints(network, {name for name, flag in known.items() if config.get_flag(flag)})
    for layer, precision, outputs in pins:
        if precision:
            layer.precision = getattr(trt.DataType, precision)
        for index, name in outputs.items():
            layer.set_output_type(index, getattr(trt.DataType, name))
    for name in flags:
        config.set_flag(known[name])
