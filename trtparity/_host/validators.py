"""Asks Torch-TensorRT's own validators about a node, which answer only yes or no."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from trtparity._host.host_api import stock_converters, validates
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def validate(node: Node, settings: Any) -> tuple[list[Any], list[str]]:
    """The converters whose validators accept the node, and what the validators logged meanwhile."""
    logger = upstream("dynamo.conversion.aten_ops_converters:_LOGGER")
    logged: list[str] = []

    def note(message: object, *args: object, **_: object) -> None:
        logged.append(str(message) % args if args else str(message))

    with replaced(logger, "debug", note), replaced(logger, "warning", note):
        converters = stock_converters().get(node.target, ())
        return [each for each in converters if validates(each, node, settings)], logged
