"""Pins the types of trtparity's layers in a weakly typed network, before the builder gets it.

From 2.13 on, every network is strongly typed.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.builder.weak_typing import constraints
from trtparity._host.loading import tensorrt, upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


@only_on(before=(2, 13))
def patch() -> AbstractContextManager[None]:
    interpreter_class = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_config = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter._populate_trt_builder_config")

    def populate_config(interpreter: Any, *args: Any, **kwargs: Any) -> Any:
        config = stock_config(interpreter, *args, **kwargs)
        network = interpreter.ctx.net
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
