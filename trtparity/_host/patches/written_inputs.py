"""Torch-TensorRT drops a model's writes to its inputs, unless an engine updates a KV cache in place."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout


def updates_in_place(value: Node, settings: Any) -> bool:
    """Whether an engine computes it in the memory of its input, as a KV cache."""
    will_alias = upstream("dynamo.lowering._buffer_lifting:_kv_write_will_alias", since=(2, 14))
    return bool(will_alias and will_alias(value, tuple(value.meta["val"].shape), settings))


def write_after_each_call(target: Node, value: Node) -> None:
    """The output node holds the value. That keeps it alive, and no pass takes it for a result."""
    output = target.graph.output_node()
    output.kwargs = {**output.kwargs, target.name: value}


def writing_inputs() -> AbstractContextManager[None]:
    stock_compile = upstream("dynamo._compiler:compile_module")

    def compile_module(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        output = gm.graph.output_node()
        if not (writes := output.kwargs):
            return stock_compile(gm, *args, **kwargs)
        results: Any = output.args[0]
        output.args, output.kwargs = ((*results, *writes.values()),), {}
        inputs = [each.name for each in gm.graph.find_nodes(op="placeholder")]
        module = stock_compile(gm, *args, **kwargs)
        _write_last_results(module, [inputs.index(name) for name in writes])
        return module

    return replaced_throughout("torch_tensorrt", stock_compile, compile_module)


def _write_last_results(module: GraphModule, positions: Sequence[int]) -> None:
    graph, count = module.graph, len(positions)
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: Any = output.args[0]
    results = results if isinstance(results, tuple | list) else [results]
    with graph.inserting_before(output):
        for position, value in zip(positions, results[-count:], strict=True):
            write = graph.call_function(torch.ops.aten.copy_.default, (inputs[position], value))
            write.meta["val"] = inputs[position].meta.get("val")
    output.args = (tuple(results[:-count]),)
    module.recompile()


def writing_inputs_under_torch_compile() -> AbstractContextManager[None]:
    """There, buffers are inputs too, and Torch-TensorRT lets the model write to clones of them."""
    stock_backend = upstream("dynamo.backend.backends:_pretraced_backend")

    def backend(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        inputs, output = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node()
        # Each write that Dynamo traced has raised the version of its fake tensor.
        written = [
            at for at, each in enumerate(inputs) if getattr(each.meta.get("example_value"), "_version", 0)
        ]
        if not written:
            return stock_backend(gm, *args, **kwargs)
        results: Any = output.args[0]
        output.args = ((*results, *(inputs[at] for at in written)),)
        gm.recompile()
        compiled = stock_backend(gm, *args, **kwargs)

        def call(*given: Any) -> Any:
            values = tree_leaves(compiled(*given))
            with torch.no_grad():
                for at, value in zip(written, values[len(results) :], strict=True):
                    given[at].copy_(value)
            return values[: len(results)]

        return call

    return replaced(upstream("dynamo.backend.backends"), "_pretraced_backend", backend)
