"""The converters, frontends and repairs of each op, whoever registered them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tag
from torch import ops as torch_ops
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[Node, Any], "str | None"]
Scope = Literal["all", "converted", "unconverted"]
"""The nodes of an op that a repair sees: all, those that a converter takes, or those that none takes."""


class Refusal(Exception):
    """Raised by a frontend or a repair to leave its node in PyTorch. Users see the message as the reason."""


@dataclass(frozen=True)
class Registration:
    function: Callable[..., Any]
    rank: int
    number: int
    """Counts up with each registration."""
    check: Check | None = None
    when: Callable[[Node], object] | None = None
    scope: Scope = "all"

    def precedence(self) -> tuple[int, int]:
        """Sorts the winner first."""
        return -self.rank, -self.number


# Each list is in the order of precedence. Names stand for ops whose libraries need not be imported.
converters: dict[OpOverload, list[Registration]] = {}
frontends: dict[str, list[Registration]] = {}
repairs: dict[str | Tag, list[Registration]] = {}
on_change: list[Callable[[], None]] = []

BUILT_IN, INSTALLED, USER = range(3)
_rank = USER
_numbers = itertools.count()


@contextmanager
def registering_as(rank: int) -> Iterator[None]:
    """Built-in and installed code loads late, at the first `enable`, yet must yield to the user's."""
    global _rank
    before, _rank = _rank, rank
    try:
        yield
    finally:
        _rank = before


def is_built_in(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("trtparity.")


def _overloads(op: Any) -> list[Any]:
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads() if not name.endswith("out")]
    op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
    if not isinstance(op, OpOverload | HigherOrderOperator):
        raise TypeError(f"{op!r} is not an operator; pass one such as torch.ops.aten.cumsum.default")
    return [op]


def _dotted(name: str) -> str:
    dotted = name.removeprefix("torch.ops.").replace("::", ".")
    if dotted.count(".") not in (1, 2):
        raise ValueError(f"{name!r} names no operator; write it as in 'mylib.quantize.default'")
    return dotted


def _repair_key(op: Any) -> str:
    """The name of one overload, or of the packet that holds them all."""
    if isinstance(op, str):
        namespace, name, *overload = (dotted := _dotted(op)).split(".")
        # Another library's ops may not be loaded yet.
        if namespace == "aten" and not (
            hasattr(getattr(torch_ops.aten, name, None), *overload or ["overloads"])
        ):
            raise ValueError(f"{op!r} names no operator of PyTorch; check its spelling")
        return dotted
    return str(op if isinstance(op, OpOverloadPacket) else _overloads(op)[0])


def _registers(
    table: dict[Any, list[Registration]], keys: list[Any], **details: Any
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable; decorate a function")
        rank = BUILT_IN if is_built_in(function) else _rank
        registration = Registration(function, rank, next(_numbers), **details)
        for key in keys:
            table[key] = sorted([registration, *table.get(key, [])], key=Registration.precedence)
        _changed()
        return function

    return register


def _changed() -> None:
    for listener in list(on_change):
        listener()


def converter(op: Any, *, check: Check | None = None) -> Callable[[Function], Function]:
    """Registers `function(ctx, target, args, kwargs, name)`, Torch-TensorRT's signature, to convert `op`.

    `check(node, settings)` returns None to accept a node, or the reason to refuse it. The latest
    converter that accepts a node converts it; trtparity's own come last, and Torch-TensorRT's never.
    """
    if check is not None and not callable(check):
        raise TypeError(f"check is {check!r}; pass a function (node, settings) that returns None or a reason")
    return _registers(converters, _overloads(op), check=check)


def frontend(op: Any) -> Callable[[Function], Function]:
    """Registers a function that computes `op` with `trtparity.quantize`, `dequantize` and PyTorch ops.

    It gets the op's arguments: real tensors where they are constants, fake ones otherwise. It raises
    `Refusal` to decline a node. `op` may also be a name such as "mylib.quantize.default".
    """
    if isinstance(op, str):
        name = _dotted(op)
        return _registers(frontends, [name if name.count(".") == 2 else f"{name}.default"])
    return _registers(frontends, [str(each) for each in _overloads(op)])


def repair(op: Any, *, when: Callable[[Node], object] | None = None) -> Callable[[Function], Function]:
    """Registers PyTorch code that replaces the nodes of `op` for which `when(node)` is true.

    It gets the op's arguments as a frontend does. It may call `op` itself, and raises `Refusal` to keep
    the node in PyTorch. All other nodes of `op` reach their converter as before. `op` is an overload,
    a packet such as `torch.ops.aten.div`, or the name of either.
    """
    if when is not None and not callable(when):
        raise TypeError(f"when is {when!r}; pass a function of a node that says whether to repair it")
    return node_repair(_repair_key(op), when=when, scope="all")


def node_repair(
    *ops: Any, when: Callable[[Node], object] | None = None, scope: Scope = "converted"
) -> Callable[[Function], Function]:
    """Registers a repair of several ops; a `torch.Tag` stands for all that have it.

    Unless the scope is "all", as it is for `repair`, the function gets the node before the op's arguments.
    """
    keys = [op if isinstance(op, Tag) else _repair_key(op) for op in ops]
    return _registers(repairs, keys, when=when, scope=scope)


def unregister(function: Callable[..., Any]) -> None:
    """Removes a converter, frontend or repair, which uncovers the one registered before it."""
    tables: list[dict[Any, list[Registration]]] = [converters, frontends, repairs]
    found = [
        (table, key) for table in tables for key in table if any(r.function is function for r in table[key])
    ]
    if not found:
        raise ValueError(f"{function!r} is not registered; pass the function that was decorated")
    for table, key in found:
        table[key] = [each for each in table[key] if each.function is not function]
        if not table[key]:
            del table[key]
    _changed()
