"""Finds the cause of an error: a line of the user's code, or a node that the builder does not name."""

from __future__ import annotations

import bisect
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from trtparity._host.builder.building import build, collected_errors
from trtparity._host.silence import STDERR, diverted

_RETURNABLE = ("FLOAT", "HALF", "BF16", "INT32", "INT64", "BOOL")
_LIBRARIES = {"torch", "torch_tensorrt", "trtparity", "numpy", "sympy", *sys.stdlib_module_names}


def users_line(error: BaseException) -> str:
    """The innermost frame of the traceback that is in the user's own code, as text for a message."""
    frames = [x for each in (error, error.__cause__) if each for x in traceback.walk_tb(each.__traceback__)]
    for frame, line in reversed(frames):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


def raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: {error}{users_line(error)}"


def first_unbuildable(interpreter: Any, tensors: Mapping[Node, Any], error: str) -> Node | None:
    """Bisects over prefixes of the network, and leaves it with other outputs marked."""
    network = interpreter.ctx.net
    places = {node: place for place, node in enumerate(interpreter.module.graph.nodes)}
    nodes = [
        node
        for node, tensor in tensors.items()
        if node.op == "call_function" and tensor.dtype.name in _RETURNABLE and not tensor.is_network_input
    ]

    def is_refused(last: Node) -> bool:
        for output in [network.get_output(index) for index in range(network.num_outputs)]:
            network.unmark_output(output)
        for node in nodes[: nodes.index(last) + 1]:
            if (
                any(places[user] > places[last] for user in node.users)
                and not tensors[node].is_network_output
            ):
                network.mark_output(tensors[node])
        with collected_errors() as errors, diverted(STDERR):
            built = build(interpreter.builder, network, interpreter._populate_trt_builder_config())
        # A prefix may fail for another reason. Each error ends with its place in TensorRT's source.
        return built is None and any(
            each.rpartition(" In ")[2] == error.rpartition(" In ")[2] for each in errors
        )

    first = bisect.bisect_left(nodes, True, key=is_refused)
    return nodes[first] if first < len(nodes) else None
