"""Gives a compiled module the model's own call again."""

from __future__ import annotations

from torch.fx import GraphModule

from trtparity._host.call import bindings
from trtparity._host.call.forward import set_forward
from trtparity._host.call.results import Results, attribute
from trtparity._host.call.signature import Signature, after_the_inputs
from trtparity.graph.devices import store_where_traced


def restore_call(module: GraphModule, signature: Signature, results: Results) -> None:
    """Moves the state from the graph's inputs into the module, and adds results, writes and guards."""
    graph, targets = module.graph, signature.inputs(module.graph)
    bound = {}
    with graph.inserting_before(after_the_inputs(graph)):
        for place, node in targets.items():
            if isinstance(place, str):
                targets[place] = attribute(module, place, signature.state[place], node)
                node.replace_all_uses_with(targets[place])
                graph.erase_node(node)
            value = signature.state[place] if isinstance(place, str) else signature.arguments[place]
            bound[place] = bindings.adapt_input(targets[place], value)
    results.finish(module, targets, bound)
    store_where_traced(module)
    if signature.layout:
        set_forward(module, signature, targets)
    module.recompile()
