"""Runs a step before Torch-TensorRT turns the buffers that a model writes into inputs, from 2.14 on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


@only_on(since=(2, 14))
def before_lifting(step: Callable[[GraphModule], object]) -> AbstractContextManager[None]:
    """Lifting happens before any lowering pass, and hides the buffers' values from them."""
    lift = upstream("dynamo._compiler:lift_mutated_buffers")

    def step_and_lift(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        step(gm)
        return lift(gm, *args, **kwargs)

    return replaced(upstream("dynamo._compiler"), "lift_mutated_buffers", step_and_lift)
