"""Records the model behind the program that `MutableTorchTensorRTModule` exports by itself."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch.export import ExportedProgram

from trtparity._host.assumptions.model import note_model
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def patch() -> AbstractContextManager[None]:
    mutable = upstream("dynamo.runtime._MutableTorchTensorRTModule:MutableTorchTensorRTModule")
    stock_export = mutable.get_exported_program

    def get_exported_program(self: Any) -> ExportedProgram:
        program: ExportedProgram = stock_export(self)
        note_model(program, self.original_model)
        return program

    return replaced(mutable, "get_exported_program", get_exported_program)
