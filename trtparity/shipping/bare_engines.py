"""An engine with no code around it: whether it is the whole model, and what its caller must know."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity._host.assumptions.condition_source import in_words
from trtparity._host.engines import compiling
from trtparity.checking.running.compiled import Compiled
from trtparity.converters.net import TYPE_NAMES
from trtparity.graph.marks import OUTPUT_NAME
from trtparity.graph.nodes import dtype_name, dtype_of, is_integral
from trtparity.report import Binding, Report, text

_DTYPE_NAMES = {name: dtype_name(dtype) for dtype, name in TYPE_NAMES.items()}
_AS_A_PROGRAM = "save it as a .pt2 program"


class _Call:
    """The lowered graph's inputs, results and writes, beside the engine's."""

    def __init__(self, compiled: Compiled) -> None:
        graph, (self.partition,) = compiled.lowered[0].graph, compiled.partitions
        self.inputs = graph.find_nodes(op="placeholder")
        self.results, writes = compiled.signature.outputs(graph)
        places = compiled.signature.inputs(graph) if writes else {}
        self.state = {places[name]: name for name in compiled.signature.state}
        self.aliases = {name: output for output, (name, _) in self.partition.aliased_io.items()}
        self.copied = {places[at]: new for at, new in writes.items() if places[at].name not in self.aliases}
        """The inputs and state whose new values are only outputs."""
        self._inside = {node.name for node in self.partition.nodes if node.op == "call_function"}

    def computes(self, node: Any) -> bool:
        return isinstance(node, Node) and node.name in self._inside

    def is_counter(self, node: Node) -> bool:
        """Whether it is integer state beside a cache, such as a position, which is cheap to pass back."""
        return bool(self.aliases) and node in self.state and is_integral(dtype_of(node))


def obstacle(report: Report, compiled: Compiled) -> str | None:
    """Why the engine alone would not be the model."""
    refused = sum(node.outcome == "refused" for node in report.nodes)
    if refused or report.engines != 1:
        parts = f"{text.counted(report.engines, 'engine')} and {text.counted(refused, 'node')} in PyTorch"
        return f"a file holds one engine, but the model is {parts}; change those nodes, or {_AS_A_PROGRAM}"
    call = _Call(compiled)
    lost = [
        x for x, new in call.copied.items() if not call.is_counter(x) or (x.users and not call.computes(new))
    ]
    if written := [*(call.state.get(x, x.name) for x in lost), *compiling.dropped_writes(compiled.module)]:
        return (
            f"the model writes to {', '.join(written)}, which the engine alone does not; take such state "
            f"as an input and return its new value, or {_AS_A_PROGRAM}"
        )
    for index, result in enumerate(call.results):
        if not call.computes(result):
            return (
                f"output {index} is a constant or an input, which the engine does not return; "
                f"leave it out, or {_AS_A_PROGRAM}"
            )
    return None


def bindings(compiled: Compiled) -> list[Binding]:
    """The model's arguments and then its state; its results and then the state's new values."""
    call = _Call(compiled)
    network, aliases = call.partition.network, call.aliases | {b: a for a, b in call.aliases.items()}

    def binding(tensor: Any, role: Any, spec: Any = None) -> Binding:
        ranges = spec.shape if spec and isinstance(spec.shape, dict) else {}
        smallest, largest = (list(ranges.get(each, ())) for each in ("min_shape", "max_shape"))
        dtype, alias = _DTYPE_NAMES[tensor.dtype.name], aliases.get(tensor.name, "")
        return Binding(tensor.name, role, dtype, list(tensor.shape), smallest, largest, alias)

    found = [binding(network.get_input(at), "input", spec) for at, spec in enumerate(call.partition.inputs)]
    found += [binding(network.get_output(at), "output") for at in range(network.num_outputs)]
    outputs = (node.meta.get(OUTPUT_NAME) for node in compiled.lowered[-1].all_input_nodes)
    order = {name: at for at, name in enumerate([*(node.name for node in call.inputs), *outputs])}
    return sorted(found, key=lambda each: (each.role, order.get(each.name, len(order))))


def notes(compiled: Compiled) -> Iterator[str]:
    """What Torch-TensorRT's module does around the engine, and is now up to its caller."""
    call = _Call(compiled)
    for node in call.inputs:
        if dtype_of(node) and not node.users and node not in call.state:
            yield f"the program never reads {node.name}, so the engine does not take it"
    for index, result in enumerate(call.results):
        if (first := call.results.index(result)) != index:
            name = result.meta.get(OUTPUT_NAME, f"output{first}")
            yield f"the model's output {index} is the engine's {name} again"
    if conditions := compiled.signature.conditions:
        named = (in_words(each, [node.name for node in call.inputs]) for each in conditions)
        yield f"the engine refuses its inputs unless {textwrap.shorten('; '.join(named), 200)}"
    for message in compiled.signature.untested:
        yield f'where eager raises "{message}", the engine continues, and writes only inside its tensors'
    if call.aliases:
        yield "the engine updates caches in place: bind each and its alias to one buffer, kept between calls"
    if any(node.users for node in call.copied):
        yield "pass each updated_ output that has no alias as its input of the next call"
    if filled := [name for x, name in call.state.items() if x.users and compiled.signature.state[name].any()]:
        yield f"the engine stores no state, so {', '.join(filled[:3])} must start from the model's values"
    module, cast = compiled.module, torch.ops.aten._to_copy.default
    if isinstance(module, GraphModule) and module.graph.find_nodes(op="call_function", target=cast):
        yield "some of the engine's inputs or outputs have another type than the model's; convert them"
    if any(torch.is_tensor(each) and each.is_complex() for each in compiled.signature.arguments):
        yield "the engine takes a complex tensor as pairs of reals"
