"""The bodies of `torch.cond` and `torch.while_loop`, lowered like models of their own."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtparity._host import host_api
from trtparity.graph.bodies import COND, ROLES, holders
from trtparity.graph.copying import copy_graph
from trtparity.graph.marks import CONVERSION, REPAIRS, Conversion, hold_back
from trtparity.lowering.context import Lowering
from trtparity.lowering.placement.dtypes import lacking_dtype
from trtparity.lowering.read_numbers import as_tensor
from trtparity.registry import Refusal


def lower_bodies(graph: Lowering) -> None:
    """A node gets the lowered bodies only if all their nodes convert. Otherwise it stays as it was."""
    for node in filter(graph.may_rewrite, graph.nodes(*ROLES)):
        try:
            _lower(graph, node)
        except Refusal as refusal:
            hold_back(node, str(refusal))
    graph.gm.graph.eliminate_dead_code()


def _lower(graph: Lowering, node: Any) -> None:
    if reason := lacking_dtype(node, graph.settings):
        raise Refusal(reason)
    if not all(isinstance(each, torch.Tensor) for each in node.meta["val"]):
        raise Refusal("an engine's branches and loops give only tensors; carry each number as a 0-d tensor")
    if free_unbacked_symbols([each.shape for each in node.meta["val"]]):
        raise Refusal("the size of its result depends on data; pad the results to one shape")
    first, captured = as_tensor(graph, node, node.args[0]) if node.target is COND else None, node.args[3]
    # Inside a body, a weight must be a constant: to fold, to be a convolution's kernel, and to stay narrow.
    is_stored = [graph.constants.is_known(each) and each.op == "get_attr" for each in captured]
    stored = [_attribute(each) if flag else None for each, flag in zip(captured, is_stored, strict=True)]
    bodies = {
        holder: _lowered(graph, _attribute(holder), stored, role) for holder, role in holders(node).items()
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
    inside = [each for body in bodies.values() for each in body.graph.nodes]
    node.meta[REPAIRS] = tuple(dict.fromkeys(one for each in inside for one in each.meta.get(REPAIRS, ())))
    node.meta[CONVERSION] = Conversion("native")


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _lowered(graph: Lowering, original: GraphModule, stored: list[Any], role: str) -> GraphModule:
    """`stored` has the tensor or None for each captured operand. Those are a body's last inputs."""
    body = GraphModule(original, copy_graph(original.graph))
    inputs = body.graph.find_nodes(op="placeholder")
    for placeholder, tensor in zip(inputs[len(inputs) - len(stored) :], stored, strict=True):
        if tensor is not None:
            body.register_buffer(name := f"captured_{placeholder.name}", tensor.detach())
            with body.graph.inserting_before(
                next(each for each in body.graph.nodes if each.op != "placeholder")
            ):
                placeholder.replace_all_uses_with(body.graph.get_attr(name), propagate_meta=True)
            body.graph.erase_node(placeholder)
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
    for module in (each for each in body.modules() if isinstance(each, GraphModule)):
        for node in (each for each in module.graph.nodes if each.op in ("call_function", "get_attr")):
            node.name = f"{prefix}_{node.name}"
        module.recompile()
