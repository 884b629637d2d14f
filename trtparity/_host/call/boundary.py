"""The one wrapper of `compile_module`, and the patches that lead each entry point through it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.assumptions.bare_engines import asserting
from trtparity._host.call import bindings, entry_points, examples, exporters, torch_compile
from trtparity._host.call.forward import forward_of
from trtparity._host.call.results import Results, attribute
from trtparity._host.call.signature import Signature, after_the_inputs, take_signature
from trtparity._host.loading import upstream
from trtparity._host.patches.failed_conversions import Recovery, compile_recovering
from trtparity._host.patching import replaced_throughout
from trtparity._host.releases import only_on
from trtparity.graph.marks import SIGNATURE

_one_at_a_time = threading.RLock()
"""A compile replaces functions of Torch-TensorRT's while it runs."""


@contextmanager
def keeping_the_call(recovery_for: Callable[[GraphModule], Recovery]) -> Iterator[None]:
    stock_compile = upstream("dynamo._compiler:compile_module")

    def compile_module(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        def attempt() -> GraphModule:
            return bindings.compile_with_bindings(lambda: stock_compile(gm, *args, **kwargs))

        if SIGNATURE not in gm.meta:  # a caller that lowered the graph by itself
            take_signature(gm)
        _keep_the_weights(kwargs.get("settings") or next(iter(args[2:]), None))
        signature = gm.meta.pop(SIGNATURE)
        gm.meta.pop("complex_input_names", None)  # or Torch-TensorRT would adapt the call too
        results = Results(gm, signature)
        in_the_engine = signature.conditions if bindings.is_for_tensorrts_own_runtime() else ()
        with _one_at_a_time, asserting(in_the_engine, gm.graph):
            module = compile_recovering(attempt, recovery_for(gm))
        _close(module, signature, results)
        return module

    with ExitStack() as stack:
        for patch in (
            replaced_throughout("torch_tensorrt", stock_compile, compile_module),
            _returning_a_graph(),
            examples.taking_any_example(),
            entry_points.reading_programs(),
            entry_points.noting_mutable_modules(),
            entry_points.leaving_buffers_to_us(),
            entry_points.keeping_the_call_of_bare_engines(),
            entry_points.keeping_the_call_in_cuda_graphs(),
            torch_compile.keeping_clones_and_items(),
            torch_compile.keeping_writes_and_views(),
            exporters.declaring_the_call(),
        ):
            stack.enter_context(patch)
        yield


def _keep_the_weights(settings: Any) -> None:
    if getattr(settings, "release_weights_after_build", None):
        logging.getLogger("trtparity").warning(
            "release_weights_after_build is ignored: it would empty the model's own weights, and a compile "
            "that starts over needs them; delete the model after the compile instead"
        )
        settings.release_weights_after_build = False


@only_on(since=(2, 15))
def _returning_a_graph() -> AbstractContextManager[None]:
    """Under `require_full_compilation` it would return the engine itself, which takes only flat tensors."""
    stock_test = upstream("dynamo._compiler:_placeholders_are_engine_bindings", since=(2, 15))
    return replaced_throughout("torch_tensorrt", stock_test, lambda _: False)


def _close(module: GraphModule, signature: Signature, results: Results) -> None:
    graph, targets = module.graph, signature.inputs(module.graph)
    bound = {}
    with graph.inserting_before(after_the_inputs(graph)):
        for place, node in targets.items():
            if isinstance(place, str):
                targets[place] = attribute(module, place, signature.state[place], node)
                node.replace_all_uses_with(targets[place])
                graph.erase_node(node)
            value = signature.state[place] if isinstance(place, str) else signature.arguments[place]
            bound[place] = bindings.bound(targets[place], value)
    results.finish(module, targets, bound)
    if signature.layout:
        graph.set_codegen(forward_of(signature, targets))
    module.recompile()
