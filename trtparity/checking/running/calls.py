"""Calls a model or a compiled module as its user would, and keeps what each call returned and left behind."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtparity.checking.running.cuda_kernels import CudaKernels


class Call(NamedTuple):
    outputs: list[Any]
    """The leaves of the result."""
    inputs: list[Any]
    """As the call left them."""
    state: Mapping[str, Tensor] = {}
    """The buffers and parameters that the program writes, as the call left them."""
    before: Mapping[str, Tensor] = {}
    """The same, as the call found them."""
    structure: Any = None
    """How the outputs nest."""
    shared: Mapping[int, str] = {}
    """For each output that aliases another tensor, what the report calls that tensor."""

    def results(self) -> dict[str, Tensor]:
        """The outputs, inputs and state that are tensors, by their names in the report."""
        numbers = [torch.tensor(each) if type(each) is float else each for each in self.outputs]
        named = {f"output {index}": each for index, each in enumerate(numbers)}
        named |= {f"input {index}, after the call": each for index, each in enumerate(self.inputs)}
        named |= {f"self.{name}, after the call": each for name, each in self.state.items()}
        return {name: each for name, each in named.items() if isinstance(each, Tensor)}


def cpu_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _memory(value: Any) -> int | None:
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return value.untyped_storage()._cdata if is_plain else None


def copies(inputs: Sequence[Any], device: torch.device | None) -> list[Any]:
    """On `device`, as Torch-TensorRT would pass them. A 0-d CPU tensor goes with any."""

    def copied(x: Tensor) -> Tensor:
        stays = device in (None, x.device) or (x.is_cpu and not x.dim())
        return x.detach().clone() if stays else x.detach().to(device)

    return [copied(each) if isinstance(each, Tensor) else each for each in inputs]


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def is_from_the_call(error: BaseException) -> bool:
    """Whether the error comes from the model or the compiled module, and not from the check around it."""
    return any(frame.f_code is _call.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def calls(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    structure: Any,
    device: torch.device | None,
    state: Callable[[], Mapping[str, Tensor]],
) -> Iterator[Call]:
    """Makes call after call, each on fresh copies of the inputs, which share memory as the inputs do."""
    memories = list(filter(None, map(_memory, inputs)))
    are_views = len(set(memories)) < len(memories) and all(
        device in (None, each.device) for each in inputs if isinstance(each, Tensor)
    )
    earlier: list[Any] = []
    after = {name: cpu_copy(each) for name, each in state().items()}
    while True:
        given = copies(inputs, device)
        if are_views:
            given = copy.deepcopy([each.detach() if isinstance(each, Tensor) else each for each in inputs])
        args, kwargs = pytree.tree_unflatten(given, structure)
        with torch.no_grad(), CudaKernels():
            outputs, nesting = pytree.tree_flatten(_call(function, args, kwargs))
        owners = {_memory(each): "an output of the call before" for each in earlier}
        owners |= {_memory(each): f"input {index}" for index, each in enumerate(given)}
        owners |= {_memory(each): f"self.{name}" for name, each in state().items()}
        shared = {
            index: owners[at] for index, each in enumerate(outputs) if (at := _memory(each)) and at in owners
        }
        earlier, before, after = outputs, after, {name: cpu_copy(each) for name, each in state().items()}
        yield Call(list(map(cpu_copy, outputs)), list(map(cpu_copy, given)), after, before, nesting, shared)
