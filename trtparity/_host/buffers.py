"""From 2.14 on, the host turns the buffers that a model writes into inputs and hidden outputs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.fx import GraphModule

from trtparity._host.loading import optional_seam, seam
from trtparity._host.patching import replaced


def before_lifting(step: Callable[[GraphModule], object]) -> AbstractContextManager[None]:
    """That happens before any lowering pass, and hides the buffers' values from them."""
    lift = optional_seam("dynamo._compiler:lift_mutated_buffers")
    if lift is None:
        return nullcontext()

    def step_and_lift(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        step(gm)
        return lift(gm, *args, **kwargs)

    return replaced(seam("dynamo._compiler"), "lift_mutated_buffers", step_and_lift)


def never_updated(compiled: GraphModule) -> list[str]:
    """The buffers whose new values the compiled module computes, as its last outputs, and then drops."""
    return list(getattr(compiled, "meta", {}).get("_copyback_mutation_buffers", ()))
