"""Spares a network a second run on the same inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

_MOST_BYTES = 2**29


class LastRuns:
    """The inputs and outputs of each network's last run, as far as they fit."""

    def __init__(self) -> None:
        self._runs: dict[object, tuple[Tensors, Tensors]] = {}

    def add(self, network: object, inputs: Tensors, outputs: Tensors) -> None:
        self._runs.pop(network, None)
        runs = [*self._runs.values(), (inputs, outputs)]
        if sum(x.nbytes for run in runs for tensors in run for x in tensors.values()) <= _MOST_BYTES:
            self._runs[network] = copies(inputs), copies(outputs)

    def outputs(self, network: object, inputs: Tensors) -> Tensors | None:
        if network not in self._runs:
            return None
        given, outputs = self._runs[network]
        return outputs if all(_have_same_bits(given[name], inputs[name]) for name in given) else None


LAST_RUNS: ContextVar[LastRuns | None] = ContextVar("last runs", default=None)


@contextmanager
def reusing_runs() -> Iterator[None]:
    """Until exit, a run without a tap returns the outputs of the network's last run on the same inputs."""
    token = LAST_RUNS.set(LastRuns())
    try:
        yield
    finally:
        LAST_RUNS.reset(token)


def copies(tensors: Tensors) -> dict[str, Tensor]:
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return torch.equal(a.view(bits), b.view(bits))
