"""Lends a model to a call that may change it, and then puts it back as it was."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from trtparity.graph.reach import CONTAINERS, Reach, Variable
from trtparity.graph.sizes import shape_env_of


def _contents(container: Any) -> list[Any]:
    """Flat, so that two of them compare item by item."""
    return (
        [each for item in container.items() for each in item] if isinstance(container, dict) else [*container]
    )


def _fill(container: Any, contents: list[Any]) -> None:
    """In place, since the handle of a hook refers to its very dict."""
    present = _contents(container)
    if len(present) == len(contents) and all(a is b for a, b in zip(present, contents, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@contextmanager
def _undoing_writes(values: Iterable[Any]) -> Iterator[None]:
    """For the tensors and arrays that cannot be swapped for a copy.

    It goes by their bytes, since a norm's kernel and a write to `.data` leave a tensor's version as it is.
    """
    values = list(values)
    arrays = [(each, each.copy()) for each in values if type(each) is np.ndarray and each.flags.writeable]
    plain = (each for each in values if type(each) in (torch.Tensor, Parameter))
    views = [(each, each.detach()) for each in plain if each.layout == torch.strided and not each.is_meta]
    memories = {(x.device, x.untyped_storage().data_ptr()): _bytes_of(x) for _, x in views}
    saved = [(each, each.clone()) for each in memories.values()]
    try:
        yield
    finally:
        for array, before in arrays:
            np.copyto(array, before)
        for memory, contents in saved:
            if not torch.equal(memory, contents):
                memory.copy_(contents)
        for tensor, view in views:
            if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (
                view.data_ptr(),
                view.shape,
                view.stride(),
            ):
                tensor.data = view


def _put_back(variable: Variable, value: Any) -> None:
    if variable.get() is not value:
        variable.set(value)


class _Loan:
    def __init__(self, stack: ExitStack, tracing: bool) -> None:
        self._stack, self._tracing, self._thread = stack, tracing, threading.get_ident()
        self._reach, self._stand_ins = Reach(), dict[int, Any]()

    def take(self, roots: Sequence[Any]) -> None:
        found, stack = self._reach.beyond(roots), self._stack
        for variable in found.variables:
            stack.callback(_put_back, variable, variable.get())
        for module in (each for each in found.objects if isinstance(each, torch.nn.Module)):
            stack.callback(object.__setattr__, module, "__class__", type(module))
        for container in (each for each in found.objects if isinstance(each, CONTAINERS)):
            contents = _contents(container)
            stack.callback(_fill, container, contents)
            if isinstance(container, dict):
                for key, value in zip(contents[::2], contents[1::2], strict=True):
                    if (twin := self._stand_in(value)) is not value:
                        container[key] = twin
            elif not isinstance(container, set):
                _fill(container, [self._stand_in(each) for each in contents])
        stack.enter_context(_undoing_writes(found.fixed))

    def take_when_called(self, called: list[torch.nn.Module], module: torch.nn.Module, _: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != self._thread:
            return
        if not self._reach.has(module) and not isinstance(module, torch.fx.GraphModule):
            called.append(module)
            self.take([module])

    def _stand_in(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        twin: Any
        if isinstance(value, torch.Tensor) and is_lazy(value):
            lazy: Any = type(value)
            twin = lazy(value.requires_grad, dtype=value.dtype)
        elif type(value) is Parameter:
            twin = Parameter(value.detach() if self._tracing else value.detach().clone(), value.requires_grad)
            vars(twin).update(vars(value))
        elif type(value) is torch.Tensor:
            twin = value.detach().clone()
            vars(twin).update(vars(value))
        else:  # a quantization library's own kind of tensor may not survive a copy
            return value
        return self._stand_ins.setdefault(id(value), twin)


@contextmanager
def borrowed(
    roots: Sequence[Any], *, tracing: bool = False, called: list[torch.nn.Module] | None = None
) -> Iterator[None]:
    """Gives the modules copies of their tensors. A trace writes to no parameter, so it shares those.

    With `called`, a module that the roots do not lead to, such as one that a library hands out, is borrowed
    when it is called, and added to that list.
    """
    with ExitStack() as stack:
        loan = _Loan(stack, tracing)
        loan.take(roots)
        if called is not None:
            hook = functools.partial(loan.take_when_called, called)
            stack.enter_context(register_module_forward_pre_hook(hook))
        yield


@contextmanager
def keeping_buffers(model: torch.nn.Module) -> Iterator[None]:
    """`torch.export` leaves a fake tensor in each buffer that was None, or new, and that the model fills."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(_fill, module._buffers, _contents(module._buffers))
        yield


@contextmanager
def keeping_dynamic_sizes(program: ExportedProgram) -> Iterator[None]:
    """Copies of a program share what is known of its sizes, where a decomposition may freeze one."""
    shape_env = shape_env_of(program.graph.nodes)
    facts = vars(shape_env) if shape_env else {}
    containers = [(each, _contents(each)) for each in facts.values() if isinstance(each, CONTAINERS)]
    try:
        yield
    finally:
        for container, contents in containers:
            _fill(container, contents)
        if shape_env:  # its caches are keyed by this counter, and in a newer PyTorch by more like it
            for name in {"_version_counter", *(each for each in facts if each.endswith("_version_counter"))}:
                facts[name] += 1
