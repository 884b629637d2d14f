"""The bodies of `torch.cond` and `torch.while_loop`, lowered like models of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from trtparity._host import host_api
from trtparity.graph.bodies import COND, ROLES, holders
from trtparity.graph.calls import graph_modules
from trtparity.graph.copying import copy_graph
from trtparity.graph.marks import CONVERSION, EQUALS, REPAIRS, Conversion, hold_back
from trtparity.graph.nodes import stored_value
from trtparity.graph.unsupported_dtypes import dtype_refusal
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.sizes.read_numbers import READ, number_as_node
from trtparity.registry import Refusal


def lower_bodies(graph: Lowering) -> None:
    """A node gets the lowered bodies only if all their nodes convert. Otherwise it stays as it was."""
    for node in filter(graph.may_rewrite, graph.nodes(*ROLES)):
        try:
            _lower(graph, node)
        except Refusal as refusal:
            hold_back(node, str(refusal))
    if not graph.settings.use_fast_partitioner:
        _move_bodies_down(graph.gm)


def _move_bodies_down(gm: GraphModule) -> None:
    """After its global partitioner, Torch-TensorRT takes every graph among the children for an engine."""
    gm.add_module("bodies", container := torch.nn.Module())
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(body := gm._modules.get(str(node.target)), GraphModule):
            container.add_module(str(node.target), body)
            node.target = f"bodies.{node.target}"
    for name, _ in container.named_children():
        delattr(gm, name)


def _lower(graph: Lowering, node: Any) -> None:
    if reason := dtype_refusal(node, graph.settings):
        raise Refusal(reason)
    if not all(isinstance(each, torch.Tensor | torch.SymInt) for each in node.meta["val"]):
        raise Refusal("an engine's branches and loops can return only tensors and integers")
    if free_unbacked_symbols([each.shape for each in node.meta["val"] if isinstance(each, torch.Tensor)]):
        raise Refusal("the size of its result depends on data; pad the results to one shape")
    first, captured = number_as_node(graph, node, node.args[0]) if node.target is COND else None, node.args[3]
    # Inside a body, a weight must be a constant: to fold, to be a convolution's kernel, and to stay narrow.
    is_stored = [graph.constants.is_known(each) and each.op == "get_attr" for each in captured]
    stored = [stored_value(each) if flag else None for each, flag in zip(captured, is_stored, strict=True)]
    bodies = {
        holder: _lowered(graph, stored_value(holder), stored, role) for holder, role in holders(node).items()
    }
    for index, (holder, body) in enumerate(bodies.items()):
        name = f"{node.name}_lowered{index}"
        _prefix_names(body, name)
        graph.gm.add_module(name, body)
        with graph.gm.graph.inserting_before(node):
            node.replace_input_with(holder, graph.gm.graph.get_attr(name))
    node.update_arg(3, tuple(each for each, flag in zip(captured, is_stored, strict=True) if not flag))
    if first is not None:
        node.update_arg(0, first)
    else:
        node.update_arg(2, tuple(number_as_node(graph, node, each) for each in node.args[2]))
    node.meta["val"] = tuple(_as_0d(graph, each) for each in node.meta["val"])
    node.meta.pop("unbacked_bindings", None)  # it returns no integer any more
    for result in list(node.users):
        _read_number_from(graph, result, result.next)
    inside = [each for body in bodies.values() for each in body.graph.nodes]
    node.meta[REPAIRS] = tuple(dict.fromkeys(one for each in inside for one in each.meta.get(REPAIRS, ())))
    node.meta[CONVERSION] = Conversion("native")


def _as_0d(graph: Lowering, value: Any) -> Any:
    with graph.fake_mode:
        return torch.empty((), dtype=torch.int64) if isinstance(value, torch.SymInt) else value


def _read_number_from(graph: Lowering, node: Node, before: Node) -> None:
    """Only tensors pass through TensorRT's loops and conditionals, so an integer becomes a 0-d one."""
    if isinstance(number := node.meta.get("val"), torch.SymInt):
        with node.graph.inserting_before(before):
            read = node.graph.call_function(READ, (node,))
        node.replace_all_uses_with(read, lambda user: user is not read)
        node.meta["val"], read.meta["val"] = _as_0d(graph, number), number
        node.meta.pop(EQUALS, None)


def _lowered(graph: Lowering, original: GraphModule, stored: list[Any], role: str) -> GraphModule:
    """`stored` has the tensor or None for each captured operand. Those are a body's last inputs."""
    body = GraphModule(original, copy_graph(original.graph))
    inputs = body.graph.find_nodes(op="placeholder")
    carried, start = (
        inputs[: len(inputs) - len(stored)],
        inputs[-1].next if inputs else next(iter(body.graph.nodes)),
    )
    for placeholder in carried:
        _read_number_from(graph, placeholder, start)
    for placeholder, tensor in zip(inputs[len(carried) :], stored, strict=True):
        if tensor is not None:
            body.register_buffer(name := f"captured_{placeholder.name}", tensor.detach())
            with body.graph.inserting_before(start):
                placeholder.replace_all_uses_with(body.graph.get_attr(name), propagate_meta=True)
            body.graph.erase_node(placeholder)
    with Lowering(body, graph.options, graph.settings) as inner:
        output = body.graph.output_node()
        output.args = pytree.tree_map(lambda each: number_as_node(inner, output, each), output.args)
    body.recompile()
    body = host_api.lower_body(body, graph.settings)
    inner = Lowering(body, graph.options, graph.settings)
    for each in body.graph.nodes:
        if each.op == "call_function" and not inner.converts(each):
            reason = each.meta.get(CONVERSION, Conversion("refused")).reason or "no converter takes it"
            if not inner.may_rewrite(each):
                reason = "it is listed in torch_executed_ops"
            raise Refusal(f"{each.target} in its {role} cannot be in an engine: {reason}")
    return body


def _prefix_names(body: GraphModule, prefix: str) -> None:
    """Layers are named after their nodes, and all bodies share one network."""
    for module in graph_modules(body):
        for node in (each for each in module.graph.nodes if each.op in ("call_function", "get_attr")):
            node.name = f"{prefix}_{node.name}"
        module.recompile()
