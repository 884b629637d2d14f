"""Wraps the step that partitions a lowered graph and builds its engines. Every entry point that returns
a module goes through it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.assumptions.bare_engines import asserting
from trtparity._host.call.bindings import EngineBindings, is_for_tensorrts_own_runtime
from trtparity._host.call.boundary import restore_call
from trtparity._host.call.results import Results
from trtparity._host.call.signature import take_signature
from trtparity._host.loading import attribute_of, upstream
from trtparity._host.patches import convert_module
from trtparity._host.patches.convert_module import Recovery, StartOver
from trtparity._host.patching import replaced_throughout
from trtparity._host.releases import only_on
from trtparity.graph.marks import SIGNATURE

_one_at_a_time = threading.RLock()
"""Each compile patches `convert_module` for itself."""


@contextmanager
def patch(recovery_for: Callable[[GraphModule], Recovery]) -> Iterator[None]:
    stock_compile = upstream("dynamo._compiler:compile_module")

    def compile_module(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if SIGNATURE not in gm.meta:  # a caller that lowered the graph by itself
            take_signature(gm)
        if settings := kwargs.get("settings") or next(iter(args[2:]), None):
            _keep_the_weights(settings)
        signature = gm.meta.pop(SIGNATURE)
        gm.meta.pop("complex_input_names", None)  # or Torch-TensorRT would adapt the call too
        results = Results(gm, signature)
        tested_by_the_engine = signature.conditions if is_for_tensorrts_own_runtime() else ()
        with _one_at_a_time, asserting(tested_by_the_engine, gm.graph):
            module = _with_retries(lambda: stock_compile(gm, *args, **kwargs), recovery_for(gm))
        restore_call(module, signature, results)
        return module

    with replaced_throughout("torch_tensorrt", stock_compile, compile_module), _returning_a_graph():
        yield


def _with_retries(attempt: Callable[[], GraphModule], recovery: Recovery) -> GraphModule:
    while True:
        bindings = EngineBindings()
        try:
            with convert_module.patch(bindings, recovery):
                module = attempt()
        except StartOver:
            recovery.restore()
        else:
            bindings.adapt_calls(module)
            recovery.finish()
            return module


def _keep_the_weights(settings: Any) -> None:
    if attribute_of(settings, "release_weights_after_build", since=(2, 15)):
        logging.getLogger("trtparity").warning(
            "release_weights_after_build is ignored: it would empty the model's own weights, and a compile "
            "that starts over needs them; delete the model after the compile instead"
        )
        settings.release_weights_after_build = False


@only_on(since=(2, 15))
def _returning_a_graph() -> AbstractContextManager[None]:
    """Under `require_full_compilation`, the result would be the engine itself, which takes flat tensors."""
    stock_test = upstream("dynamo._compiler:_placeholders_are_engine_bindings")
    return replaced_throughout("torch_tensorrt", stock_test, lambda _: False)
