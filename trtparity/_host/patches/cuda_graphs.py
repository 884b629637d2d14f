"""Records a CUDA graph for each engine where one for the whole module would change the call.

Torch-TensorRT's wrapper for a whole module warms up on made-up inputs, replays on copies of the real ones,
and returns flat tensors.
"""

from __future__ import annotations

import logging
import re
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.call.results import without_assertions
from trtparity._host.call.signature import layout_of, outputs_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced_throughout
from trtparity.graph.nodes import is_number

logger = logging.getLogger("trtparity")


def patch() -> AbstractContextManager[None]:
    stock_module = upstream("runtime._cudagraphs:get_cuda_graph_module")

    def get_cuda_graph_module(module: Any) -> Any:
        is_split = any("_run_on_gpu" in name for name, _ in module.named_children())
        if is_split and (reason := _lost_in_one_cuda_graph(module)):
            logger.warning(
                "the model %s, which one CUDA graph would lose, so each engine gets its own CUDA graph",
                reason,
            )
            upstream("runtime._cudagraphs:set_cudagraphs_mode")(True)
            return module
        with without_assertions(module):  # the wrapper warms up on made-up inputs
            wrapper = stock_module(module)
        if is_split and isinstance(module, GraphModule) and (layout := layout_of(module.graph)):
            nesting = layout.out_spec  # the wrapper would return a list
            wrapper.register_forward_hook(lambda _, __, result: nesting.unflatten(pytree.tree_leaves(result)))
        return wrapper

    return replaced_throughout("torch_tensorrt", stock_module, get_cuda_graph_module)


def _lost_in_one_cuda_graph(module: Any) -> str | None:
    if not isinstance(module, GraphModule):
        return None
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        return "writes to its inputs or state"
    layout, results = layout_of(module.graph), outputs_of(module.graph)
    flat = map(pytree.tree_structure, (0, [0] * len(results), (0,) * len(results)))
    if any(not isinstance(each, Node) or is_number(each) for each in results) or (
        layout and layout.out_spec not in flat
    ):
        return "returns more than a sequence of tensors"
    return "needs guards on its arguments" if re.search("require_(frozen|equal)", module.code) else None
