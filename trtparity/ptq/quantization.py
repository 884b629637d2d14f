"""From a float model to a program with Q/DQ nodes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from trtparity.graph.layers import layer_kind
from trtparity.ptq.activation_scales import ScaleRule
from trtparity.ptq.batches import Call
from trtparity.ptq.calibration import collect
from trtparity.ptq.exclusions import Exclusions
from trtparity.ptq.exporting import Model, check_model, export_functional
from trtparity.ptq.placement import place
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.qdq_insertion import insert_qdq
from trtparity.ptq.saved_histograms import Histograms

aten = torch.ops.aten


def quantize(
    model: Model,
    batches: Iterable[Any] | Histograms,
    *,
    format: str = "int8",
    method: str | None = "auto",
    dynamic_shapes: Any = None,
    exclude: str | Iterable[str] = (),
    embeddings: bool = False,
    percentile: float | None = None,
    scenario: str | None = None,
) -> ExportedProgram:
    """Calibrates a float model and returns it as a program with Q/DQ nodes. `model` stays as it is.

    Args:
        model: A module, which is exported in eval mode for the first batch, or an exported program.
        batches: Yields tensors, tuples of arguments or dicts of keyword arguments, and is read once.
            Or the `Histograms` of an earlier `calibrate`.
        format: "int8" or "fp8".
        method: How activation scales are chosen: "max", "percentile", "mse" or, for FP8, "distribution".
            The default, "auto", is "mse" with corrections for outlier channels and for weight rounding.
        dynamic_shapes: As for `torch.export.export`. Without it, the program has the first batch's shapes.
        exclude: Names of modules, or shell patterns, that stay in float.
        embeddings: Whether to store embedding tables as INT8 too, with a scale for each row.
        percentile: For "percentile", the fraction of magnitudes to keep, in percent; 99.99 by default.
        scenario: For "distribution", "same" (the default) or "p3".
    """
    rule, exclusions = ScaleRule.checked(format, method, percentile, scenario), Exclusions(exclude)
    check_model(model, dynamic_shapes)
    if isinstance(batches, Histograms):
        program, histograms = _export_like(model, batches, dynamic_shapes), batches
        exclusions.check(program)
    else:
        program, histograms = collect(model, batches, exclusions, dynamic_shapes)

    editor = ProgramEditor(program)
    placement = place(editor, exclusions, embeddings=embeddings)
    if not placement.layers and not placement.tables:
        warnings.warn(
            "nothing was quantized: the model has no float convolution or linear layer outside exclude",
            stacklevel=2,
        )
    insert_qdq(editor, placement, histograms, rule)
    _free_views_from_strides(editor.graph)
    return editor.finish()


def _free_views_from_strides(graph: torch.fx.Graph) -> None:
    """Export made views of the reshapes that the traced strides allowed. Attention's vary with its kernel."""
    if any(layer_kind(node) == "attention" for node in graph.nodes):
        for node in graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default


def _export_like(model: Model, histograms: Histograms, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        return export_functional(model, Call((), {}))
    weight = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0))
    example = histograms.example(weight.device)
    try:
        return export_functional(model, example, dynamic_shapes)
    except RuntimeError as error:
        inputs = ", ".join(f"{each.dtype} {tuple(each.shape)}" for each in example.tensors())
        raise ValueError(
            f"the model does not export on the inputs that the histograms were made with ({inputs}): "
            f"{error}. Calibrate this model, or export it yourself and pass the ExportedProgram"
        ) from error
