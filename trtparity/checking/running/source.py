"""The model's own graph, as it was before any frontend or pass, so that eager can compute each node."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from trtparity import progress
from trtparity.checking.running.calls import Call, cpu_copy
from trtparity.checking.running.devices import call_on_the_cpu
from trtparity.graph.bodies import ROLES, holders
from trtparity.graph.constants import Constants, written_nodes
from trtparity.graph.copying import copy_graph
from trtparity.graph.marks import BODY, EQUALS, OPERAND, ORIGIN
from trtparity.graph.nodes import dtype_of, packet
from trtparity.graph.running import Arguments, Compute, call_target, run_steps

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARY_FRAME = re.compile(r"[/\\](torch|torchao|modelopt|trtparity)[/\\](?!tests|examples|benchmarks)")


class Origin(NamedTuple):
    name: str
    op: str
    module: str
    line: str


def op_name(target: Any) -> str:
    return str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))


def users_line(stack_trace: str) -> str:
    """The innermost "file:line" outside PyTorch and the quantization libraries, if there is one."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith("<")]
    own = [frame for frame in frames if not _LIBRARY_FRAME.search(frame[0])] or frames
    return ":".join(own[-1]) if own else ""


def origin_in_model(node: Node) -> Origin:
    stack = node.meta.get("nn_module_stack", {}).values()
    modules = [each for each in stack if not each[0].startswith("_empty_nn_module_stack")]
    line = users_line(node.meta.get("stack_trace") or "")
    return Origin(node.name, op_name(node.target), modules[-1][0] if modules else "", line)


def _read_for_values(node: Node) -> list[Node]:
    """The node's inputs, without one of which it reads only the shape or the dtype."""
    name = getattr(packet(node), "__name__", "")
    reads_only_metadata = (
        name in ("sym_size", "sym_numel") or name.endswith("_like") or name.startswith("new_")
    )
    return node.all_input_nodes[1:] if reads_only_metadata else node.all_input_nodes


class Source:
    """Marks each node of `gm` with its origin, and keeps a copy of the graph that it can run."""

    def __init__(
        self,
        gm: GraphModule,
        state: Callable[[str], torch.Tensor],
        place: str = "",
        captured: Sequence[Any] = (),
    ) -> None:
        """A branch or a loop's body has a `place`, and the value or None for each of its last inputs."""
        self.place = place
        if place:
            for node in gm.graph.nodes:
                node.meta[BODY] = place
            for node in gm.graph.find_nodes(op="placeholder"):
                node.meta[OPERAND] = node.name
        self.origins: dict[str, Origin] = {}
        for node in (each for each in gm.graph.nodes if each.op == "call_function"):
            parent = node.all_input_nodes[0].meta.get(ORIGIN) if node.target is operator.getitem else None
            self.origins[node.name] = node.meta[ORIGIN] = parent or origin_in_model(node)
            node.meta[EQUALS] = node.name
        self.nodes: dict[str, Node] = {node.name: node for node in copy_graph(gm.graph).nodes}
        nodes = list(self.nodes.values())
        self.outputs: list[Any] = pytree.tree_leaves(nodes[-1].args)
        calls = (node for node in nodes if node.op.startswith("call_"))
        self.steps = [node for node in calls if node.users or any(written_nodes([node]))]
        """Without the guards and assertions, which Torch-TensorRT drops too."""
        self._attributes = {
            node: operator.attrgetter(str(node.target))(gm)
            for node in nodes
            if node.op in ("get_attr", "call_module")
        }
        # Newer releases of Torch-TensorRT have turned the buffers that the model writes into inputs.
        self._names = {node: name for node in nodes if (name := node.meta.get("_lifted_buffer"))}
        self.state = {name: state(name) for name in self._names.values()}
        """The buffers and parameters that the model writes, with their values before the check."""
        self._written = {node: str(node.target) for node in written_nodes(nodes) if node.op == "get_attr"}
        self.state |= {name: cpu_copy(self._attributes[node]) for node, name in self._written.items()}
        self._names |= self._written
        self.inputs = [node for node in nodes if node.op == "placeholder" and node not in self._names]
        last_inputs = zip(reversed(self.inputs), reversed(captured), strict=False)
        self._attributes |= {node: value for node, value in last_inputs if value is not None}
        self.constants = Constants(nodes, self._attributes.get)
        self.from_data = {*self._names, *(node for node in self.inputs if dtype_of(node))}
        """The nodes that depend on the values in the inputs or the state, and not only on their sizes."""
        for node in nodes:
            if not self.from_data.isdisjoint(_read_for_values(node)):
                self.from_data.add(node)
        self.bodies: dict[str, Source] = {}
        """The graphs of its branches and loops, and of theirs, by their places."""
        for node in (each for each in self.steps if each.target in ROLES):
            self._add_bodies(node, state)

    def _add_bodies(self, node: Any, state: Callable[[str], torch.Tensor]) -> None:
        known = [self.constants.value(x) if self.constants.is_known(x) else None for x in node.args[3]]
        for holder, role in holders(node).items():
            place = "; ".join(filter(None, [self.place, f'in the {role} of "{node.name}"']))
            body = Source(self._attributes[holder], state, place, known)
            self.bodies |= {place: body, **body.bodies}

    def body_of(self, node: Node) -> Source | None:
        """The branch or the loop's body that a node of the compiled model is in, if any."""
        marks = (each.meta[BODY] for each in node.graph.nodes if BODY in each.meta)
        return self.bodies.get(next(marks, "")) if self.bodies else None

    def start(self, inputs: Sequence[Any], before: Mapping[str, torch.Tensor]) -> dict[Node, Any]:
        """The values that no node computes, with copies of those that a node may write to."""
        writable = {node: before.get(name, self.state[name]) for node, name in self._names.items()}
        writable |= zip(self.inputs, inputs, strict=False)
        return {**self._attributes, **{node: cpu_copy(value) for node, value in writable.items()}}

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        """What eager PyTorch gives for one node."""
        if node.op == "call_method":
            return call_target(node, args, kwargs)
        return call_on_the_cpu(self._attributes.get(node, node.target), args, kwargs)

    @torch.no_grad()
    def run(
        self,
        inputs: Sequence[Any],
        before: Mapping[str, torch.Tensor],
        compute: Compute | None = None,
        known: Collection[Node] = (),
        needed: Collection[Node] = (),
    ) -> Call:
        """`compute` gets no arguments for a `known` node. Steps that only those read run if `needed`."""
        values = self.start(inputs, before)
        given, state = (
            [values[node] for node in self.inputs],
            {name: values[node] for node, name in self._written.items()},
        )
        steps = self._steps_without_reading(known, needed) if known else self.steps
        arguments = dict.fromkeys(known, Arguments((), {}, []))
        with progress.part("eager PyTorch, for the outputs"):
            run_steps(steps, values, compute or self.compute, keep=self.outputs, arguments=arguments)
        return Call(list(map_arg(self.outputs, values.__getitem__)), given, state)

    def _steps_without_reading(self, known: Collection[Node], needed: Collection[Node]) -> list[Node]:
        read, steps = {*needed, *(each for each in self.outputs if isinstance(each, Node))}, []
        for node in reversed(self.steps):
            if node in read or any(written_nodes([node])):
                steps.append(node)
                read.update(() if node in known else node.all_input_nodes)
        return steps[::-1]
