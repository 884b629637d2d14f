"""`torch.export`, mended for a model that assigns to its buffers: in a submodule, export drops the write."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils import _pytree as pytree

from trtparity.graph.borrowing import keeping_attributes
from trtparity.graph.dict_order import depends_on_dict_order
from trtparity.graph.marks import NEEDS_DICT_ORDER, PARAMETERS
from trtparity.graph.nodes import packet, value_of
from trtparity.graph.parameters import parameters_of

_CASTS = (torch.ops.aten.to, torch.ops.aten.type_as)

Assignments = dict[str, tuple[Tensor, Tensor]]
"""The first and the last tensor of each buffer, by its name in the model."""


def export_with_assignments(model: torch.nn.Module, *args: Any, **kwargs: Any) -> ExportedProgram:
    """`torch.export.export`. If the next call would read an assigned buffer, the program writes to it.

    Its module's `meta` also says how the model may be called.
    """
    program, assigned = _export(model, (), args, kwargs)
    buffers, names = program.graph_signature.inputs_to_buffers, _first_names(model)
    inputs = program.graph.find_nodes(op="placeholder")
    read = {names.get(buffers.get(node.name, "")): node for node in inputs if node.users}
    lost = [name for name, pair in assigned.items() if name in read and not _is_a_cast(read[name], *pair)]
    if lost:
        program = _export(model, lost, args, kwargs)[0]
    needs_order = depends_on_dict_order(model, program, lambda: _export(model, lost, args, kwargs)[0])
    program.graph_module.meta.update({PARAMETERS: parameters_of(model), NEEDS_DICT_ORDER: needs_order})
    return program


def _export(
    model: torch.nn.Module, written_back: Collection[str], args: Any, kwargs: Any
) -> tuple[ExportedProgram, Assignments]:
    with keeping_attributes(model), _noting_assignments(model) as (own, inner), ExitStack() as stack:
        if written_back:
            stack.enter_context(
                model.register_forward_hook(lambda _, __, result: _write_back(inner, written_back, result))
            )
        program = torch.export.export(model, *args, **kwargs)
    _aim_assignments(program, list(own))
    return program, inner


def _first_names(model: torch.nn.Module) -> dict[str, str]:
    """A shared module has several paths, and export reads its buffers under any of them."""
    paths = {id(each): path for path, each in model.named_modules()}
    return {
        f"{path}.{name}": f"{paths[id(module)]}.{name}"
        for path, module in model.named_modules(remove_duplicate=False)
        for name in module._buffers
    }


def assignments(graph: Graph) -> list[Any]:
    """The copies that export adds for `self.buffer = new`. Only their names tell them from the model's."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [node for node in copies if node.name.startswith("copy__default")]


def _aim_assignments(program: ExportedProgram, names: list[str]) -> None:
    """Export counts the buffers that are None, and so writes to a later buffer, or to the caller's input.

    `names` are those of the model's own buffers, in the order of their first assignments.
    """
    inputs = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    buffers = {name: inputs[node] for node, name in program.graph_signature.inputs_to_buffers.items()}
    writes = assignments(program.graph)
    for write, name in zip(writes, names, strict=bool(writes)):
        if name in buffers:
            write.update_arg(0, buffers[name])
        else:
            program.graph.erase_node(write)
    if writes:
        program.graph_module.recompile()


def _memory(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _is_a_cast(buffer: Node, old: Tensor, new: Tensor) -> bool:
    """As `self.table = self.table.to(x.dtype)` is, which the program may as well repeat in each call."""
    casts = [value_of(each) for each in buffer.users if packet(each) in _CASTS]
    return str((old.shape, old.stride())) == str((new.shape, new.stride())) and any(
        _memory(each) == _memory(new) for each in (old, *casts)
    )


@contextmanager
def _noting_assignments(model: torch.nn.Module) -> Iterator[tuple[dict[str, None], Assignments]]:
    """Gives the names of the model's own buffers that are assigned, and the assignments in its submodules."""
    # While it traces, a module may be a proxy, which shares the dict of buffers.
    paths = {id(each._buffers): path for path, each in model.named_modules() if each is not model}
    own: dict[str, None] = {}
    assigned: Assignments = {}

    def note(module: torch.nn.Module, name: str, new: Tensor | None) -> None:
        path, old = paths.get(id(module._buffers)), module._buffers.get(name)
        if module._buffers is model._buffers:
            own[name] = None
        elif path and old is not None and new is not None and new is not old:
            first, _ = assigned.get(f"{path}.{name}", (old, old))
            assigned[f"{path}.{name}"] = first, new

    with register_module_buffer_registration_hook(note):
        yield own, assigned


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
