"""Export writes `self.buffer = new` as a copy into the old tensor, which then changes under its views."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from trtparity.graph.constants import base_of
from trtparity.graph.copying import copy_program

aten = torch.ops.aten


def assignments(graph: Graph) -> list[Any]:
    """Only its name tells such a copy from one that the model makes itself."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in copies if node.name.startswith("copy__default")]


def _with_old_values_in_use(graph: Graph) -> list[Node]:
    """The assignments to a buffer whose old tensor, or a view of it, is returned or assigned."""
    kept = [*pytree.tree_leaves(graph.output_node().args), *(each.args[1] for each in assignments(graph))]
    bases = {base_of(each) for each in kept if isinstance(each, Node)}
    return [each for each in assignments(graph) if each.args[0] in bases]


def with_old_values_apart(program: ExportedProgram) -> ExportedProgram:
    """A program in which the model works on a clone of such a buffer. The given one stays as it is."""
    if not _with_old_values_in_use(program.graph):
        return program
    program = copy_program(program)
    graph = program.graph
    start = graph.find_nodes(op="placeholder")[-1].next
    for assignment in _with_old_values_in_use(graph):
        buffer = assignment.all_input_nodes[0]
        with graph.inserting_before(start):
            old = graph.call_function(aten.clone.default, (buffer,))
        old.meta = {**assignment.meta, "val": buffer.meta["val"]}
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            for user in [each for each in buffer.users if each not in (old, assignment)]:
                user.replace_input_with(buffer, old)
    program.graph_module.recompile()
    return program
