"""The caller's model and inputs. Both are only ever read."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from trtparity.checking.sizes import user_inputs
from trtparity.graph.copying import copy_program

_SMALL = 2**14
"""Parameters up to this size are copied, since learnable quantizers write to theirs. Weights are shared."""
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))


class InputError(ValueError):
    """The model cannot be run on the given inputs."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def private(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function  # export then sees the function's own signature


def _modules_behind(function: Any) -> list[torch.nn.Module]:
    candidates = [getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        candidates += [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        candidates += [*names.nonlocals.values(), *names.globals.values()]
    return [each for each in candidates if isinstance(each, torch.nn.Module)]


@contextmanager
def _on_borrowed_state(roots: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Gives the modules CPU copies of what a forward pass may write, and then their own state back."""
    stand_ins: dict[int, Any] = {}

    def stand_in(tensor: Any) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if tensor is None or (
            is_parameter
            and tensor.is_cpu
            and (tensor.numel() > _SMALL or type(tensor) is not torch.nn.Parameter)
        ):
            return tensor
        if id(tensor) not in stand_ins:
            copied = private(tensor)
            stand_ins[id(tensor)] = (
                torch.nn.Parameter(copied, tensor.requires_grad) if is_parameter else copied
            )
        return stand_ins[id(tensor)]

    def borrowed(value: Any) -> Any:
        if type(value) is list:
            return list(map(borrowed, value))
        if type(value) is dict:
            return {key: borrowed(each) for key, each in value.items()}
        return stand_in(value) if type(value) is torch.Tensor else value

    def restore(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
        vars(module).clear()
        vars(module).update(attributes)

    with ExitStack() as stack:
        for module in dict.fromkeys(each for root in roots for each in root.modules()):
            stack.callback(restore, module, dict(vars(module)))
            own = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
            vars(module).update(borrowed(own))
            for table in ("_parameters", "_buffers"):
                vars(module)[table] = {name: stand_in(each) for name, each in vars(module)[table].items()}
        yield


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
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise ValueError(
                    "an ExportedProgram already has its dynamic shapes; leave out dynamic_shapes"
                )
            self._program = copy_program(model)
            if any(not getattr(node.meta.get("val"), "is_cpu", True) for node in model.graph.nodes):
                self._program = move_to_device_pass(self._program, "cpu")
            model = self._program.module()
        elif not callable(model):
            raise TypeError(
                f"cannot check a {type(model).__name__}; pass a module, a function or an ExportedProgram"
            )
        is_module = isinstance(model, torch.nn.Module)
        self._module = model if is_module else _Function(model)
        self._stateful = [model] if is_module else _modules_behind(model)
        self._dynamic_shapes = dynamic_shapes
        named = dict(kwargs or {})
        if self._program is not None:  # its graph takes keyword arguments in the order of the export
            order = self._program.call_spec.in_spec.child(1).context
            named = {**{name: named[name] for name in order if name in named}, **named}
        self.inputs, self._structure = pytree.tree_flatten((tuple(args), named))
        if self._program is not None:
            _check_fit(self._program, self.inputs)

    def eager(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The flat outputs, and the inputs as the call left them."""
        inputs = [private(each) for each in inputs]
        args, kwargs = pytree.tree_unflatten(inputs, self._structure)
        with _on_borrowed_state(self._stateful), torch.no_grad():
            try:
                return pytree.tree_leaves(self._module(*args, **kwargs)), inputs
            except Exception as error:
                raise InputError(
                    f"the model does not run in eager PyTorch on these inputs: {first_line(error)}"
                ) from error

    def export(self) -> ExportedProgram:
        if self._program is not None:
            return copy_program(self._program)
        args, kwargs = pytree.tree_unflatten([private(each) for each in self.inputs], self._structure)
        with _on_borrowed_state(self._stateful), self._export_mode(), torch.no_grad():
            return torch.export.export(
                self._module, args, kwargs, dynamic_shapes=self._dynamic_shapes, strict=False
            )

    def submodules(self) -> Iterator[torch.nn.Module]:
        return (each for root in self._stateful for each in root.modules())

    def _export_mode(self) -> AbstractContextManager[Any]:
        if any(type(each).__module__.startswith("modelopt.") for each in self.submodules()):
            mode: AbstractContextManager[Any] = sys.modules[
                "modelopt.torch.quantization.utils"
            ].export_torch_mode()
            return mode
        return nullcontext()
