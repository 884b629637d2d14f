"""Lends a model to a call that may change it, and then puts it back as it was."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from trtparity.graph.dispatch import EagerMode
from trtparity.graph.reach import CONTAINERS, Reach, Variable
from trtparity.graph.sizes import shape_env_of

_SMALLEST_WEIGHT = 2**20
"""In bytes. A copy is the safer loan, since it also takes a write through a raw pointer."""
_WRITES_WITHOUT_AN_OP = ("numpy", "apply_", "map_", "map2_")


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


def _is_weight(value: Any) -> bool:
    """A large parameter, or large quantized codes. Other floats may well be state, such as a KV cache."""
    if type(value) not in (torch.Tensor, Parameter) or value.layout != torch.strided or value.is_nested:
        return False
    is_constant = type(value) is Parameter or value.itemsize == 1 or not value.is_floating_point()
    return is_constant and not value.is_meta and not value.is_quantized and value.nbytes >= _SMALLEST_WEIGHT


class _CopyingOnWrite(EagerMode):
    """Saves the bytes of a weight only when an op is about to write to them."""

    def __init__(self) -> None:
        super().__init__()
        self.unwritten: dict[int, torch.Tensor] = {}
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def watch(self, weight: torch.Tensor) -> None:
        self.unwritten[weight.untyped_storage()._cdata] = _bytes_of(weight)

    def undo(self) -> None:
        for memory, contents in reversed(self._saved):
            memory.copy_(contents)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for each in pytree.tree_leaves(_written_arguments(op, args, kwargs)):
            self._save(each)
        return op(*args, **kwargs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in _WRITES_WITHOUT_AN_OP:
                stack.enter_context(mock.patch.object(torch.Tensor, name, self._saving_first(name)))
            with self:
                yield

    def _saving_first(self, name: str) -> Any:
        method = getattr(torch.Tensor, name)

        def saving(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._save(tensor)
            return method(tensor, *args, **kwargs)

        return saving

    def _save(self, value: Any) -> None:
        is_plain = type(value) in (torch.Tensor, Parameter) and value.layout == torch.strided
        if is_plain and (memory := self.unwritten.pop(value.untyped_storage()._cdata, None)) is not None:
            self._saved.append((memory, memory.clone()))


def _written_arguments(op: Any, args: Any, kwargs: Any) -> Any:
    """The body of a `cond` may write to any, and a batch norm does not declare its running statistics."""
    if not isinstance(op, torch._ops.OpOverload) or "batch_norm" in op._schema.name:
        return args, kwargs
    if not op._schema.is_mutable:
        return ()
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False), **kwargs)
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


@contextmanager
def _undoing_writes(values: Iterable[Any], weights: _CopyingOnWrite) -> Iterator[None]:
    """For the tensors and arrays that cannot be swapped for a copy.

    It goes by their bytes, since a norm's kernel and a write to `.data` leave a tensor's version as it is.
    """
    values = list(values)
    arrays = [(each, each.copy()) for each in values if type(each) is np.ndarray and each.flags.writeable]
    plain = (each for each in values if type(each) in (torch.Tensor, Parameter))
    views = [(each, each.detach()) for each in plain if each.layout == torch.strided and not each.is_meta]
    memories = {
        (x.device, x.untyped_storage().data_ptr()): _bytes_of(x) for each, x in views if not _is_weight(each)
    }
    for weight in filter(_is_weight, values):
        weights.watch(weight)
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
        self.weights = _CopyingOnWrite()
        stack.callback(self.weights.undo)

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
        stack.enter_context(_undoing_writes(found.fixed, self.weights))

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
            twin = Parameter(value.detach() if self._tracing else self._lent(value), value.requires_grad)
            vars(twin).update(vars(value))
        elif type(value) is torch.Tensor:
            twin = self._lent(value)
            vars(twin).update(vars(value))
        else:  # a quantization library's own kind of tensor may not survive a copy
            return value
        return self._stand_ins.setdefault(id(value), twin)

    def _lent(self, value: torch.Tensor) -> torch.Tensor:
        if not _is_weight(value):
            return value.detach().clone()
        self.weights.watch(value)
        return value.data  # with a version counter of its own


@contextmanager
def borrowed(
    roots: Sequence[Any],
    *,
    tracing: bool = False,
    exporting: bool = False,
    called: list[torch.nn.Module] | None = None,
) -> Iterator[None]:
    """Gives the modules copies of their tensors. A large weight is copied only if an op writes to it.

    `tracing` is for a call that writes to no parameter, and `exporting` for one whose ops get fake tensors.

    With `called`, a module that the roots do not lead to, such as one that a library hands out, is borrowed
    when it is called, and added to that list.
    """
    with ExitStack() as stack:
        loan = _Loan(stack, tracing or exporting)
        loan.take(roots)
        if called is not None:
            hook = functools.partial(loan.take_when_called, called)
            stack.enter_context(register_module_forward_pre_hook(hook))
        if not exporting and (loan.weights.unwritten or called is not None):
            stack.enter_context(loan.weights.watching())
        yield


@contextmanager
def keeping_attributes(model: torch.nn.Module) -> Iterator[None]:
    """`torch.export` restores what a call replaces, but keeps what it adds, which may be a fake tensor."""
    with ExitStack() as stack:
        for module in model.modules():
            for container in (vars(module), module._buffers):
                stack.callback(_fill, container, _contents(container))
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
