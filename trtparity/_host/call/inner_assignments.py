"""Export keeps `self.buffer = new` only in the model's own `forward`. In a submodule it drops the write."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import packet, value_of

_CASTS = (torch.ops.aten.to, torch.ops.aten.type_as)

Assignments = dict[str, tuple[Tensor, Tensor]]
"""The first and the last tensor of each buffer, by its name in the model."""


def export_with_assignments(model: torch.nn.Module, *args: Any, **kwargs: Any) -> ExportedProgram:
    """`torch.export.export`. If the next call would read such a buffer, the program writes to it."""
    with _noting_assignments(model) as assigned:
        program = torch.export.export(model, *args, **kwargs)
    buffers = program.graph_signature.inputs_to_buffers
    read = {buffers.get(node.name): node for node in program.graph.find_nodes(op="placeholder") if node.users}
    lost = [name for name, pair in assigned.items() if name in read and not _is_a_cast(read[name], *pair)]
    if not lost:
        return program
    with (
        _noting_assignments(model) as assigned,
        model.register_forward_hook(lambda _, __, result: _write_back(assigned, lost, result)),
    ):
        return torch.export.export(model, *args, **kwargs)


def _memory(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _is_a_cast(buffer: Node, old: Tensor, new: Tensor) -> bool:
    """As `self.table = self.table.to(x.dtype)` is, which the program may as well repeat in each call."""
    casts = [value_of(each) for each in buffer.users if packet(each) in _CASTS]
    return str((old.shape, old.stride())) == str((new.shape, new.stride())) and any(
        _memory(each) == _memory(new) for each in (old, *casts)
    )


@contextmanager
def _noting_assignments(model: torch.nn.Module) -> Iterator[Assignments]:
    # While it traces, a module may be a proxy, which shares the dict of buffers.
    paths = {id(each._buffers): path for path, each in model.named_modules() if each is not model}
    assigned: Assignments = {}

    def note(module: torch.nn.Module, name: str, new: Tensor | None) -> None:
        path, old = paths.get(id(module._buffers)), module._buffers.get(name)
        if path and old is not None and new is not None and new is not old:
            first, _ = assigned.get(f"{path}.{name}", (old, old))
            assigned[f"{path}.{name}"] = first, new

    with register_module_buffer_registration_hook(note):
        yield assigned


def _write_back(assigned: Assignments, names: Collection[str], result: Any) -> Any:
    """Whatever lies in an old tensor's memory is copied first."""
    pairs = {name: pair for name, pair in assigned.items() if name in names}
    overwritten = {_memory(old) for old, _ in pairs.values()}

    def apart(x: Tensor) -> Tensor:
        return x.clone() if _memory(x) in overwritten else x

    result = pytree.tree_map_only(Tensor, apart, result)
    for name, old, new in [(name, old, apart(new)) for name, (old, new) in pairs.items()]:
        require_one_form(name, old, new)
        old.copy_(new.detach())
    return result


def require_one_form(name: str, *old_and_new: Tensor) -> None:
    old, new = (f"{x.dtype} {list(x.shape)}" for x in old_and_new)
    if old != new:
        raise ValueError(
            f"the model assigns a {new} to {name}, which torch.export keeps as a "
            f"{old}; give both one dtype and one shape, or pass that state in and return it"
        )
