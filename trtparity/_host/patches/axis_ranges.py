"""Makes the range of each dynamic axis of an engine cover the sizes that the model takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule

from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.sizes import assumed_maximum, formula, least_size, number_at, shape_env_of


@contextmanager
def patch() -> Iterator[None]:
    stock_range = upstream("dynamo.partitioning.common:extract_var_range_info")

    def range_of(size: Any, *args: Any, **kwargs: Any) -> Any:
        found = dict(stock_range(size, *args, **kwargs))
        if found["max"] is None:
            found["max"] = assumed_maximum(found["min"] or 0, found.get("opt") or 0)
        # Torch-TensorRT starts `n` at 1 but `4 * n` at 8, so a later engine would refuse a batch of one.
        model = model_of(size.node.shape_env)
        if found["min"] and not size.node.expr.is_Symbol:
            found["min"] = min(found["min"], max(least_size(size, 1, model.at_least_two), 1))
        elif size.node.expr in model.at_least_two:
            found["min"] = max(found["min"], 2)
        if model.asked_ranges.keys() >= formula(size).free_symbols and not TracingContext.try_get():
            usual = {symbol: ends[1] for symbol, ends in model.asked_ranges.items()}
            found["opt"] = max(number_at(size, usual), found["min"])  # the example may have been larger
        if TracingContext.try_get() and size.node.has_hint():
            _compile_again_outside_of(found, size)
        return found

    with replaced(upstream("dynamo.partitioning.common:"), "extract_var_range_info", range_of), _narrowing():
        yield


@only_on(since=(2, 14))
def _narrowing() -> AbstractContextManager[None]:
    """Torch-TensorRT raises if export has narrowed an `Input`'s range, as for two that must be equal."""
    stock_bounds = upstream("dynamo._compiler:_build_user_symbol_bounds", since=(2, 14))

    def bounds(gm: GraphModule, *args: Any) -> Any:
        shape_env = shape_env_of(gm.graph.nodes)
        if shape_env is None or not (asked := model_of(shape_env).asked_ranges):
            return stock_bounds(gm, *args)
        return {symbol: (low, high) for symbol, (low, _, high) in asked.items()}

    return replaced(upstream("dynamo._compiler"), "_build_user_symbol_bounds", bounds)


def _compile_again_outside_of(found: dict[str, int], size: Any) -> None:
    """For `torch.compile`, where the user gave no range. Each comparison of a size becomes a Dynamo guard."""
    found["min"] = min(found["min"], size.node.hint)
    bool(size >= found["min"])
    bool(size <= found["max"])
