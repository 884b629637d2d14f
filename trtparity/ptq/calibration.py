"""Runs the batches through the float model and collects a histogram per quantized tensor."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from trtparity.ptq.batches import Call, calls, resized, with_progress
from trtparity.ptq.channel_statistics import ChannelStatistics
from trtparity.ptq.exclusions import Exclusions
from trtparity.ptq.exporting import Model, check_model, export_functional
from trtparity.ptq.flat_names import flat_module
from trtparity.ptq.histogram import Histogram
from trtparity.ptq.observers import add_observers
from trtparity.ptq.placement import place
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.saved_histograms import Histograms, describe

_NO_BATCHES = (
    "there are no batches to calibrate on; pass at least one batch, "
    "and a fresh generator if this one has been used"
)


def calibrate(model: Model, batches: Iterable[Any], *, exclude: str | Iterable[str] = ()) -> Histograms:
    """The histograms that `quantize` needs. They serve every format and method, and can be saved."""
    check_model(model, None)
    return collect(model, batches, Exclusions(exclude), None)[1]


def collect(
    model: Model, batches: Iterable[Any], exclusions: Exclusions, dynamic_shapes: Any
) -> tuple[ExportedProgram, Histograms]:
    """The float program, exported for the first batch, and its histograms."""
    stream = calls(batches)
    first = next(stream, None)
    if first is None:
        raise ValueError(_NO_BATCHES)
    program = export_functional(model, first.copy(), dynamic_shapes)
    exclusions.check(program)
    calibrator = _Calibrator(model, program, first, exclusions)
    with torch.no_grad():
        for index, call in enumerate(itertools.chain([first], stream)):
            calibrator.run(index, call)
    return program, Histograms(calibrator.histograms, calibrator.channels, describe(first))


def collect_on_one_graph(
    model: Model, batches: list[Call], exclusions: Exclusions
) -> tuple[ExportedProgram, Histograms, list[Call]]:
    """As `collect`, with a program for all the batches' shapes. Also gives the calls that it takes."""
    if not batches:
        raise ValueError(_NO_BATCHES)
    largest = max(batches, key=lambda call: sum(tensor.numel() for tensor in call.tensors()))
    varying = set().union(*(_varying_axes(call, largest) for call in batches))
    program = _export_varying(model, largest.copy(), varying)
    exclusions.check(program)
    calibrator = _Calibrator(model, program, largest, exclusions)
    with torch.no_grad():
        taken = [calibrator.run(index, call) for index, call in enumerate(with_progress(batches))]
    if missed := taken.count([]):
        warnings.warn(
            f"the model does not export for the shapes of all batches at once, so {missed} of {len(batches)} "
            "only calibrate it and are not measured; give the batches one shape",
            stacklevel=3,
        )
    histograms = Histograms(calibrator.histograms, calibrator.channels, describe(largest))
    return program, histograms, list(itertools.chain.from_iterable(taken))


def _varying_axes(call: Call, other: Call) -> set[tuple[int, int]]:
    """Each as the position of its tensor, and the axis."""
    return {
        (position, axis)
        for position, pair in enumerate(zip(call.tensors(), other.tensors(), strict=False))
        for axis, (size, other_size) in enumerate(zip(pair[0].shape, pair[1].shape, strict=False))
        if size != other_size
    }


def _export_varying(model: Model, call: Call, varying: set[tuple[int, int]]) -> ExportedProgram:
    if not varying:
        return export_functional(model, call)
    shapes = ShapesCollection()
    for position, tensor in enumerate(call.tensors()):
        shapes[tensor] = {
            axis: Dim.AUTO
            for axis, size in enumerate(tensor.shape)
            if (position, axis) in varying and size > 1  # export fixes the others, and logs it
        }
    try:
        return export_functional(model, call, shapes)
    except Exception:  # some models export with fixed shapes only; a real fault shows again below
        return export_functional(model, call)


class _NotFiniteError(ValueError):
    pass


class _Calibrator:
    def __init__(self, model: Model, program: ExportedProgram, first: Call, exclusions: Exclusions) -> None:
        self.histograms: dict[str, Histogram] = {}
        self.channels: dict[str, ChannelStatistics] = {}
        self._channel_axes: dict[str, int] = {}
        self._model, self._program, self._first, self._exclusions = model, program, first, exclusions
        self._maybe_masked: set[str] = set()
        self._varying: set[tuple[int, int]] = set()
        self._batch = 0
        self._main = self._observed(program, first)
        self._for_other_shapes: torch.nn.Module | None = None

    def run(self, index: int, call: Call) -> list[Call]:
        """Gives the batch as the first program takes it; nothing if it needed another export."""
        self._batch = index
        try:
            return self._run(call)
        except (_NotFiniteError, torch.OutOfMemoryError):
            raise
        except (AssertionError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            shapes = [tuple(tensor.shape) for tensor in call.tensors()]
            raise ValueError(
                f"batch {index}, with shapes {shapes}, does not run: {str(error).rstrip('.')}. "
                "Give every batch the arguments, dtypes and device that the model takes"
            ) from error

    def _run(self, call: Call) -> list[Call]:
        if call.tensors() and not any(tensor.numel() for tensor in call.tensors()):
            raise ValueError("it is empty")
        if _runs(self._main, call.copy()):
            return [call]
        if isinstance(self._model, ExportedProgram):
            parts = list(resized(call, self._fixed_batch_size()))
            for part in map(Call.copy, parts):
                self._main(*part.args, **part.kwargs)
            return parts
        if self._for_other_shapes is None or not _runs(self._for_other_shapes, call):
            # One more graph at a time, however many shapes the batches have.
            self._varying |= _varying_axes(call, self._first)
            self._for_other_shapes = self._observed(_export_varying(self._model, call, self._varying), call)
            self._for_other_shapes(*call.args, **call.kwargs)
        return []

    def _fixed_batch_size(self) -> int:
        inputs = self._program.graph_signature.user_inputs
        values = [node.meta.get("val") for node in self._program.graph.nodes if node.name in inputs]
        size = next(
            (len(v) if type(v.shape[0]) is int else None for v in values if getattr(v, "ndim", 0)), None
        )
        if size is None:
            raise ValueError("it lies outside the dynamic shapes that the program was exported with")
        return size

    def _observed(self, program: ExportedProgram, example: Call) -> torch.nn.Module:
        editor = ProgramEditor(program)
        placement = place(editor, self._exclusions)
        for name in placement.names.values():
            self.histograms.setdefault(name, Histogram())
        self._channel_axes.update(placement.channel_axes)
        self._maybe_masked |= placement.only_max_pooled
        folded = editor.finish(share_weights=True)
        if not folded.example_inputs:  # without them, the module does not check the shapes of its inputs
            folded.example_inputs = example.args, example.kwargs
        module: torch.fx.GraphModule = flat_module(folded)
        add_observers(module, placement, self._record)
        return module

    def _record(self, name: str, values: torch.Tensor) -> None:
        if name in self._maybe_masked:
            values = values[values != -torch.inf]
        try:
            self.histograms[name].add(values)
        except FloatingPointError as error:
            raise _NotFiniteError(
                f"batch {self._batch} (counting from 0) puts {error} into the tensor {name!r}; "
                "clean or drop that batch, or pass the layer's name in exclude"
            ) from None
        if name in self._channel_axes and values.numel():
            seen = ChannelStatistics.of(values, self._channel_axes[name])
            self.channels[name] = self.channels[name].merged(seen) if name in self.channels else seen


def _runs(module: torch.nn.Module, call: Call) -> bool:
    """False if the graph was exported for other shapes. Its guards run before any observer does."""
    try:
        module(*call.args, **call.kwargs)
    except (AssertionError, RuntimeError) as error:
        if not str(error).startswith(("Guard failed", "Expected input at")):  # the second up to PyTorch 2.8
            raise
        return False
    return True
