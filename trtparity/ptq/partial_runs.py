"""Runs one graph with any of its nodes quantized, and the others in float."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from trtparity.ptq.batches import Call
from trtparity.ptq.program_editor import ProgramEditor

Values = dict[Node, Any]


class Variant(NamedTuple):
    quantized: Collection[Node]
    steps: list[Node]
    """Those nodes, and all that follows from them."""
    reused: set[Node]
    """What the steps read of the float run."""


class PartialRuns:
    """Make it before the Q/DQ nodes are inserted: it notes the arguments that each node has in float."""

    def __init__(self, editor: ProgramEditor) -> None:
        self._editor, self._outputs = editor, editor.user_outputs()
        calls = (node for node in editor.graph.nodes if node.op == "call_function")
        self._float_arguments = {node: (node.args, node.kwargs) for node in calls}
        self._inputs = {node: node.all_input_nodes for node in self._float_arguments}

    def variant(self, quantized: Collection[Node]) -> Variant:
        steps: dict[Node, None] = {}
        for node, inputs in self._inputs.items():
            if node in quantized or any(each in steps for each in inputs):
                steps[node] = None
        reused = {each for node in steps for each in self._inputs[node] if each not in steps}
        return Variant(quantized, list(steps), reused)

    def in_float(self, call: Call, variants: Iterable[Variant]) -> Values:
        values = self._editor.input_values(call)
        kept = set(values).union(*(variant.reused for variant in variants))
        return self._run(values, Variant((), list(self._inputs), kept))

    def quantized(self, floats: Values, variant: Variant) -> Values:
        return self._run(dict(floats), variant)

    def outputs(self, values: Values) -> list[torch.Tensor]:
        results = (values[node] for node in self._outputs)
        return [each for each in results if isinstance(each, torch.Tensor) and each.is_floating_point()]

    def _run(self, values: Values, variant: Variant) -> Values:
        def call(node: Any, arguments: Any) -> Any:
            args, kwargs = map_arg(arguments, value)
            return node.target(*args, **kwargs)

        def value(node: Node) -> Any:
            """Inserted nodes are computed as they are needed."""
            return values[node] if node in values else call(node, (node.args, node.kwargs))

        kept = variant.reused.union(self._outputs)
        last_user = {each: node for node in variant.steps for each in self._inputs[node] if each not in kept}
        for node in variant.steps:
            is_quantized = node in variant.quantized
            values[node] = call(
                node, (node.args, node.kwargs) if is_quantized else self._float_arguments[node]
            )
            for each in self._inputs[node]:
                if last_user.get(each) is node:
                    del values[each]
        return values
