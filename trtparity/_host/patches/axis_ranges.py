"""Gives an engine's dynamic axes ranges that hold what the model takes."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule

from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity.graph.sizes import assumed_maximum, least_size, shape_env_of

_ON_STRIDES = ("is_contiguous", "is_non_overlapping_and_dense", "_is_non_overlapping_and_dense_or_false")


@contextmanager
def bounding_axes() -> Iterator[None]:
    stock_range = upstream("dynamo.partitioning.common:extract_var_range_info")
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:post_lowering")

    def range_of(size: Any, *args: Any, **kwargs: Any) -> Any:
        found = dict(stock_range(size, *args, **kwargs))
        if found.get("max") is None:
            found["max"] = assumed_maximum(found.get("min") or 0, found.get("opt") or 0)
        # It starts a size `n` at 1, but `4 * n` at 8, so that a later engine refuses a batch of one.
        at_least_two = model_of(size.node.shape_env).at_least_two
        if found.get("min") and not size.node.expr.is_Symbol:
            found["min"] = min(found["min"], max(least_size(size, 1, at_least_two), 1))
        elif size.node.expr in at_least_two:
            found["min"] = max(found["min"], 2)
        if TracingContext.try_get() and size.node.has_hint():
            _compile_again_outside_of(found, size)
        return found

    @functools.wraps(stock_lowering)
    def post_lowering(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        shape_env = shape_env_of(gm.graph.find_nodes(op="placeholder"))
        with _ignoring_strides(shape_env) if shape_env else nullcontext():
            return stock_lowering(gm, *args, **kwargs)

    with (
        replaced(upstream("dynamo.partitioning.common:"), "extract_var_range_info", range_of),
        replaced_throughout("torch_tensorrt", stock_lowering, post_lowering),
    ):
        yield


def _compile_again_outside_of(found: dict[str, int], size: Any) -> None:
    """Under `torch.compile`, where the user gave no range. A comparison of a size becomes a guard."""
    found["min"] = min(found["min"], size.node.hint)
    bool(size >= found["min"])
    bool(size <= found["max"])


def _ignoring_strides(shape_env: Any) -> AbstractContextManager[None]:
    """To choose a result's strides, PyTorch asks if it has two elements, and narrows each range to that."""
    stock_evaluate = shape_env.evaluate_sym_node

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
        is_on_strides = any(frame.f_code.co_name in _ON_STRIDES for frame, _ in callers)
        with shape_env.suppress_guards() if is_on_strides else nullcontext():
            return stock_evaluate(*args, **kwargs)

    return replaced(shape_env, "evaluate_sym_node", evaluate)
