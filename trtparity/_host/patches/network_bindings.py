"""Casts the uint8 and FP8 inputs and outputs of a network from and to the types that the runtime binds.

The casts are layers and not nodes, since a refit lowers the graph again and must find the same nodes.
The outputs also get names that no input has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host.call.bindings import CARRIER, NARROW
from trtparity._host.loading import attribute_of, host, upstream
from trtparity._host.patching import replaced
from trtparity.graph.marks import CARRIED
from trtparity.graph.nodes import dtype_of

Cast = Callable[[Any, Any, torch.dtype], Any]
"""Takes the conversion context, a tensor of the network and a dtype."""


@contextmanager
def patch(cast_input: Cast, cast_output: Cast) -> Iterator[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_input, stock_output = interpreter.placeholder, interpreter.output

    def placeholder(self: Any, target: str, args: Any, kwargs: Any) -> Any:
        x, node = stock_input(self, target, args, kwargs), self._cur_node
        is_carried = dtype_of(node) in self.module.meta.get(CARRIED, ())
        return _apply(cast_input, self.ctx, node, x, dtype_of(node)) if is_carried else x

    def output(self: Any, target: str, args: Any, kwargs: Any) -> Any:
        results = list(args[0]) if isinstance(args[0], tuple | list) else [args[0]]
        for index, node in enumerate(pytree.tree_leaves(self.module.graph.output_node().args)):
            if (dtype := dtype_of(node)) in NARROW:
                if dtype in self.module.meta.get(CARRIED, ()):
                    dtype, self.output_dtypes[index] = CARRIER, host().dtype._from(CARRIER)
                results[index] = _apply(cast_output, self.ctx, node, results[index], dtype)
        with _avoiding_the_names_of_inputs(self):
            return stock_output(self, target, (tuple(results),), kwargs)

    with replaced(interpreter, "placeholder", placeholder), replaced(interpreter, "output", output):
        yield


@contextmanager
def _avoiding_the_names_of_inputs(interpreter: Any) -> Iterator[None]:
    """The outputs are called `output0` and so on, which the model may call an argument."""
    network, names = interpreter.ctx.net, interpreter._output_names
    inputs = map(network.get_input, range(network.num_inputs))
    hidden = {each.name: each for each in inputs if each.name.startswith("output")}
    for name, tensor in hidden.items():  # no two tensors may share a name at any time
        tensor.name = f"input {name}"
    yield
    aliased_io = attribute_of(interpreter, "_aliased_io", since=(2, 14), otherwise={})
    for tensor in map(network.get_output, range(network.num_outputs)):
        if (old := tensor.name) in hidden:
            new = old
            while new in hidden:
                new += "_"
            tensor.name = names[names.index(old)] = new
            if old in aliased_io:
                aliased_io[new] = aliased_io.pop(old)
    for name, tensor in hidden.items():
        tensor.name = name


def _apply(cast: Cast, ctx: Any, node: Node, x: Any, dtype: Any) -> Any:
    ctx.current_node = node
    with unset_fake_temporarily():
        return cast(ctx, x, dtype)
