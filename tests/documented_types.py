"""The types that standard TensorRT's operator reference gives each layer. TensorRT-RTX builds more.

As a pytest plugin (`-p tests.documented_types`), it holds every network of a test run to them.
"""

import pytest

from trtparity._host.builder.layers import is_ours, layer_type, layers_of
from trtparity._host.engines import offline
from trtparity._host.loading import tensorrt
from trtparity._host.patching import replaced

FLOATS = {"FLOAT", "HALF", "BF16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
MOVED = NUMBERS | {"BOOL", "INT8", "INT4", "FP8"}
CODES = {"INT8", "INT4", "FP8", "FP4"}

FIRST_INPUT = {
    "ACTIVATION": FLOATS,
    "CAST": NUMBERS | {"BOOL", "INT8", "UINT8"},
    "CONCATENATION": MOVED,
    "CONDITION": {"BOOL"},
    **dict.fromkeys(("CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT"), FLOATS | {"INT32", "BOOL"}),
    "CUMULATIVE": NUMBERS,
    "DEQUANTIZE": CODES,
    "GATHER": MOVED,
    "IDENTITY": NUMBERS | {"BOOL", "INT8", "UINT8"},
    "MATRIX_MULTIPLY": FLOATS,
    "REDUCE": NUMBERS | {"INT8"},
    "SELECT": {"BOOL"},
    "SHAPE": MOVED | {"UINT8"},
    "TOPK": NUMBERS,
    "TRIP_LIMIT": {"BOOL", "INT32", "INT64"},
    **dict.fromkeys(("SHUFFLE", "SQUEEZE", "UNSQUEEZE"), MOVED),
    **dict.fromkeys(("QUANTIZE", "DYNAMIC_QUANTIZE"), FLOATS),
    **dict.fromkeys(("ITERATOR", "RECURRENCE", "LOOP_OUTPUT"), NUMBERS | {"BOOL"}),
    **dict.fromkeys(("SLICE STRICT_BOUNDS", "SLICE WRAP"), MOVED),
    **dict.fromkeys(("SLICE FILL", "SLICE CLAMP", "SLICE REFLECT"), MOVED - {"INT64", "BF16"}),
    **{
        f"ELEMENTWISE {op}": NUMBERS | {"INT8"}
        for op in ("SUM", "SUB", "PROD", "DIV", "FLOOR_DIV", "MIN", "MAX")
    },
    **{f"ELEMENTWISE {op}": NUMBERS for op in ("EQUAL", "GREATER", "LESS")},
    **{f"ELEMENTWISE {op}": {"BOOL"} for op in ("AND", "OR", "XOR")},
    **{f"UNARY {op}": NUMBERS | {"INT8"} for op in ("ABS", "NEG", "SIGN")},
    **{f"UNARY {op}": FLOATS for op in ("EXP", "LOG", "ROUND", "FLOOR", "CEIL", "ISNAN", "ISINF")},
    "UNARY NOT": {"BOOL"},
}
OUTPUT = {
    "CAST": FIRST_INPUT["CAST"],
    "CONSTANT": MOVED | CODES | {"E8M0"},
    "DEQUANTIZE": FLOATS,
    "FILL": {"FLOAT", "INT32", "INT64"},
    "QUANTIZE": CODES,
    "SELECT": NUMBERS | {"BOOL"},
}
_VARIANTS = {
    "SLICE": ("ISliceLayer", "mode"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "UNARY": ("IUnaryLayer", "op"),
}


def kind_of(layer):
    if (kind := layer_type(layer)) not in _VARIANTS:
        return kind
    owner, attribute = _VARIANTS[kind]
    layer.__class__ = getattr(tensorrt(), owner)  # a network hands out its layers as ILayer
    return f"{kind} {getattr(layer, attribute).name}"


def undocumented(layers):
    """A layer whose kind has no row counts too, so that the table keeps up with the converters."""
    for layer in layers:
        kind = kind_of(layer)
        if kind not in FIRST_INPUT and kind not in OUTPUT:
            yield f"{kind} has no row"
        if kind in FIRST_INPUT and (name := layer.get_input(0).dtype.name) not in FIRST_INPUT[kind]:
            yield f"{kind} reads {name}"
        if kind in OUTPUT and (name := layer.get_output(0).dtype.name) not in OUTPUT[kind]:
            yield f"{kind} writes {name}"


def undocumented_in(network):
    return sorted(set(undocumented(filter(is_ours, layers_of(network)))))


@pytest.fixture(autouse=True)
def _every_network_has_documented_types():
    found, build = set(), offline.build

    def walk_and_build(builder, network, *rest):
        if (built := build(builder, network, *rest)) is not None:
            found.update(undocumented_in(network))
        return built

    with replaced(offline, "build", walk_and_build):
        yield
    assert not found, "standard TensorRT does not document these"
