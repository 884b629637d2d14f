"""The tests that a compiled module makes before it computes. Each error names the argument."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.fx import Proxy
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.condition_source import arguments_in, first_failure, in_words

GUARDS: dict[str, Any] = {}


def _guard(test: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.load` traces a module's code to get its graph back, and then the guard becomes a node."""

    @functools.wraps(test)
    def guard(*args: Any) -> Any:
        if isinstance(args[-1], Proxy):
            return args[-1].tracer.create_proxy("call_function", guard, args, {})
        return test(*args)

    return GUARDS.setdefault(test.__name__, guard)


def _refuse(name: str, found: str, compiled: str) -> NoReturn:
    raise ValueError(
        f"{name} is {found}, but this module was compiled for {compiled}; "
        "pass a matching argument, or compile the model again"
    )


def _differs(value: Any, other: Any) -> bool:
    """NaN is itself, and -0.0 is not 0.0."""
    return value is not other and (type(value) is not type(other) or repr(value) != repr(other))


@_guard
def require_frozen(name: str, frozen: Any, value: Any) -> None:
    if _differs(value, frozen):
        _refuse(name, f"{value!r:.80}", f"{frozen!r}, which torch.export froze")


@_guard
def require_default(name: str, default: Any, value: Any) -> None:
    if _differs(value, default):
        found = "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.80}"
        _refuse(name, found, "a call without it" if default is ... else f"its default, {default!r}")


@_guard
def require_given(name: str, value: Any) -> None:
    if value is ...:
        _refuse(name, "left out", "a call with it")


@_guard
def require_shape(name: str, dtype: str, ranges: Sequence[tuple[int, int | None]], value: Any) -> Any:
    """Returns the tensor. As for an engine, a number may stand for one."""
    tensor = value
    if isinstance(value, int | float):
        tensor = torch.tensor(value, dtype=torch.float64 if dtype == "torch.float64" else None)
    if not isinstance(tensor, torch.Tensor):
        _refuse(name, f"{value!r:.80}", "a tensor")
    sizes = zip(ranges, tensor.shape, strict=False)
    fits = all(low <= size and (high is None or size <= high) for (low, high), size in sizes)
    if not fits or tensor.dim() != len(ranges) or str(tensor.dtype) != dtype:
        shape = ", ".join(str(low) if low == high else f"{low} to {high or 'any'}" for low, high in ranges)
        _refuse(name, f"{tensor.dtype} {list(tensor.shape)}", f"{dtype} [{shape}]")
    return tensor


@_guard
def require_sizes(conditions: tuple[str, ...], names: Sequence[str], *args: Any) -> None:
    if failed := first_failure(conditions, args):
        used = {at: args[at] for at in arguments_in(failed)}
        found = (
            f"{names[at]} {f'has the shape {list(x.shape)}' if torch.is_tensor(x) else f'is {x}'}"
            for at, x in used.items()
        )
        raise ValueError(
            f"{' and '.join(found)}, but torch.export traced the model for {in_words(failed, names)}; "
            "pass arguments that meet this condition, or export the model again with these as the examples"
        )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _addresses(tensor: torch.Tensor) -> Any:
    """An array at the tensor's address, which must never be read."""
    strides = [each * tensor.itemsize for each in tensor.stride()]
    layout = {"shape": (*tensor.shape,), "strides": (*strides,), "typestr": f"|V{tensor.itemsize}"}
    interface = {**layout, "data": (tensor.data_ptr(), True), "version": 3}
    return np.asarray(type("Addresses", (), {"__array_interface__": interface})())


def overlapping(tensors: Mapping[str, Any], written: Collection[str]) -> tuple[str, str] | None:
    """A written tensor, and another that has an element in the same memory."""
    plain = (torch.Tensor, torch.nn.Parameter)
    spans = sorted((_span(x), name) for name, x in tensors.items() if type(x) in plain and x.numel())
    for at, ((_, end), name) in enumerate(spans):
        for later in range(at + 1, len(spans)):
            (start, _), other = spans[later]
            if start >= end:
                break
            if (name in written or other in written) and np.shares_memory(
                _addresses(tensors[name]), _addresses(tensors[other])
            ):
                return (name, other) if name in written else (other, name)
    return None


@_guard
def require_apart(written: Collection[str], names: Sequence[str], *tensors: Any) -> None:
    if pair := overlapping(dict(zip(names, tensors, strict=True)), written):
        raise ValueError(
            f"the model writes to {pair[0]}, which shares memory with {pair[1]} in this call, and the "
            f"compiled module would read the old values of {pair[1]}; pass a clone of one of them"
        )


@_guard
def require_equal(name: str, other_name: str, value: Any, other: Any) -> None:
    if value is not other and not (value.shape == other.shape and torch.equal(value, other)):
        raise ValueError(
            f"{name} differs from {other_name}, but one tensor was the example of both, and torch.export "
            "merged them; export with a separate tensor for each, as in x.clone()"
        )


@_guard
def require_leaves(name: str, count: int, value: Any) -> None:
    """FX takes the elements that it knows from a list or a dict, and ignores the rest."""
    if value is None:
        _refuse(name, "None", f"a container of {count} value(s)")
    if (found := len(pytree.tree_leaves(value))) != count:
        _refuse(name, f"a {type(value).__name__} that holds {found} value(s)", str(count))


@_guard
def require_order(name: str, paths: list[str], value: Any) -> None:
    if (found := [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(value)]) != paths:
        _refuse(name, f"in the order {', '.join(found)}", f"the order {', '.join(paths)}")


@_guard
def require_keywords(names: list[str], keywords: dict[str, Any]) -> None:
    if list(keywords) != names:
        _refuse("**kwargs", ", ".join(keywords) or "empty", f"{', '.join(names)}, in that order")
