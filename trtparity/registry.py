"""The converters and the rules of each op, whoever registered them.

A converter builds a node from TensorRT layers. A rule replaces a node with other nodes.
"""

from __future__ import annotations

import enum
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
When = Callable[[Node], object]
Scope = Literal["all", "converted", "unconverted"]
"""The nodes of an op that a rule sees: all, those that a converter takes, or those that none takes."""

BUILT_IN, INSTALLED, USER = range(3)


class Stage(enum.Enum):
    """When a rule applies, the earliest first. `lowering/pipeline.py` puts the stages among the passes."""

    DECOMPOSITION = enum.auto()
    """Replaces an entry of Torch-TensorRT's decomposition table, which runs before any pass sees the op."""
    NORMALIZATION = enum.auto()
    """Writes an op as the ops that the passes know. Its function takes the graph and the node."""
    FRONTEND = enum.auto()
    """Writes a library's quantize op as trtparity's own."""
    REPAIR = enum.auto()
    """Replaces a node that Torch-TensorRT gets wrong or does not convert."""
    LATE_DECOMPOSITION = enum.auto()
    """Breaks up an op that was kept whole for the repairs. Its function takes the graph and the node."""
    GPU_WORKAROUND = enum.auto()
    """Avoids a layer that is reported to give other values on a GPU than TensorRT documents."""


class Refusal(Exception):
    """Raised by a frontend or a repair to leave its node in PyTorch. Users see the message as the reason."""


@dataclass(frozen=True)
class Registration:
    function: Callable[..., Any]
    rank: int
    number: int
    """Counts up with each registration."""

    def precedence(self) -> tuple[int, int]:
        """Sorts the winner first."""
        return -self.rank, -self.number


@dataclass(frozen=True)
class Converter(Registration):
    check: Check | None


@dataclass(frozen=True)
class Rule(Registration):
    ops: tuple[Any, ...]
    stage: Stage
    when: When | None
    scope: Scope

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # a partial has no name
        return getattr(function, "__name__", type(function).__name__)


# Each list is in the order of precedence.
converters: dict[OpOverload, list[Converter]] = {}
rules: dict[tuple[Stage, str | Tag], list[Rule]] = {}
"""By stage, and by a tag or an op's name. With a name, the op's library need not be imported."""
on_change: list[Callable[[], None]] = []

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


def _name_of(op: Any) -> str:
    """The name of one overload, or of the packet that holds them all."""
    if isinstance(op, str):
        return _dotted(op)
    return str(op if isinstance(op, OpOverloadPacket) else _overloads(op)[0])


def _check_spelling(op: str) -> None:
    """Only for PyTorch's ops, since another library's may not be loaded yet."""
    namespace, name, *overload = _dotted(op).split(".")
    if namespace == "aten" and not hasattr(getattr(torch_ops.aten, name, None), *overload or ["overloads"]):
        raise ValueError(f"{op!r} names no operator of PyTorch; check its spelling")


def _registers(
    table: dict[Any, list[Any]], keys: list[Any], kind: type[Registration], **details: Any
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable; decorate a function")
        rank = BUILT_IN if is_built_in(function) else _rank
        registration = kind(function, rank, next(_numbers), **details)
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
    return _registers(converters, _overloads(op), Converter, check=check)


def rule(
    *ops: Any, stage: Stage, when: When | None = None, scope: Scope = "all"
) -> Callable[[Function], Function]:
    """Registers a function that replaces the nodes of `ops` for which `when(node)` is true.

    An op is an overload, a packet, the name of either, or a `torch.Tag` for all ops that have it. The
    function is PyTorch code with the op's arguments, except where `Stage` says otherwise. With a scope
    other than "all", it gets the node before those arguments.
    """
    if stage is Stage.DECOMPOSITION and (when or scope != "all"):
        raise ValueError("a decomposition runs before there is a node to ask `when` or `scope` about")
    keys = [(stage, op if isinstance(op, Tag) else _name_of(op)) for op in ops]
    return _registers(rules, keys, Rule, ops=ops, stage=stage, when=when, scope=scope)


def rules_at(stage: Stage) -> list[Rule]:
    """Each once, the winner first."""
    found = {each.number: each for (at, _), entries in rules.items() if at is stage for each in entries}
    return sorted(found.values(), key=Registration.precedence)


def is_frontend_op(op: Any) -> bool:
    """`op` is an overload or its name."""
    return (Stage.FRONTEND, str(op)) in rules


def frontend(op: Any) -> Callable[[Function], Function]:
    """Registers a function that computes `op` with `trtparity.quantize`, `dequantize` and PyTorch ops.

    It gets the op's arguments: real tensors where they are constants, fake ones otherwise. It raises
    `Refusal` to decline a node. `op` may also be a name such as "mylib.quantize.default".
    """
    if isinstance(op, str):
        name = _dotted(op)
        return rule(name if name.count(".") == 2 else f"{name}.default", stage=Stage.FRONTEND)
    return rule(*_overloads(op), stage=Stage.FRONTEND)


def repair(op: Any, *, when: When | None = None) -> Callable[[Function], Function]:
    """Registers PyTorch code that replaces the nodes of `op` for which `when(node)` is true.

    It gets the op's arguments as a frontend does. It may call `op` itself, and raises `Refusal` to keep
    the node in PyTorch. All other nodes of `op` reach their converter as before. `op` is an overload,
    a packet such as `torch.ops.aten.div`, or the name of either.
    """
    if when is not None and not callable(when):
        raise TypeError(f"when is {when!r}; pass a function of a node that says whether to repair it")
    if isinstance(op, str):
        _check_spelling(op)
    return rule(_name_of(op), stage=Stage.REPAIR, when=when)


def node_repair(
    *ops: Any, when: When | None = None, scope: Scope = "converted"
) -> Callable[[Function], Function]:
    """Registers a repair of several ops, which gets the node before the op's arguments. See `rule`."""
    for op in ops:
        if isinstance(op, str):
            _check_spelling(op)
    return rule(*ops, stage=Stage.REPAIR, when=when, scope=scope)


def unregister(function: Callable[..., Any]) -> None:
    """Removes a converter, frontend or repair, which uncovers the one registered before it."""
    tables: list[dict[Any, list[Any]]] = [converters, rules]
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
