"""Keeps the types of trtparity's layers in weakly typed networks, the default of Torch-TensorRT 2.8 and 2.9.

There, a tensor's type is only a suggestion: the builder may run any layer in any enabled precision.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from trtparity._host.builder import capabilities
from trtparity._host.builder.layers import is_ours, layer_type, layers_of
from trtparity._host.loading import attribute_of

_FLAGS_OF_HALVES = {"HALF": "FP16", "BF16": "BF16"}
_FLOATS = {"FLOAT", *_FLAGS_OF_HALVES}
_COMPUTE_NOTHING = {"CAST", "CONSTANT", "FILL", "SHAPE"}


class Pin(NamedTuple):
    """A layer's precision and the types of its outputs by index, as names of `DataType`."""

    layer: Any
    precision: str | None
    outputs: dict[int, str]


def applies(settings: Any) -> bool:
    """Whether Torch-TensorRT builds weakly typed networks under these settings."""
    is_explicit = attribute_of(settings, "use_explicit_typing", before=(2, 13), otherwise=True)
    return not is_explicit and capabilities.has("weak_typing")


def constraints(network: Any, enabled: set[str]) -> tuple[list[Pin], set[str]]:
    """The pins and builder flags that `network` needs, given the flags that the user `enabled`."""
    pins = [_pin(layer) for layer in layers_of(network) if is_ours(layer)]
    types = {name for pin in pins for name in (pin.precision, *pin.outputs.values()) if name}
    flags = {_FLAGS_OF_HALVES.get(name, name) for name in types - {"FLOAT"}}
    if flags & set(_FLAGS_OF_HALVES.values()) - enabled:
        # A flag holds for the whole network. The user did not ask to narrow the model's fp32 layers.
        others = (_pin(layer) for layer in layers_of(network) if not is_ours(layer))
        pins += [pin for pin in others if {pin.precision, *pin.outputs.values()} <= {"FLOAT", None}]
    pins = [pin for pin in pins if pin.precision or pin.outputs]
    return pins, flags | {"OBEY_PRECISION_CONSTRAINTS"} if pins else set()


def _pin(layer: Any) -> Pin:
    kind = layer_type(layer)
    inputs = [each.dtype.name for each in map(layer.get_input, range(layer.num_inputs)) if each is not None]
    outputs = {index: layer.get_output(index).dtype.name for index in range(layer.num_outputs)}
    # The float side of Q and DQ stays free, so that they still fuse with their neighbours.
    if kind == "QUANTIZE":
        return Pin(layer, None, outputs)
    if kind == "DEQUANTIZE":
        return Pin(layer, inputs[0], {})
    floats = [name for name in inputs if name in _FLOATS and kind not in _COMPUTE_NOTHING]
    return Pin(layer, next(iter(floats), None), {i: name for i, name in outputs.items() if name in _FLOATS})
