"""From 2.14 on, Torch-TensorRT raises when a model returns a buffer that it wrote."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host.loading import optional_seam, seam
from trtparity._host.patching import replaced

_WRITE = torch.ops.aten.copy_.default


def writing_returned_buffers() -> AbstractContextManager[None]:
    """Such a model returns the new value, and PyTorch writes it to the buffer on each call."""
    stock_lift = optional_seam("dynamo._compiler:lift_mutated_buffers")
    if stock_lift is None:
        return nullcontext()

    def lift(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        returned = set()
        for write in gm.graph.find_nodes(op="call_function", target=_WRITE):
            if write.users and write.args[0].op == "get_attr":
                write.replace_all_uses_with(write.args[1])
                returned.add(write.args[0].target)
        gm, lifted = stock_lift(gm, *args, **kwargs)
        for input_name, buffer, _ in lifted:
            if buffer in returned and buffer in gm.meta.get("_copyback_mutation_buffers", ()):
                _write_back(gm, input_name, buffer)
        return gm, lifted

    return replaced(seam("dynamo._compiler"), "lift_mutated_buffers", lift)


def _write_back(gm: GraphModule, input_name: str, buffer: str) -> None:
    """Torch-TensorRT has made the new value one of the last outputs, which it hides and drops."""
    dropped, output = gm.meta["_copyback_mutation_buffers"], gm.graph.output_node()
    results: Any = output.args[0]
    results = list(results)
    value = results.pop(dropped.index(buffer) - len(dropped))
    dropped.remove(buffer)
    (placeholder,) = (node for node in gm.graph.nodes if node.name == input_name)
    with gm.graph.inserting_before(output):
        write = gm.graph.call_function(_WRITE, (placeholder, value))
    write.meta["val"] = placeholder.meta["val"]
    # As in eager, the model returns the buffer itself. Torch-TensorRT drops a write that nothing uses.
    output.args = (tuple(write if each is value else each for each in results),)
    gm.recompile()
