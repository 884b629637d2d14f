"""Makes the range of each dynamic axis of an engine cover the sizes that the model takes."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch._guards import TracingContext

from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.sizes import assumed_maximum, least_size


def patch() -> AbstractContextManager[None]:
    stock_range = upstream("dynamo.partitioning.common:extract_var_range_info")

    def range_of(size: Any, *args: Any, **kwargs: Any) -> Any:
        found = dict(stock_range(size, *args, **kwargs))
        if found["max"] is None:
            found["max"] = assumed_maximum(found["min"] or 0, found.get("opt") or 0)
        # Torch-TensorRT starts `n` at 1 but `4 * n` at 8, so a later engine would refuse a batch of one.
        at_least_two = model_of(size.node.shape_env).at_least_two
        if found["min"] and not size.node.expr.is_Symbol:
            found["min"] = min(found["min"], max(least_size(size, 1, at_least_two), 1))
        elif size.node.expr in at_least_two:
            found["min"] = max(found["min"], 2)
        if TracingContext.try_get() and size.node.has_hint():
            _compile_again_outside_of(found, size)
        return found

    return replaced(upstream("dynamo.partitioning.common:"), "extract_var_range_info", range_of)


def _compile_again_outside_of(found: dict[str, int], size: Any) -> None:
    """For `torch.compile`, where the user gave no range. Each comparison of a size becomes a Dynamo guard."""
    found["min"] = min(found["min"], size.node.hint)
    bool(size >= found["min"])
    bool(size <= found["max"])
