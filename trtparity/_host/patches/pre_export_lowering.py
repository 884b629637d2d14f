"""Wraps the last step before the decompositions, to save what they would erase or get wrong."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trtparity._host.call.assigned_buffers import with_old_values_apart
from trtparity._host.call.signature import read_early, read_program
from trtparity._host.call.windows import respell_written_unfolds, written_unfolds
from trtparity._host.loading import upstream
from trtparity._host.patches.view_decomposition import STRIDED, keep_layouts
from trtparity._host.patching import replaced_throughout
from trtparity.graph.calls import calls_of, retarget
from trtparity.graph.constants import written_nodes
from trtparity.graph.copying import copy_program
from trtparity.graph.nodes import argument
from trtparity.graph.sizes import mend_derived_sizes

aten = torch.ops.aten

_ERASED_ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.default)


def patch() -> AbstractContextManager[None]:
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:pre_export_lowering")

    def pre_export_lowering(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        program = with_old_values_apart(program)
        mend_derived_sizes(program.graph.nodes)
        read_early.set(read_program(program))
        program = _with_selects_for_written_unbinds(program)
        program, assertions = _with_assertions_hidden(program)
        program = stock_lowering(program, *args, **kwargs)
        retarget(assertions)
        return _with_strided_views_kept(program)

    return replaced_throughout("torch_tensorrt", stock_lowering, pre_export_lowering)


def _with_strided_views_kept(program: ExportedProgram) -> ExportedProgram:
    if calls_of(program.graph_module, *STRIDED) or written_unfolds(program.graph_module):
        program = copy_program(program)
        keep_layouts(program.graph_module)
        respell_written_unfolds(program.graph_module)
    return program


def _written_unbinds(program: ExportedProgram) -> set[Node]:
    return {node for node in written_nodes(program.graph.nodes) if node.target is aten.unbind.int}


def _with_selects_for_written_unbinds(program: ExportedProgram) -> ExportedProgram:
    """PyTorch's decompositions freeze every dynamic size of a tensor that is written through `unbind`."""
    if not _written_unbinds(program):
        return program
    program = copy_program(program)
    for unbind in _written_unbinds(program):
        for part in list(unbind.users):
            # The node is changed in place, since the graph's signature may refer to its name.
            part.target, part.args = aten.select.int, (unbind.args[0], argument(unbind, "dim"), part.args[1])
        program.graph.erase_node(unbind)
    program.graph_module.recompile()
    return program


def _with_assertions_hidden(program: ExportedProgram) -> tuple[ExportedProgram, dict[Node, Any]]:
    """Torch-TensorRT erases assertions. Also returns each hidden node with its real target."""
    if not calls_of(program.graph_module, *_ERASED_ASSERTIONS):
        return program, {}
    program = copy_program(program)
    targets = {node: node.target for node in calls_of(program.graph_module, *_ERASED_ASSERTIONS)}
    for node in targets:
        node.target = torch._assert_async  # no pass looks for it, and FX does not take it for dead code
    return program, targets
