"""The caller's model and inputs. Both are only ever read."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from trtparity import progress
from trtparity._host.assumptions.hidden_state import Changes
from trtparity._host.assumptions.model import note_model
from trtparity._host.call.assigned_buffers import with_old_values_apart
from trtparity.checking.inputs.functions import Function, state_behind
from trtparity.checking.inputs.sizes import Sizes, shapes_of, user_inputs
from trtparity.checking.running import devices
from trtparity.checking.running.calls import Call, calls, copies
from trtparity.checking.verdict.compare import repeats
from trtparity.graph.borrowing import borrowed
from trtparity.graph.copying import copy_program
from trtparity.graph.devices import CPU, gpu_of
from trtparity.graph.exporting import export_with_assignments
from trtparity.report import text

_MOST_CALLS = 16
"""How long to wait for a counter in a Python attribute to show in the outputs."""


class InputError(ValueError):
    """The model cannot be run on the given inputs."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _require_values(weights: Iterable[torch.Tensor]) -> None:
    if any(each.is_meta for each in weights):
        raise InputError("the model's weights are on the meta device, and have no values; load them first")


def _device_of(roots: Sequence[torch.nn.Module]) -> torch.device | None:
    found = [each.device for root in roots for each in (*root.parameters(), *root.buffers())]
    return next((each for each in found if each != CPU), CPU) if found else None


def _check_fit(program: ExportedProgram, inputs: Sequence[Any]) -> None:
    """A program guards its sizes itself, but runs on other dtypes as an engine would not."""
    declared = user_inputs(program)
    if len(declared) != len(inputs):
        names = ", ".join(node.name for node in declared)
        raise InputError(f"got {len(inputs)} input(s), but the program takes {len(declared)}: {names}")
    for node, given in zip(declared, inputs, strict=True):
        wanted = node.meta.get("val")
        if not isinstance(wanted, torch.Tensor):
            continue
        if isinstance(given, torch.Tensor) and (given.dtype, given.dim()) == (wanted.dtype, wanted.dim()):
            sizes = zip(wanted.shape, given.shape, strict=True)
            if all(size == actual for size, actual in sizes if isinstance(size, int)):
                continue
        found = (
            f"{given.dtype} {tuple(given.shape)}" if isinstance(given, torch.Tensor) else type(given).__name__
        )
        raise InputError(
            f"input {node.name} is {found}, but the program takes {wanted.dtype} {tuple(wanted.shape)}"
        )


class Subject:
    def __init__(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"args is a {type(args).__name__}; pass a tuple of the model's arguments, as in (x,)"
            )
        self._program: ExportedProgram | None = None
        self.device: torch.device | None = None
        """Where the model is. None if it holds no tensor that says so; then its inputs do."""
        self.changing: list[str] = []
        """The Python attributes that the model changes on every call."""
        self.repeated: list[Call] = []
        """Eager's first two calls on `inputs`, if the second was like the first."""
        self.cuda_is_cpu = False
        """Whether the model names CUDA, on a machine that has none."""
        self._stored: dict[str, Any] = {}
        if isinstance(model, ExportedProgram):
            self._stored = model.state_dict | model.constants
            if dynamic_shapes is not None:
                raise ValueError(
                    "an ExportedProgram already has its dynamic shapes; leave out dynamic_shapes"
                )
            _require_values(model.state_dict.values())
            self._program = with_old_values_apart(copy_program(model))
            self.device = gpu_of(model.graph_module) or CPU
            if self.device != CPU and not torch.cuda.is_available():
                self._program, self.device = move_to_device_pass(self._program, "cpu"), CPU
            model = self._program.module()
        elif not callable(model):
            raise TypeError(
                f"cannot check a {type(model).__name__}; pass a module, a function or an ExportedProgram"
            )
        is_module = isinstance(model, torch.nn.Module)
        self._module = model if is_module else Function(model, len(args), kwargs or ())
        self._state = [model] if is_module else state_behind(model)
        self._roots, self._has_run = [model, *self._state], False
        self._stateful = [each for each in self._state if isinstance(each, torch.nn.Module)]
        _require_values(each for root in self._stateful for each in root.parameters())
        self.device = self.device or _device_of(self._stateful)
        self._dynamic_shapes = dynamic_shapes if is_module else self._module.per_argument(dynamic_shapes)
        # A graph takes keyword arguments in the order of its export.
        self._names = (
            self._program.call_spec.in_spec.child(1).context if self._program else list(kwargs or ())
        )
        self._kwargs = kwargs or {}
        self.inputs, self.structure = self._flattened(args, self._kwargs)
        if self._program is not None:
            _check_fit(self._program, self.inputs)

    def _flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        named = {**{name: kwargs[name] for name in self._names if name in kwargs}, **kwargs}
        inputs, structure = pytree.tree_flatten((tuple(args), named))
        for index, each in enumerate(inputs):
            if isinstance(each, torch.Tensor) and each.is_meta:
                raise InputError(f"input {index} is on the meta device, and has no values; pass real tensors")
        return inputs, structure

    def flat(self, given: Any) -> list[Any]:
        """Another set of inputs: a tuple like `args`, or a pair of `args` and `kwargs`."""
        if isinstance(given, tuple | list):
            is_pair = len(given) == 2 and isinstance(given[0], tuple | list) and isinstance(given[1], Mapping)
            readings: list[Any] = [(given, self._kwargs)]
            if is_pair:
                readings.append(given)
            for args, kwargs in readings:
                inputs, structure = self._flattened(args, kwargs)
                if structure == self.structure:
                    return inputs
        raise TypeError("each of more_inputs must be a tuple like args, or a pair like (args, kwargs)")

    def check_fit(self, program: ExportedProgram, sizes: Sizes, inputs: Sequence[Any]) -> None:
        _check_fit(program, inputs)
        if not sizes.allows(inputs):
            shapes = text.shapes(shapes_of(inputs))
            raise InputError(f"the shapes {shapes} are outside the program's dynamic shapes; widen the Dims")
        if sizes.profile_of(inputs) is None:
            shapes = text.shapes(shapes_of(inputs))
            raise InputError(
                f"the shapes {shapes} are in none of the profiles; add one, or pass other inputs"
            )

    def eager(self, inputs: Sequence[Any], written: Collection[str] = (), count: int = 1) -> list[Call]:
        """That many calls in a row, where the model is. They hold the `written` state, on the CPU."""
        device = self.device or next(
            (each.device for each in inputs if getattr(each, "is_cuda", False)), None
        )

        def state() -> dict[str, torch.Tensor]:
            held = (
                dict(self._module.named_buffers()) | dict(self._module.named_parameters()) if written else {}
            )
            return {name: held[name] for name in written if name in held}

        # Only the first call looks for more modules, since a new hook makes `torch.cond` compile again.
        called, self._has_run = None if self._has_run else self._roots, True
        try:
            with borrowed(self._roots, called=called), devices.exact_on(device), self._device_mode():
                sequence = calls(self._module, inputs, self.structure, self.device, state)
                with progress.part("the model"):
                    made = [next(sequence)]
                    if called is not None and inputs is self.inputs and count == 1:
                        self._try_a_second_call(sequence, made[0])
                    return made if count == 1 else [*made, self._second(sequence, made[0])]
        except Exception as error:
            if devices.is_for_lack_of_a_gpu(error) and not self.cuda_is_cpu:
                self.cuda_is_cpu = True
                return self.eager(inputs, written, count)
            raise InputError(
                f"the model does not run in eager PyTorch on these inputs: {first_line(error)}"
            ) from error

    def _try_a_second_call(self, sequence: Iterator[Call], first: Call) -> None:
        """For most models, this spares the check a new pair of calls. Any doubt is left for that pair."""
        with suppress(Exception):
            if not any(each._version for root in self._stateful for each in root.buffers()):
                before, second = self._attributes(), next(sequence)
                if self._attributes() == before and repeats(second, first):
                    self.repeated = [first, second]

    def _second(self, sequence: Iterator[Call], first: Call) -> Call:
        """The second call or, while Python attributes keep changing, the first whose outputs differ."""
        before, call = self._attributes(), next(sequence)
        self.changing = [name for name, now in self._attributes().items() if before.get(name) != now]
        later = itertools.islice(sequence, _MOST_CALLS if self.changing and not first.state else 0)
        return next((each for each in itertools.chain([call], later) if not repeats(each, first)), call)

    def _attributes(self) -> dict[str, Any]:
        def summary(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.shape, type(value) is torch.Tensor and value.numel() == 1 and repr(value.item())
            return (
                repr(value)
                if isinstance(value, int | float | str)
                else isinstance(value, list) and len(value)
            )

        modules = (each for root in self._stateful for each in root.named_modules(prefix="self"))
        return {f"{path}.{name}": summary(x) for path, module in modules for name, x in vars(module).items()}

    def stored(self) -> dict[str, torch.Tensor]:
        """The caller's own buffers and parameters. Their copies share no memory."""
        return self._stored or dict(self._module.named_buffers()) | dict(self._module.named_parameters())

    def weights(self) -> Iterator[torch.Tensor]:
        """Also those of the modules that a function calls."""
        return (each for root in self._stateful for each in (*root.parameters(), *root.buffers()))

    def merged(self) -> list[int]:
        """The indices of inputs that are the same tensor as an earlier one. `torch.export` merges those."""
        examples = pytree.tree_leaves(self._program.example_inputs) if self._program else self.inputs
        firsts: dict[int, int] = {}
        return [
            at for at, x in enumerate(examples) if torch.is_tensor(x) and firsts.setdefault(id(x), at) != at
        ]

    def _device_mode(self) -> AbstractContextManager[Any]:
        return devices.CudaAsCpu() if self.cuda_is_cpu else nullcontext()

    def export(self, *, notes_changes: bool = False) -> ExportedProgram:
        """With `notes_changes`, the compile itself refuses state that export cannot see."""
        if self._program is not None:
            return copy_program(self._program)
        try:
            return self._traced(Changes() if notes_changes else None)
        except Exception as error:
            if self._has_run or self.cuda_is_cpu or not devices.is_for_lack_of_a_gpu(error):
                raise
        self.cuda_is_cpu = True
        return self.export(notes_changes=notes_changes)

    def _traced(self, changes: Changes | None) -> ExportedProgram:
        args, kwargs = pytree.tree_unflatten(copies(self.inputs, self.device), self.structure)
        # A failing export prints the graph that it has traced so far.
        with (
            borrowed(self._roots, exporting=True),
            self._export_mode(),
            self._device_mode(),
            torch.no_grad(),
            redirect_stderr(io.StringIO()),
            changes.noted_in(self._module) if changes else nullcontext(),
        ):
            program = export_with_assignments(
                self._module, args, kwargs, dynamic_shapes=self._dynamic_shapes, strict=False
            )
        note_model(program, self, Subject._lent, changes)
        return program

    @contextmanager
    def _lent(self, writes_parameters: bool) -> Iterator[torch.nn.Module]:
        with borrowed(self._roots, tracing=not writes_parameters), self._device_mode():
            yield self._module

    def exported_as(self, program: ExportedProgram) -> Subject:
        args, kwargs = pytree.tree_unflatten(self.inputs, self.structure)
        return Subject(program, args, kwargs, None)

    def submodules(self) -> Iterator[torch.nn.Module]:
        return (each for root in self._stateful for each in root.modules())

    def _export_mode(self) -> AbstractContextManager[Any]:
        if any(type(each).__module__.startswith("modelopt.") for each in self.submodules()):
            mode: AbstractContextManager[Any] = sys.modules[
                "modelopt.torch.quantization.utils"
            ].export_torch_mode()
            return mode
        return nullcontext()
