"""A small graph as a network that is never built, to see on the evaluator what its converters made."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity import reference
from trtparity._host.builder import targets
from trtparity._host.builder.building import collected_errors
from trtparity._host.loading import host, upstream
from trtparity._host.silence import quiet_libraries
from trtparity.graph.sizes import example_of, is_dynamic


def _input_spec(node: Node) -> Any:
    """Without a build, its range only tells the dynamic axes from the static ones."""
    value = node.meta["val"]
    shape = getattr(value, "shape", [value])
    # Without a tensor, `Input` would draw a random one of the full size.
    facts = {"dtype": getattr(value, "dtype", torch.int64), "name": node.name, "torch_tensor": torch.empty(0)}
    if not is_dynamic(*shape):
        return host().Input(shape=tuple(shape), **facts)
    usual = [example_of(size) for size in shape]
    larger = [at + is_dynamic(size) for at, size in zip(usual, shape, strict=True)]
    return host().Input(
        min_shape=usual, opt_shape=usual, max_shape=larger, is_shape_tensor=is_dynamic(value), **facts
    )


class TrialNetwork:
    def __init__(self, gm: GraphModule, settings: Any) -> None:
        specs = list(map(_input_spec, gm.graph.find_nodes(op="placeholder")))
        dtypes = upstream("dynamo.conversion._conversion:infer_module_output_dtypes")(
            gm, truncate_double=settings.truncate_double
        )
        with (
            quiet_libraries(),
            collected_errors(),
            targets.current().on_its_device(),
            reference.recording() as notes,
        ):
            self._interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")(
                gm, specs, output_dtypes=dtypes, compilation_settings=settings
            )
            self._interpreter._construct_trt_network_def()
            self._evaluator = reference.Evaluator(self._interpreter.ctx.net, notes)

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """With an input on the meta device, the results that depend on its data have only their shapes."""
        tensors = [each if torch.is_tensor(each) else torch.tensor([each]) for each in inputs]
        fed = dict(zip(self._interpreter._input_names, tensors, strict=True))
        with collected_errors(), reference.ShapesOnly() if any(x.is_meta for x in tensors) else nullcontext():
            outputs = self._evaluator.run(fed)
        return [outputs[name] for name in self._interpreter._output_names]
