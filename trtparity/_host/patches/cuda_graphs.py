"""Records a CUDA graph for each engine where one for the whole module would change the call.

Torch-TensorRT's wrapper for a whole module warms up on made-up inputs, replays on copies of the real ones,
and returns flat tensors. On TensorRT-RTX, its C++ runtime leaves an engine's graph to TensorRT, but does
not ask for one. On standard TensorRT, it replays an engine's graph whatever integers the engine is given.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from trtparity._host.call.bindings import is_engine
from trtparity._host.call.results import without_assertions
from trtparity._host.call.signature import layout_of, outputs_of
from trtparity._host.loading import attribute_of, upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity._host.releases import is_rtx, only_on
from trtparity.graph.nodes import is_number

logger = logging.getLogger("trtparity")


@contextmanager
def patch() -> Iterator[None]:
    stock_module = upstream("runtime._cudagraphs:get_cuda_graph_module")

    def get_cuda_graph_module(module: Any) -> Any:
        is_split = _is_split(module)
        if not is_rtx() and _has_an_engine_that_takes_a_free_integer(module):
            logger.warning("an engine takes an integer that a CUDA graph would freeze, so none is recorded")
            return module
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

    with replaced_throughout("torch_tensorrt", stock_module, get_cuda_graph_module), _asking_rtx_to_capture():
        yield


@only_on(since=(2, 13))
def _asking_rtx_to_capture() -> AbstractContextManager[None]:
    """Torch-TensorRT applies the strategy on entry, and puts the engines' own back on exit."""
    manager = upstream("runtime._cudagraphs:_CudagraphsContextManager")
    stock_enter = manager.__enter__

    def enter(self: Any) -> Any:
        module = self.compiled_module
        if is_rtx() and isinstance(module, GraphModule):
            is_per_engine = not _is_split(module) or _lost_in_one_cuda_graph(module)
            if is_per_engine and attribute_of(self, "_cuda_graph_strategy", since=(2, 13)) is None:
                self._cuda_graph_strategy = "whole_graph_capture"
        return stock_enter(self)

    return replaced(manager, "__enter__", enter)


def _is_split(module: Any) -> bool:
    return any("_run_on_gpu" in name for name, _ in module.named_children())


def _numbers_given_to(engine: Node) -> list[Any]:
    fills = (each for each in engine.all_input_nodes if each.target is torch.ops.aten.full.default)
    return [number.meta["val"] for each in fills for number in each.all_input_nodes]


def _engines_of(module: Any) -> list[Node]:
    return list(filter(is_engine, module.graph.nodes)) if isinstance(module, GraphModule) else []


def _has_an_engine_that_takes_a_free_integer(module: Any) -> bool:
    """One that the shapes of that engine's inputs do not give, by which the runtime records anew."""
    for engine in _engines_of(module):
        tensors = pytree.tree_leaves([each.meta.get("val") for each in engine.all_input_nodes])
        if free_symbols(_numbers_given_to(engine)) - free_symbols(list(filter(torch.is_tensor, tensors))):
            return True
    return False


def _lost_in_one_cuda_graph(module: Any) -> str | None:
    if not isinstance(module, GraphModule):
        return None
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        return "writes to its inputs or state"
    if any(map(_numbers_given_to, _engines_of(module))):
        return "passes a number to an engine"
    layout, results = layout_of(module.graph), outputs_of(module.graph)
    flat = map(pytree.tree_structure, (0, [0] * len(results), (0,) * len(results)))
    if any(not isinstance(each, Node) or is_number(each) for each in results) or (
        layout and layout.out_spec not in flat
    ):
        return "returns more than a sequence of tensors"
    return "needs guards on its arguments" if re.search("require_(frozen|equal|order)", module.code) else None
