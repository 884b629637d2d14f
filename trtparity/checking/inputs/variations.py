"""Other calls that a user may well make, and that a compiled module must get right or refuse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trtparity.checking.inputs.sizes import user_inputs
from trtparity.checking.running.calls import Call
from trtparity.checking.verdict.compare import distance


def variations(
    program: ExportedProgram, inputs: Sequence[Any], first: Call
) -> Iterator[tuple[str, list[Any]]]:
    """Each comes with its description for the report. `first` is eager's call on `inputs`."""
    nodes = user_inputs(program)
    for at, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
        if type(value) in (bool, int, float) and not isinstance(node.meta.get("val"), torch.SymInt):
            other = not value if isinstance(value, bool) else value + 1
            yield (
                f"{node.name}={other}, which torch.export froze at {value}",
                [*inputs[:at], other, *inputs[at + 1 :]],
            )
        elif isinstance(value, Tensor) and distance(first.inputs[at], value.cpu()):
            for other, x in enumerate(inputs):
                if (
                    isinstance(x, Tensor)
                    and x is not value
                    and (x.shape, x.dtype) == (value.shape, value.dtype)
                ):
                    words = f"one tensor as both {node.name} and {nodes[other].name}"
                    yield words, [*inputs[:other], value, *inputs[other + 1 :]]
                    break
