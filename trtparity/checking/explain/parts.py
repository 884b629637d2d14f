"""Finds the wrong node among those that one op of the model became. The check judged only the last."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.checking.running.compiled import Compiled
from trtparity.checking.running.devices import call_on_the_cpu
from trtparity.checking.verdict.compare import beyond_tolerance
from trtparity.graph.marks import ORIGIN
from trtparity.graph.nodes import is_pointwise


def wrong_part(node: Node, compiled: Compiled, inputs: Sequence[Any]) -> Node:
    """Only pointwise ones are tried: they have no ties and no sums, so the tolerance alone judges them."""
    origin = node.meta.get(ORIGIN)
    siblings = (each for each in compiled.lowered if origin and each.meta.get(ORIGIN) == origin)
    parts = [each for each in siblings if is_pointwise(each) and each.name != node.name]
    needed = {each.name for part in parts for each in (part, *part.all_input_nodes)}
    values: dict[str, Tensor] = {}

    def keep(each: Node, value: Tensor) -> Tensor:
        if each.name in needed:
            values[each.name] = value
        return value

    if parts:
        with suppress(Exception):  # a wrong value may stop a later node
            compiled.run(inputs, keep)
    for part in parts:
        with suppress(KeyError, RuntimeError):  # a size, or a fused node, shows no value
            args, kwargs = map_arg((part.args, part.kwargs), lambda each: values[each.name])
            if beyond_tolerance(values[part.name], call_on_the_cpu(part.target, args, kwargs)).any():
                return part
    return node
