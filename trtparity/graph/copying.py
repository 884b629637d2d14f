"""Copies of graphs and programs that keep their nodes' names."""

from __future__ import annotations

import copy

from torch.export import ExportedProgram
from torch.fx import Graph


def _named_alike(copied: Graph, original: Graph) -> Graph:
    """A copy renames nodes called like Python's built-ins, such as `input`, to which signatures refer."""
    for node, twin in zip(copied.nodes, original.nodes, strict=True):
        node.name = twin.name
    return copied


def copy_graph(graph: Graph) -> Graph:
    """Each node gets a `meta` of its own, with the same values."""
    return _named_alike(copy.deepcopy(graph), graph)


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """Shares only tensors with `program`. Torch-TensorRT's first passes edit the program that they get."""
    # Each private name is read too, so that a PyTorch without it raises, and the copy shares nothing.
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program._graph_module)
    _named_alike(twin.graph, program.graph)
    twin.graph_module.recompile()
    twin._graph_signature = copy.deepcopy(program._graph_signature)
    twin._state_dict, twin._constants = dict(program._state_dict), dict(program._constants)
    return twin
