"""Export writes `self.buffer = new` as a copy into the old tensor, which then changes under its views."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from trtparity.graph.constants import base_of, with_ancestors, written_nodes
from trtparity.graph.copying import copy_program
from trtparity.graph.exporting import assignments

aten = torch.ops.aten


def _without_stray_assignments(program: ExportedProgram) -> ExportedProgram:
    """Where a buffer was None, the user's own export may have aimed an assignment at the caller's input."""
    arguments = set(program.graph_signature.user_inputs)
    if not any(each.args[0].name in arguments for each in assignments(program.graph)):
        return program
    program = copy_program(program)
    changing = {*arguments, *program.graph_signature.inputs_to_buffers}
    for write in (each for each in assignments(program.graph) if each.args[0].name in arguments):
        if any(each.name in changing for each in with_ancestors(write.args[1])):
            raise ValueError(
                f"torch.export has turned an assignment to a buffer into a write to {write.args[0].name}, "
                "since one of the model's buffers was None; give that buffer a tensor before the export"
            )
        program.graph.erase_node(write)
    program.graph_module.recompile()
    return program


def _with_one_name_for_state(program: ExportedProgram) -> ExportedProgram:
    """A shared module's buffer has a name for each path, and PyTorch cannot decompose a write to it."""
    names, stored = program.graph_signature.inputs_to_buffers, program.state_dict | program.constants
    buffers = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    written = {id(stored[names[node.name]]) for node in written_nodes(program.graph.nodes) if node in buffers}
    unread = (names[node.name] for node in buffers if not node.users)
    if not (twins := [name for name in unread if id(stored[name]) in written]):
        return program
    program = copy_program(program)
    for name in twins:
        (program.state_dict if name in program.state_dict else program.constants)[name] = stored[name].clone()
    return program


def _with_old_values_in_use(graph: Graph) -> list[Node]:
    """The assignments to a buffer whose old tensor, or a view of it, is returned or assigned."""
    kept = [*pytree.tree_leaves(graph.output_node().args), *(each.args[1] for each in assignments(graph))]
    bases = {base_of(each) for each in kept if isinstance(each, Node)}
    return [each for each in assignments(graph) if each.args[0] in bases]


def with_old_values_apart(program: ExportedProgram) -> ExportedProgram:
    """A program in which the model works on a clone of such a buffer. The given one stays as it is."""
    program = _with_one_name_for_state(_without_stray_assignments(program))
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
