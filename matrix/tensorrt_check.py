"""Checks the TensorRT names that trtparity uses against the bindings of 10.3, the oldest it supports.

Those bindings cannot be imported without TensorRT's libraries, but their binary holds every name.
"""

import ast
import re

from matrix.host_uses import our_modules
from matrix.workspace import wheel

BINDINGS = "tensorrt-cu12-bindings==10.3.0"
# Each is used only after a probe has found it.
PROBED = {
    *("add_cumulative", "CumulativeOperation", "add_dynamic_quantize", "AttentionNormalizationOp"),
    *("add_attention_v2", "CausalMaskKind", "IStreamWriter", "build_serialized_network_to_stream"),
    *("ComputeCapability", "set_compute_capability", "num_compute_capabilities", "CURRENT"),
}
_IN_PYTHON = {"__version__"}
"""Of the package around the binary."""
_OBJECTS = {"trt", "tensorrt()", "network", "layer", "loop", "builder", "config", "probe.net"}


def _names(node):
    if isinstance(node, ast.Attribute):
        owner = ast.unparse(node.value)
        parts = owner.split(".")
        is_enum = len(parts) > 1 and parts[-2] in ("trt", "tensorrt()") and node.attr.isupper()
        if is_enum or owner in _OBJECTS or parts[-1] in _OBJECTS:
            yield node.attr
    if (
        isinstance(node, ast.Call)
        and node.args
        and isinstance(first := getattr(node.args[0], "value", 0), str)
    ):
        method = re.fullmatch(r"(?:self|.*net)\.(add|binary|unary)", ast.unparse(node.func))
        if method and method[1] == "add":
            yield f"add_{first}"
            yield from (each.arg for each in node.keywords if each.arg not in (None, "inputs"))
        elif method:
            yield first


def problems():
    binary = wheel(BINDINGS).read("tensorrt_bindings/tensorrt.so")
    return sorted(
        {
            f"{path}:{node.lineno}: {name} is not in TensorRT 10.3"
            for path, tree in our_modules()
            if path.parts[1] in ("_host", "converters")
            for node in ast.walk(tree)
            for name in _names(node)
            if name not in PROBED | _IN_PYTHON and f"{name}\0".encode() not in binary
        }
    )
