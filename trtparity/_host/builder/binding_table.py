"""An engine's inputs and outputs, as the builder lists them in its log."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

HEADING = "I/O Tensors:"
_ROW = re.compile(
    r"Name: (.*), IOMode: \w+, DataType: (\w+), Dimensions: (\[[-\d,]*\]), Location: (\w+), "
    r"IsShapeInferenceIO: (\w+)"
)
_TYPE_NAMES = {"BFLOAT16": "BF16"}


class Binding(NamedTuple):
    type: str
    """As `trt.DataType` names it."""
    shape: tuple[int, ...]
    """A dynamic size is -1."""
    is_on_the_host: bool
    is_shape_tensor: bool


def read(messages: Sequence[str], network: Any) -> dict[str, Binding]:
    """By name. Where the builder logs no such table, the network's own declarations stand for it."""
    rows = _ROW.findall("\n".join(each.partition(HEADING)[2] for each in messages))
    logged = {
        name: Binding(
            _TYPE_NAMES.get(type.upper(), type.upper()),
            tuple(json.loads(shape)),
            location == "Host",
            is_shape_tensor == "true",
        )
        for name, type, shape, location, is_shape_tensor in rows
    }
    return logged or _declared(network)


def _declared(network: Any) -> dict[str, Binding]:
    inputs = map(network.get_input, range(network.num_inputs))
    found = {}
    for each in (*inputs, *map(network.get_output, range(network.num_outputs))):
        is_shape_tensor = each.is_network_input and each.is_shape_tensor
        found[each.name] = Binding(each.dtype.name, tuple(each.shape), is_shape_tensor, is_shape_tensor)
    return found
