"""Makes a graph report the tensors that are to be quantized, each time that it runs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import GraphModule

from trtparity.ptq.placement import Placement


def add_observers(
    module: GraphModule, placement: Placement, record: Callable[[str, torch.Tensor], None]
) -> None:
    """Calls `record` ahead of each tensor's first consumer, and so after the checks of the input shapes."""

    def observe(name: str, values: torch.Tensor) -> None:  # the generated code cannot name a bound method
        record(name, values)

    nodes = {node.name: node for node in module.graph.nodes}
    for tensor, (planned, *_) in placement.consumers.items():
        # `ExportedProgram.module` renames inputs and buffers, so a tensor is found through its consumer.
        consumer = nodes[planned.name]
        observed = consumer.all_input_nodes[planned.all_input_nodes.index(tensor)]
        with module.graph.inserting_before(consumer):
            module.graph.call_function(observe, (placement.names[tensor], observed))
    module.recompile()
