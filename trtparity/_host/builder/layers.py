"""Reads the layers of a network."""

from __future__ import annotations

from typing import Any

from trtparity._host.loading import tensorrt

SIGNATURE = "[trtparity]"
"""Part of the name of every layer that `Net` adds."""


def layers_of(network: Any, first: int = 0) -> list[Any]:
    return [network.get_layer(index) for index in range(first, network.num_layers)]


def layer_type(layer: Any) -> str:
    """Pooling and activation layers use `.type` for their own kind."""
    return str(tensorrt().ILayer.type.__get__(layer).name)


def inputs_of(layer: Any) -> list[Any]:
    return [each for each in map(layer.get_input, range(layer.num_inputs)) if each is not None]


def is_ours(layer: Any) -> bool:
    return SIGNATURE in layer.name
