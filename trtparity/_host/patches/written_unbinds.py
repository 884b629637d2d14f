"""PyTorch's decompositions freeze every dynamic size of a tensor that is written through `unbind`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced_throughout
from trtparity.graph.constants import written_nodes
from trtparity.graph.copying import copy_program
from trtparity.graph.nodes import argument

aten = torch.ops.aten


def _written_unbinds(program: ExportedProgram) -> set[Node]:
    return {node for node in written_nodes(program.graph.nodes) if node.target is aten.unbind.int}


def _with_selects(program: ExportedProgram) -> ExportedProgram:
    program = copy_program(program)
    for unbind in _written_unbinds(program):
        for part in list(unbind.users):
            # In place, since the signature may refer to its name.
            part.target, part.args = aten.select.int, (unbind.args[0], argument(unbind, "dim"), part.args[1])
        program.graph.erase_node(unbind)
    program.graph_module.recompile()
    return program


def selecting_what_is_written() -> AbstractContextManager[None]:
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:pre_export_lowering")

    def pre_export_lowering(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        return stock_lowering(
            _with_selects(program) if _written_unbinds(program) else program, *args, **kwargs
        )

    return replaced_throughout("torch_tensorrt", stock_lowering, pre_export_lowering)
