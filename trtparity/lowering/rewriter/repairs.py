"""Runs the repairs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch.fx import Node

from trtparity import registry
from trtparity._host import host_api
from trtparity._host.builder.blaming import raised
from trtparity.graph.marks import CONVERSION, EQUALS, HELD_BACK, RECIPE, REPAIRS, Repair, hold_back
from trtparity.graph.nodes import dtype_of, packet, schema
from trtparity.graph.sizes import shape_env_of
from trtparity.lowering.placement.dtypes import lacking_dtype
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.frontends import FrontendError, misfit
from trtparity.lowering.rewriter.recorder import Recorder
from trtparity.lowering.rewriter.size_guards import SizeGuard
from trtparity.registry import BUILT_IN, Refusal, Registration


def _name(registration: Registration) -> str:
    function = getattr(registration.function, "func", registration.function)  # a partial has no name
    return getattr(function, "__name__", type(function).__name__)


class RepairError(FrontendError):
    def __init__(self, node: Node, registration: Registration, problem: str) -> None:
        super().__init__(node, problem, f"the repair {_name(registration)!r}")


def lacks_value(node: Node) -> bool:
    return node.op == "call_function" and "val" not in node.meta and bool(node.users)


def infer_values(graph: Lowering) -> None:
    """Torch-TensorRT computes the values of the nodes that its passes add only after the last pass."""
    for node in filter(lacks_value, graph.gm.graph.nodes):
        if all("val" in each.meta or graph.constants.is_known(each) for each in node.all_input_nodes):
            try:
                graph.infer_value(node)
            except (RuntimeError, TypeError, IndexError):
                continue  # its complex passes leave stale values in front of new nodes


@functools.cache
def _keys(op: Any) -> tuple[Any, ...]:
    return (str(op), str(op.overloadpacket), *op.tags)


def _picking(node: Node) -> Iterator[Registration]:
    """The repairs whose `when` picks the node, in their order of precedence."""
    if schema(node) is None or HELD_BACK in node.meta:
        return
    found = {each.number: each for key in _keys(node.target) for each in registry.repairs.get(key, ())}
    if not found or any(map(lacks_value, (node, *node.all_input_nodes))):
        return
    # No repair gets a node of the op that it replaced on the way here, so every chain of repairs ends.
    done = [each.function_id for each in node.meta.get(REPAIRS, ()) if each.packet == str(packet(node))]
    for registration in sorted(found.values(), key=Registration.precedence):
        if id(registration.function) in done:
            continue
        try:
            with nullcontext() if registration.rank == BUILT_IN else _size_guard(node).watching():
                picks = bool((registration.when or bool)(node))
        except Refusal as refusal:
            yield dataclasses.replace(registration, function=_refusing(refusal))
        except Exception as error:
            problem = f"has a `when` that {raised(error)}"
            raise RepairError(node, registration, problem) from error
        else:
            yield from [registration] * picks


def _size_guard(node: Node) -> SizeGuard:
    return SizeGuard(shape_env_of([node, *node.all_input_nodes]))


def _refusing(refusal: Refusal) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal

    return refuse


def needs_repair(node: Node, unless: Callable[..., Any] | None = None) -> bool:
    return any(each.function is not unless for each in _picking(node))


def apply_repairs(graph: Lowering, only: Callable[[Node], object] = bool) -> None:
    waiting = list(reversed(graph.gm.graph.nodes))
    while waiting:
        if only(node := waiting.pop()):
            waiting += reversed(_repair(graph, node))


def repair_new_nodes(graph: Lowering, earlier: Iterable[Node]) -> None:
    """For a pass that runs after the repairs."""
    repaired = set(earlier)
    apply_repairs(graph, only=lambda node: node not in repaired)


def _serves(registration: Registration, node: Node, settings: Any) -> bool:
    if registration.scope == "unconverted":
        return node.target not in registry.converters and not host_api.accepts(node, settings)
    has_type = dtype_of(node) != torch.float64 or settings.truncate_double
    return registration.scope == "all" or (has_type and host_api.accepts(node, settings))


def _repair(graph: Lowering, node: Node) -> list[Node]:
    """Returns the nodes that took this one's place."""
    reason, is_vetoed = None, False
    for registration in _picking(node) if node.users else ():
        is_built_in = registration.rank == BUILT_IN
        # Our own repairs know nothing of the fault that made someone else's refuse.
        if not graph.may_rewrite(node) or (is_built_in and is_vetoed):
            break
        if not _serves(registration, node, graph.settings):
            continue
        if registration.scope == "unconverted" and (lacking := lacking_dtype(node, graph.settings)):
            reason = reason or lacking
            continue
        try:
            return _replace(graph, node, registration)
        except Refusal as refusal:
            if not (is_built_in and node.target in registry.converters):  # those have checks of their own
                reason = reason or str(refusal) or f"the repair {_name(registration)!r} refuses it"
                is_vetoed = not is_built_in
        except RepairError as error:
            if not is_built_in:  # its author must see it
                raise
            reason = reason or str(error)
    if reason:
        hold_back(node, reason)
    return []


def _replace(graph: Lowering, node: Node, registration: Registration) -> list[Node]:
    function = registration.function
    function = function if registration.scope == "all" else functools.partial(function, node)
    with graph.collecting(node) as added:
        try:
            result = _RepairRecorder(graph, node).record(function, node.args, node.kwargs)
        except Refusal:
            raise
        except Exception as error:
            raise RepairError(node, registration, raised(error)) from error
        if problem := _misfit(node, result):
            raise RepairError(node, registration, problem)
        if isinstance(result, Node) and (result in node.all_input_nodes or result.op == "get_attr"):
            result = graph.call(node, torch.ops.aten.clone.default, result)  # the op's result is no alias
    _mark(node, added, registration)
    graph.replace(node, result)
    return added


def _misfit(node: Node, result: Any) -> str | None:
    wanted = node.meta.get("val")
    if (problem := misfit(result, wanted)) or not isinstance(wanted, tuple | list):
        return problem
    used: list[Any] = [user.args[1] for user in node.users]
    return next(filter(None, (misfit(result[index], wanted[index]) for index in used)), None)


def _mark(node: Node, added: list[Node], registration: Registration) -> None:
    function, summary = registration.function, _name(registration)
    if inspect.isroutine(function) and (docstring := inspect.getdoc(function)):
        summary += f" ({docstring.splitlines()[0].removesuffix('.')})"
    repair = Repair(registration.number, id(function), str(packet(node)), summary)
    for each in added:
        each.meta[REPAIRS] = (*node.meta.get(REPAIRS, ()), repair)
        # Torch-TensorRT's passes leave instructions to an op's converter here, such as an attention's scale.
        for key in node.meta.keys() - {EQUALS, RECIPE} if each.target is node.target else {CONVERSION}:
            if key in node.meta:
                each.meta.setdefault(key, node.meta[key])


class _RepairRecorder(Recorder):
    """Keeps whole the ops that Torch-TensorRT converts whole, such as `linear` and attention."""

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._guard, fixed = SizeGuard(self._graph.fake_mode.shape_env), self._fixed_sizes()

        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._guard.watching():
                return function(*args, **kwargs)

        with torch._C._AutoDispatchBelowAutograd():  # autograd would decompose them
            result = super().record(guarded, args, kwargs)
        if self._fixed_sizes() - fixed:
            raise ValueError("it fixes a dynamic size at the example's; use x.shape, not a number")
        return result

    def _fixed_sizes(self) -> set[Any]:
        replacements = getattr(self._graph.fake_mode.shape_env, "replacements", {})
        return {size for size, value in replacements.items() if value.is_number}

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_whole = op is self._origin.target or host_api.converts_whole(op)
        return NotImplemented if is_whole else super()._decomposed(op, args, kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._guard.lifted():
            return super().__torch_dispatch__(op, types, args, kwargs)
