"""Removes the stock converters of an op that trtparity converts: they would get each node that it refuses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from trtparity._host.host_api import stock_converters
from trtparity._host.loading import upstream

Convert = Callable[[Any, Any, tuple[Any, ...], dict[str, Any], str], Any]


@contextmanager
def patch(op: Any, choose: Callable[[Node, Any], Convert | None]) -> Iterator[None]:
    """Makes `choose` alone decide about `op`: a node that it refuses must not reach the stock converter."""
    chosen: list[tuple[Node, Convert]] = []

    def accepts(node: Node, settings: Any) -> bool:
        convert = choose(node, settings)
        chosen[:] = [(node, convert)] if convert else []
        return convert is not None

    def convert(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
        # Torch-TensorRT validates a node right before converting it; only recent ones set current_node.
        ctx.current_node, function = chosen.pop()
        with unset_fake_temporarily():
            result = function(ctx, target, args, kwargs, name)
        if result is None and ctx.current_node.users:
            raise TypeError("the converter returned None; return the output of its last layer")
        return result

    registry = stock_converters()
    register = upstream("dynamo.conversion._ConverterRegistry:dynamo_tensorrt_converter")
    stock = registry.get(op, [])
    register(op, capability_validator=accepts, supports_dynamic_shapes=True)(convert)
    entry = registry[op].pop()
    registry[op] = [entry]
    try:
        yield
    finally:
        # Keep what others registered with Torch-TensorRT meanwhile, in its order of priority.
        current = registry.get(op, [])
        at = current.index(entry) if entry in current else len(current)
        stock[:] = [*current[:at], *stock, *current[at + 1 :]]
        if stock:
            registry[op] = stock
        else:
            registry.pop(op, None)
