"""Hands the conditions to the network of an engine that has no module around it to test them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from trtparity._host.assumptions.condition_source import arguments_in

AddAssertion = Callable[[Any, str, Mapping[int, Any]], None]
"""Takes the conversion context, a condition, and the network's inputs by their index among the arguments."""

_wanted: ContextVar[tuple[Sequence[str], Sequence[str]]] = ContextVar("wanted", default=((), ()))


@contextmanager
def asserting(conditions: Sequence[str], graph: Graph) -> Iterator[None]:
    """For the networks that are made of `graph` meanwhile."""
    token = _wanted.set((conditions, [node.name for node in graph.find_nodes(op="placeholder")]))
    try:
        yield
    finally:
        _wanted.reset(token)


def add_assertions(interpreter: Any, add: AddAssertion) -> None:
    """To the finished network of a `TRTInterpreter`."""
    conditions, names = _wanted.get()
    network = interpreter.ctx.net
    tensors = map(network.get_input, range(network.num_inputs))
    pairs = zip(interpreter.module.graph.find_nodes(op="placeholder"), tensors, strict=False)
    inputs = {names.index(node.name): tensor for node, tensor in pairs if node.name in names}
    for condition in conditions:
        # The engine does not take an argument that the graph never reads.
        if inputs.keys() >= set(arguments_in(condition)):
            with unset_fake_temporarily():
                add(interpreter.ctx, condition, inputs)
