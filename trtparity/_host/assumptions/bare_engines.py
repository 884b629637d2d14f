"""Hands the conditions to the network of an engine that has no module around it to test them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from trtparity._host.call.guards import arguments_in
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced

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


@contextmanager
def adding_assertions(add: AddAssertion) -> Iterator[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_construct = interpreter._construct_trt_network_def

    def construct(self: Any) -> None:
        stock_construct(self)
        conditions, names = _wanted.get()
        tensors = map(self.ctx.net.get_input, range(self.ctx.net.num_inputs))
        pairs = zip(self.module.graph.find_nodes(op="placeholder"), tensors, strict=False)
        inputs = {names.index(node.name): tensor for node, tensor in pairs if node.name in names}
        for condition in conditions:
            # The engine does not take an argument that the graph never reads.
            if inputs.keys() >= set(arguments_in(condition)):
                with unset_fake_temporarily():
                    add(self.ctx, condition, inputs)

    with replaced(interpreter, "_construct_trt_network_def", construct):
        yield
