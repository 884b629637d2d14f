"""Makes `MutableTorchTensorRTModule` follow its model, and records the model behind the program it exports.

To see whether the model has changed, Torch-TensorRT calls it again on the last arguments, with a tolerance.
That misses a small change or a weight that the call did not read, and repeats the call's writes. After any
change it refits the old graph, also where a changed attribute needs another.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trtparity._host.assumptions.model import note_model
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.borrowing import keeping_attributes
from trtparity.graph.constants import written_nodes

_SNAPSHOT = "trtparity_snapshot"


class _Snapshot(NamedTuple):
    form: list[Any]
    """All that a refit cannot change."""
    checksums: list[int]


@contextmanager
def patch() -> Iterator[None]:
    mutable = upstream("dynamo.runtime._MutableTorchTensorRTModule:MutableTorchTensorRTModule")
    flags = upstream("dynamo.runtime._MutableTorchTensorRTModule:RefitFlag")
    stock_export, stock_compile, stock_refit = mutable.get_exported_program, mutable.compile, mutable.refit_gm

    def get_exported_program(self: Any) -> ExportedProgram:
        with keeping_attributes(self.original_model):
            program: ExportedProgram = stock_export(self)
        _refuse_written_state(program)
        note_model(program, self.original_model)
        return program

    def compile(self: Any) -> None:
        stock_compile(self)
        self.gm.meta[_SNAPSHOT] = _snapshot(self.original_model)

    def refit_gm(self: Any) -> None:
        now, before = _snapshot(self.original_model), _last_snapshot(self)
        # A refit reaches the engines and the parts in PyTorch, but no constant beside them.
        if before is None or now.form != before.form or self.gm.graph.find_nodes(op="get_attr"):
            self.compile()
        else:
            stock_refit(self)
            self.gm.meta[_SNAPSHOT] = now

    def update_refit_condition(self: Any) -> None:
        if self.gm is None:
            self.refit_state.set_state(flags.NEEDS_RECOMPILE)
        elif _snapshot(self.original_model) != _last_snapshot(self):
            self.refit_state.set_state(flags.NEEDS_REFIT)
        else:
            self.refit_state.set_state(flags.LIVE)

    with (
        replaced(mutable, "get_exported_program", get_exported_program),
        replaced(mutable, "compile", compile),
        replaced(mutable, "refit_gm", refit_gm),
        replaced(mutable, "update_refit_condition", update_refit_condition),
    ):
        yield


def _refuse_written_state(program: ExportedProgram) -> None:
    signature = program.graph_signature
    names = signature.inputs_to_parameters | signature.inputs_to_buffers
    written = {names[node.name] for node in written_nodes(program.graph.nodes) if node.name in names}
    if written := written | {*signature.buffers_to_mutate.values()}:
        raise ValueError(
            f"the model writes to {', '.join(sorted(written))}, and MutableTorchTensorRTModule would lose "
            "those values whenever it compiles again; use torch_tensorrt.compile, or pass them as arguments"
        )


def _last_snapshot(mutable: Any) -> _Snapshot | None:
    """None if there is no compiled module, or none that was made with the plugin on."""
    module = getattr(mutable.gm, "compiled_module", mutable.gm)  # as `enable_cudagraphs` wraps it
    return getattr(module, "meta", {}).get(_SNAPSHOT)


def _snapshot(model: torch.nn.Module) -> _Snapshot:
    form: list[Any] = []
    checksums: list[int] = []
    for name, module in model.named_modules():
        form.append((name, type(module).__qualname__))
        for key, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, torch.Tensor):
                form.append((key, value.shape, value.dtype))
                is_refitted = key in module._parameters or key in module._buffers
                is_refitted = is_refitted and key not in module._non_persistent_buffers_set
                (checksums if is_refitted else form).extend(_checksums(value))
            elif key not in ("_parameters", "_buffers", "_modules"):
                form.append((key, _described(value)))
    return _Snapshot(form, checksums)


def _described(value: Any) -> Any:
    """Plain data by its value, and all else by its name."""
    if isinstance(value, dict):
        return [(str(key), _described(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, int | float | str | None):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _checksums(tensor: Any) -> Iterator[int]:
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _checksums(getattr(tensor, name))
    else:
        yield zlib.crc32(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
