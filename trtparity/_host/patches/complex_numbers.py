"""Leaves complex nodes in PyTorch where Torch-TensorRT's rewrite to pairs of reals would be wrong."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.marks import SIGNATURE
from trtparity.graph.nodes import is_number

aten = torch.ops.aten

_KNOWN_SOURCES = (aten.view_as_complex.default, aten.polar.default, aten.scalar_tensor.default)


def _is_complex(node: Any) -> bool:
    values = getattr(node, "meta", {}).get("val")
    values = values if isinstance(values, tuple | list) else [values]
    return any(isinstance(each, torch.Tensor) and each.is_complex() for each in values)


def _is_taken_for_a_pair(node: Node) -> bool:
    """The node makes a complex tensor from real ones, as an FFT does. The rewriter takes that for pairs."""
    is_source = (
        node.op == "call_function" and _is_complex(node) and not any(map(_is_complex, node.all_input_nodes))
    )
    return is_source and node.target not in _KNOWN_SOURCES


def _would_be_frozen(node: Node) -> bool:
    """The retrace runs an op on the real constant, as in `table[:n]`, and that needs a plain number."""
    tensors = [each for each in node.all_input_nodes if not is_number(each)]
    return 0 < len(tensors) < len(node.all_input_nodes) and all(each.op == "get_attr" for each in tensors)


@only_on(since=(2, 12))
@contextmanager
def patch() -> Iterator[None]:
    rewriter = upstream("dynamo.lowering.passes.complex_graph_rewrite:ComplexGraphRewriter")
    stock_rewrite = rewriter.rewrite_subgraph_nodes

    def rewrite(self: Any, subgraphs: Any) -> None:
        if any(map(_is_taken_for_a_pair, self.gm.graph.nodes)):  # so complex nodes run in PyTorch
            self.gm.meta.update(complex_output_indices=[], complex_input_names=[])
        else:
            stock_rewrite(self, subgraphs)

    def retrace(gm: GraphModule, settings: Any) -> GraphModule:
        if any(map(_would_be_frozen, gm.graph.nodes)):  # so complex nodes run in PyTorch
            return gm
        results = tree_leaves(gm.graph.output_node().args)
        with enable_python_dispatcher():  # C++ kernels would fix each dynamic size at the example's
            retraced = stock_retrace(gm, settings)
        if retraced is not gm:  # the stock list of complex results misses complex32
            retraced.meta[SIGNATURE] = gm.meta[SIGNATURE]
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
        if stock_retrace:
            stack.enter_context(replaced(passes, "_complex_decomposition_adapter_pass", retrace))
        yield
