"""Torch-TensorRT rewrites complex tensors as pairs of reals, and does not always turn them back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity._host.releases import only_on

aten = torch.ops.aten

_KNOWN_SOURCES = (aten.view_as_complex.default, aten.polar.default, aten.scalar_tensor.default)


def _is_complex(node: Any) -> bool:
    values = getattr(node, "meta", {}).get("val")
    values = values if isinstance(values, tuple | list) else [values]
    return any(isinstance(each, torch.Tensor) and each.is_complex() for each in values)


def _is_taken_for_a_pair(node: Node) -> bool:
    """It makes a complex tensor from real ones, as an FFT does, and the rewriter leaves it so."""
    is_source = (
        node.op == "call_function" and _is_complex(node) and not any(map(_is_complex, node.all_input_nodes))
    )
    return is_source and node.target not in _KNOWN_SOURCES


@only_on(since=(2, 12))
@contextmanager
def keeping_complex_numbers() -> Iterator[None]:
    stock_adapt = upstream("dynamo._compiler:_insert_complex_io_adapters")
    rewriter = upstream("dynamo.lowering.passes.complex_graph_rewrite:ComplexGraphRewriter")
    stock_rewrite, stock_compile = (
        rewriter.rewrite_subgraph_nodes,
        upstream("dynamo._compiler:compile_module"),
    )

    def rewrite(self: Any, subgraphs: Any) -> None:
        if any(map(_is_taken_for_a_pair, self.gm.graph.nodes)):  # so complex nodes run in PyTorch
            self.gm.meta.update(complex_output_indices=[], complex_input_names=[])
        else:
            stock_rewrite(self, subgraphs)

    def compile_module(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        adapted = []

        def adapt(*args: Any) -> None:
            adapted.append(stock_adapt(*args))

        with replaced(upstream("dynamo._compiler"), "_insert_complex_io_adapters", adapt):
            module = stock_compile(gm, *args, **kwargs)
        if not adapted:  # it returns early where it builds no engine
            stock_adapt(module, gm, upstream("dynamo._settings:CompilationSettings")())
        if indices := gm.meta.get("complex_output_indices"):
            _return_complex(module, indices)
        return module

    def retrace(gm: GraphModule, settings: Any) -> GraphModule:
        if gm.graph.output_node().kwargs:  # a retrace would lose the writes to inputs that it holds
            return passes.complex_graph_detection(gm, settings)
        results = tree_leaves(gm.graph.output_node().args)
        with enable_python_dispatcher():  # C++ kernels would fix each dynamic size at the example's
            retraced = stock_retrace(gm, settings)
        if retraced is not gm:  # it overlooks complex32
            retraced.meta["complex_output_indices"] = [
                at for at, each in enumerate(results) if _is_complex(each)
            ]
        return retraced

    passes = upstream("dynamo.lowering.passes._aten_lowering_pass")
    stock_retrace = upstream(
        "dynamo.lowering.passes._aten_lowering_pass:_complex_decomposition_adapter_pass", since=(2, 14)
    )
    with ExitStack() as stack:
        stack.enter_context(replaced(rewriter, "rewrite_subgraph_nodes", rewrite))
        stack.enter_context(replaced_throughout("torch_tensorrt", stock_compile, compile_module))
        if stock_retrace:
            stack.enter_context(replaced(passes, "_complex_decomposition_adapter_pass", retrace))
        yield


def _return_complex(module: GraphModule, indices: list[int]) -> None:
    """Torch-TensorRT converts only a result that is a partition's only one."""
    graph, output = module.graph, module.graph.output_node()
    results: Any = output.args[0]
    results = list(results)
    with graph.inserting_before(output):
        for index in (each for each in indices if results[each].target is not aten.view_as_complex.default):
            pairs = graph.call_function(aten.contiguous.default, (results[index],))
            results[index] = graph.call_function(aten.view_as_complex.default, (pairs,))
    output.args = (tuple(results),)
    module.recompile()
