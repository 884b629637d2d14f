"""Keeps PyTorch's unlifting of a program linear in the number of layers.

`ExportedProgram.module`, which `run_decompositions` calls too, scans all sibling modules for each dot in
each weight's name. Under names without dots it has nothing to scan.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature


def flat_module(program: ExportedProgram) -> Any:
    """`program.module()`, with the state on the root module."""
    return _renamed(program, _flat_names(program)).module()


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """`program.run_decompositions({})`."""
    names = _flat_names(program)
    result = _renamed(program, names).run_decompositions({})
    return _renamed(result, {flat: name for name, flat in names.items()})


def _flat_names(program: ExportedProgram) -> dict[str, str]:
    """A tensor subclass keeps its name, from which export derives those of its inner tensors."""
    return {
        name: name.replace(".", "\N{BULLET}")  # becomes "_" in the names of nodes, as a dot does
        for name, tensor in {**program.state_dict, **program.constants}.items()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
    }


def _renamed(program: ExportedProgram, names: dict[str, str]) -> ExportedProgram:
    def specs(originals: list[Any]) -> list[Any]:
        return [dataclasses.replace(spec, target=names.get(spec.target, spec.target)) for spec in originals]

    renamed, signature = copy.copy(program), program.graph_signature
    renamed._graph_signature = ExportGraphSignature(
        specs(signature.input_specs), specs(signature.output_specs)
    )
    renamed._state_dict = {names.get(name, name): each for name, each in program.state_dict.items()}
    renamed._constants = {names.get(name, name): each for name, each in program.constants.items()}
    return renamed
