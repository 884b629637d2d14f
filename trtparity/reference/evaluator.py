"""Runs a network on given inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .dtypes import TORCH_DTYPES
from .graph import Graph
from .reuse import LAST_RUNS, copies
from .schedule import schedule
from .steps import Tap, TapInLoops
from .weights import ACTIVE_NOTES, Notes


class Evaluator:
    """Computes on the CPU what a finished `INetworkDefinition` says.

    `notes` come from the `recording()` in which the network was constructed. The weights are not copied,
    so their memory must outlive every run.
    """

    def __init__(self, network: Any, notes: Notes | None = None) -> None:
        self._network = network  # owns the layers
        self._notes = notes
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        self._inputs = {tensor.name: (tensor.dtype.name, tuple(tensor.shape)) for tensor in inputs}
        outputs = [network.get_output(index).name for index in range(network.num_outputs)]
        graph = Graph(network)
        for name in outputs:
            if (node := graph.producers.get(name)) is not None and node.within:
                raise ValueError(f'output "{name}" is inside a loop or a conditional')
        self._block = schedule(graph, None, outputs, graph.assertions[None])

    def run(self, inputs: Mapping[str, Tensor], tap: Tap | None = None) -> dict[str, Tensor]:
        """The network's outputs by name.

        `tap(name, value)` sees each tensor that is computed outside a loop's body, and returns the value
        that later layers get in its place. It must not write to `value`, which may be a view of a weight.
        """
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the network's inputs are {list(self._inputs)}, but got {list(inputs)}")
        values = {name: self._checked(name, value) for name, value in inputs.items()}
        last_runs = LAST_RUNS.get()
        if last_runs and not tap and (known := last_runs.outputs(self, values)) is not None:
            return copies(known)
        replaced: list[str] = []
        token = ACTIVE_NOTES.set(self._notes)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = self._block.run(dict(values), tap and _noting_replacements(tap, replaced))
        finally:
            ACTIVE_NOTES.reset(token)
        outputs = dict(zip(self._block.targets, results, strict=True))
        if last_runs and not replaced:
            last_runs.add(self, values, outputs)
        return copies(outputs)  # a result may be a view of an input, or of weights that are about to be freed

    def _checked(self, name: str, value: Tensor) -> Tensor:
        type_name, shape = self._inputs[name]
        if not isinstance(value, Tensor):
            raise TypeError(f'input "{name}" must be a tensor, not {type(value).__name__}')
        if value.dtype != TORCH_DTYPES.get(type_name):
            raise ValueError(
                f'input "{name}" must be {TORCH_DTYPES.get(type_name, type_name)}, not {value.dtype}'
            )
        if value.ndim != len(shape) or any(
            want not in (-1, got) for want, got in zip(shape, value.shape, strict=True)
        ):
            raise ValueError(f'input "{name}" must have shape {shape}, not {tuple(value.shape)}')
        return value if value.is_meta else value.detach().cpu()


def _noting_replacements(tap: Tap, replaced: list[str]) -> Tap:
    def noting(name: str, value: Tensor) -> Tensor:
        if (replacement := tap(name, value)) is not value:
            replaced.append(name)
        return replacement

    return TapInLoops(noting) if isinstance(tap, TapInLoops) else noting
