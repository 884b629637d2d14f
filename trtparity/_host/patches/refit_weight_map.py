"""Makes a refit pair trtparity's constants by name, as Torch-TensorRT does from 2.13 on.

Older releases pair a constant with any parameter within 0.01 of it, which any two scales are, and leave
the unpaired stale. Without their weight map, they convert the new model and pair by name.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.builder.layers import is_ours, layers_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


@only_on(before=(2, 13))
def patch() -> AbstractContextManager[None]:
    stock_mapping = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter._save_weight_mapping")

    def save_weight_mapping(interpreter: Any) -> None:
        if not any(map(is_ours, layers_of(interpreter.ctx.net))):
            stock_mapping(interpreter)

    interpreter_class = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    return replaced(interpreter_class, "_save_weight_mapping", save_weight_mapping)
