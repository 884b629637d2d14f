"""Wraps the `torch.compile` backend, which lets a graph see only clones of its inputs, buffers included.

Without this patch, the graph's writes are lost, and a view that it returns, as at a graph break, no longer
shares memory with its base. Results would also be contiguous where the code after the break expects
eager's strides.
"""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._export.utils import _special_op_to_preserve_cia
from torch._guards import TracingContext
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_float

from trtparity._host.call.guards import overlapping
from trtparity._host.call.signature import Signature, outputs_of, read_early
from trtparity._host.call.windows import respell_written_unfolds
from trtparity._host.loading import upstream
from trtparity._host.patches.view_decomposition import keep_layouts
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.calls import calls_of, retarget
from trtparity.graph.layout import example_order, sharing_memory, traced_value, with_axes_restored
from trtparity.graph.sizes import example_of

aten = torch.ops.aten

_KEPT_WHOLE = (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
"""As in an export. PyTorch's decomposition subtracts neighbours, which makes NaN of an infinite mask."""


@contextmanager
def patch(asserting: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """`asserting` maps functions such as `one_hot` to versions that keep eager's tests of their arguments."""
    backends = upstream("dynamo.backend.backends")
    stock_backend = upstream("dynamo.backend.backends:_pretraced_backend")

    def backend(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        def compile_graph() -> Any:
            retarget({node: asserting[node.target] for node in calls_of(gm, *asserting)})
            keep_layouts(gm)
            respell_written_unfolds(gm)
            with _override_composite_implicit_decomp(dict.fromkeys(_KEPT_WHOLE, _special_op_to_preserve_cia)):
                return stock_backend(gm, *args, **kwargs)

        inputs = gm.graph.find_nodes(op="placeholder")
        written = list(filter(_is_written, inputs))
        views = _views_to_replay(outputs_of(gm.graph))
        read_early.set(Signature(written=[inputs.index(node) for node in written]))
        if not written and not views and not any(map(_memory_order, outputs_of(gm.graph))):
            return compile_graph()
        eager, (caller, computed) = GraphModule(gm, copy.deepcopy(gm.graph)), _caller(gm, views)
        gm.graph.output_node().args = ((*computed, *written),)
        gm.recompile()
        compiled = compile_graph()
        if compiled is gm:  # the compile failed, and Torch-TensorRT has logged why
            return eager
        return _guarded(GraphModule({"compiled": compiled}, caller), eager, inputs, written)

    with replaced(backends, "_pretraced_backend", backend), _keeping_clones_and_items():
        yield


@only_on(since=(2, 12))
def _keeping_clones_and_items() -> AbstractContextManager[None]:
    """Torch-TensorRT's pass drops every `clone`, and freezes each `item()` of an input without a guard."""

    def freeze_with_guards(gm: GraphModule, *_: Any) -> GraphModule:
        for node in [each for each in gm.graph.nodes if each.target == "item"]:
            number = traced_value(node)
            if isinstance(number, torch.SymFloat) and number.node.has_hint():  # a Python float
                node.replace_all_uses_with(guard_float(number))
                gm.graph.erase_node(node)
        gm.recompile()
        return gm

    return replaced(upstream("dynamo.backend.backends"), "fold_get_attr_item_calls", freeze_with_guards)


def _is_written(placeholder: Node) -> bool:
    """Each write that Dynamo traced has raised the version of the input's fake tensor."""
    if TracingContext.try_get() and placeholder.meta.keys().isdisjoint(("example_value", "val")):
        raise RuntimeError(
            f"torch.compile gave no example of {placeholder.name}, so trtparity cannot tell whether the "
            "model writes to it; compile a program from torch.export instead"
        )
    example = traced_value(placeholder)
    return isinstance(example, torch.Tensor) and example._version > 0


def _views_to_replay(results: list[Any]) -> set[Node]:
    """The views that share memory with an input or with another result. They are made outside the engine."""
    chains = [sharing_memory(each) for each in results if isinstance(each, Node)]
    owners = [chain[-1] for chain in chains]
    shared = (chain for chain in chains if chain[-1].op == "placeholder" or owners.count(chain[-1]) > 1)
    return {node for chain in shared for node in chain[:-1]}


def _memory_order(node: Any) -> list[int] | None:
    """Eager's axes from the outermost in memory to the innermost. None if an engine's order is the same."""
    example = traced_value(node)
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return None
    sizes, strides = (list(map(example_of, each)) for each in (example.shape, example.stride()))
    order = example_order(example) or []
    telling = [axis for axis in order if sizes[axis] != 1 and strides[axis] != 0]
    return None if telling == sorted(telling) else order


def _stored_in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return with_axes_restored(x.permute(order).contiguous(), order)


def _caller(gm: GraphModule, views: set[Node]) -> tuple[Graph, list[Node]]:
    """A graph that calls `compiled` and makes the views; and what `compiled` must return."""
    graph, computed = Graph(), list[Node]()
    twins = {node: graph.placeholder(node.name) for node in gm.graph.find_nodes(op="placeholder")}
    call = graph.call_module("compiled", tuple(twins.values()))

    def twin(node: Any) -> Node:
        if node in views and traced_value(node) is traced_value(node.args[0]):  # it works in place
            return twin(node.args[0])
        if node in views and node not in twins:
            twins[node] = graph.node_copy(node, twin)
        elif node not in twins:
            twins[node] = graph.call_function(operator.getitem, (call, len(computed)))
            computed.append(node)
            if order := _memory_order(node):
                twins[node] = graph.call_function(_stored_in_order, (twins[node], order))
        return twins[node]

    graph.output(torch.fx.map_arg(tuple(outputs_of(gm.graph)), twin))
    return graph, computed


def _guarded(compiled: GraphModule, eager: GraphModule, inputs: list[Node], written: list[Node]) -> Any:
    """Runs `eager` when a written input shares memory with another, since Dynamo has no guard for that."""
    # To save time on each call, a parameter is tested only if the graph writes to it.
    watched = {
        node.name: at
        for at, node in enumerate(inputs)
        if written and (node in written or not isinstance(traced_value(node), torch.nn.Parameter))
    }
    names = {node.name for node in written}

    @torch.no_grad()
    def call(*given: Any) -> Any:
        if pair := overlapping({name: given[at] for name, at in watched.items()}, names):
            warnings.warn(
                f"the model writes to {pair[0]}, which shares memory with {pair[1]}, so this graph runs "
                "in PyTorch; pass a clone of one of them",
                stacklevel=1,
            )
            return eager(*given)
        return compiled(*given)

    return call
