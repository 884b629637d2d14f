"""Runs one graph with any of its nodes quantized, and the others in float."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from trtparity.graph.running import Arguments, run_steps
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
        self._in_float = {node: Arguments(node.args, node.kwargs, node.all_input_nodes) for node in calls}

    def variant(self, quantized: Collection[Node]) -> Variant:
        steps: dict[Node, None] = {}
        for node, arguments in self._in_float.items():
            if node in quantized or any(each in steps for each in arguments.all_input_nodes):
                steps[node] = None
        reused = {each for node in steps for each in self._in_float[node].all_input_nodes} - steps.keys()
        return Variant(quantized, list(steps), reused)

    def in_float(self, call: Call, variants: Iterable[Variant]) -> Values:
        values = self._editor.input_values(call)
        kept = set(values).union(*(variant.reused for variant in variants))
        return self._run(values, Variant((), list(self._in_float), kept))

    def quantized(self, floats: Values, variant: Variant) -> Values:
        return self._run(dict(floats), variant)

    def outputs(self, values: Values) -> list[torch.Tensor]:
        results = (values[node] for node in self._outputs)
        return [each for each in results if isinstance(each, torch.Tensor) and each.is_floating_point()]

    def _run(self, values: Values, variant: Variant) -> Values:
        steps: dict[Node, None] = {}

        def add_inserted_inputs(node: Node) -> None:
            for each in node.all_input_nodes:
                if each not in values and each not in self._in_float and each not in steps:
                    add_inserted_inputs(each)
                    steps[each] = None

        for node in variant.steps:
            if node in variant.quantized:
                add_inserted_inputs(node)
            steps[node] = None
        in_float = {node: self._in_float[node] for node in variant.steps if node not in variant.quantized}
        run_steps(list(steps), values, keep=variant.reused.union(self._outputs), arguments=in_float)
        return values
