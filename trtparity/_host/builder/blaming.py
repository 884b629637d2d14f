"""Finds the cause of an error: a line of the user's code, or a node that the builder does not name."""

from __future__ import annotations

import bisect
import functools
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

    @functools.cache
    def errors_up_to(last: Node) -> list[str] | None:
        """None if that prefix builds."""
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
        return errors if built is None else None

    def is_refused(last: Node) -> bool:
        """A prefix may fail for another reason. Each error ends with its place in TensorRT's source."""
        places_in_source = (each.rpartition(" In ")[2] for each in errors_up_to(last) or ())
        return error.rpartition(" In ")[2] in places_in_source

    if (first := bisect.bisect_left(nodes, True, key=is_refused)) < len(nodes):
        return nodes[first]
    # If all nodes build, the cause is a cast that Torch-TensorRT puts behind an output.
    return nodes[-1] if nodes and errors_up_to(nodes[-1]) is None else None
