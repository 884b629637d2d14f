"""Exports the caller's model, and leaves it as it was."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export import ExportedProgram

from trtparity.graph.exporting import export_with_assignments
from trtparity.ptq.batches import Call
from trtparity.ptq.flat_names import functionalized

Model = torch.nn.Module | ExportedProgram


def check_model(model: object, dynamic_shapes: Any) -> None:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(f"the model is a {type(model).__name__}; pass an nn.Module or an ExportedProgram")
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise ValueError(
            "an ExportedProgram keeps its shapes; pass dynamic_shapes to torch.export.export instead"
        )


def export_functional(model: Model, call: Call, dynamic_shapes: Any = None) -> ExportedProgram:
    """The model in eval mode, as a graph without in-place ops."""
    if isinstance(model, torch.nn.Module):
        _check_arguments(model, call)
        # The flags directly: an overridden `train` may do more, and an exported module's raises.
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            program = export_with_assignments(model, call.args, call.kwargs, dynamic_shapes=dynamic_shapes)
        finally:
            for module in training:
                module.training = True
    else:
        program = model
    return functionalized(program)


def _check_arguments(model: torch.nn.Module, call: Call) -> None:
    try:
        inspect.signature(model.forward).bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise ValueError(
            f"a batch does not fit {type(model).__name__}.forward: {error}. Yield the model's arguments "
            "alone; to drop labels, pass (inputs for inputs, labels in loader)"
        ) from None
