"""Corrects what Torch-TensorRT records of an engine's bindings, by which it calls, traces and saves it.

It reads them from the graph, where a uint8 or FP8 tensor has its own type and a size is a number.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.call.bindings import CARRIER
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.marks import CARRIED


@only_on(since=(2, 11))
def patch() -> AbstractContextManager[None]:
    stock_extract = upstream(
        "dynamo.conversion._conversion:extract_symbolic_shape_expressions", since=(2, 11)
    )

    def extract(source: GraphModule, *args: Any, **kwargs: Any) -> Any:
        facts = stock_extract(source, *args, **kwargs)
        if facts and CARRIED in source.meta:
            for each in (*facts["inputs"], *facts["outputs"]):
                each.pop("is_scalar", None)  # the graph around the engine passes a tensor
                if each["dtype"] in source.meta[CARRIED]:
                    each["dtype"] = CARRIER
        return facts

    return replaced(upstream("dynamo.conversion._conversion"), "extract_symbolic_shape_expressions", extract)
