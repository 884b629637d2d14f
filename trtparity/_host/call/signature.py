"""Reads the model's call from its graph, and leaves a graph that writes nothing."""

from __future__ import annotations

import logging
import operator
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen, _PyTreeCodeGen
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.conditions import ConditionFinder
from trtparity._host.call import bindings, parameters
from trtparity._host.call.guards import overlapping
from trtparity.graph.constants import base_of, written_nodes
from trtparity.graph.exporting import assignments, require_one_form
from trtparity.graph.marks import NEEDS_DICT_ORDER, SIGNATURE
from trtparity.graph.nodes import value_of
from trtparity.graph.parameters import Declared, Parameter, declared_parameters
from trtparity.graph.sizes import Point

aten = torch.ops.aten
logger = logging.getLogger("trtparity")

_APART = "export with a separate tensor for each, as in x.clone()"

ASSERTIONS = (aten._assert_async.msg, aten._assert_scalar.default)
_LONGEST_MESSAGE = 250
"""In bytes. CUDA's assertion takes no longer one."""

Place = int | str
"""The index of a flat argument, or the name of a buffer or parameter."""


@dataclass
class Signature:
    returned: dict[int, Place] = field(default_factory=dict)
    """The results that are an argument or a buffer itself, by their index."""
    merged: dict[int, int] = field(default_factory=dict)
    """The arguments in whose place the graph reads another, since one tensor was the example of both."""
    conditions: list[str] = field(default_factory=list)
    """What export assumed of the sizes and the integer arguments."""
    finder: ConditionFinder | None = None
    written: list[Place] = field(default_factory=list)
    """After the model's results, the graph gives the new values of these."""
    assertions: list[str] = field(default_factory=list)
    """The messages of the graph's last outputs, which are flags that must be true."""
    untested: list[str] = field(default_factory=list)
    """The messages of the assertions that an engine with no code around it leaves out."""
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """Copies of the written buffers and parameters, which are the graph's last inputs."""
    arguments: list[Any] = field(default_factory=list)
    """For each, a fake tensor, a dynamic size, or the Python value that export froze."""
    views: set[int] = field(default_factory=set)
    """The results that are views of an argument which the model does not write."""
    layout: Any = None
    """FX's record of how arguments and results nest. None under `torch.compile`, where they are flat."""
    declared: Collection[Declared] = ()
    """What the parameters of the model's `forward` may be."""
    parameters: Sequence[Parameter] = ()
    """Those of the compiled module's `forward`."""
    needs_dict_order: bool = False
    may_bind_state: bool = False

    def inputs(self, graph: Graph) -> dict[Place, Node]:
        places: list[Place] = [*range(len(self.arguments)), *self.state]
        return dict(zip(places, graph.find_nodes(op="placeholder"), strict=True))

    def outputs(self, graph: Graph) -> tuple[list[Any], dict[Place, Any]]:
        """The model's results, and the new value of each place that it writes."""
        outputs = outputs_of(graph)
        count = len(outputs) - len(self.written) - len(self.assertions)
        return outputs[:count], dict(zip(self.written, outputs[count:], strict=False))

    def flags(self, graph: Graph) -> list[tuple[Any, str]]:
        """What each assertion tests, and its message."""
        outputs = outputs_of(graph)
        return list(zip(outputs[len(outputs) - len(self.assertions) :], self.assertions, strict=True))

    def drop_assertions(self, graph: Graph) -> None:
        """For an engine with no code around it, whose caller knows nothing of further outputs."""
        outputs = outputs_of(graph)
        graph.output_node().args = (tuple(outputs[: len(outputs) - len(self.assertions)]),)
        self.untested, self.assertions = list(dict.fromkeys(self.assertions)), []
        graph.eliminate_dead_code()


read_early: ContextVar[Signature | None] = ContextVar("read_early", default=None)
"""What an entry point has read of the call before the decompositions, which erase it."""


def outputs_of(graph: Graph) -> list[Any]:
    outputs = graph.output_node().args[0]
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def layout_of(graph: Graph) -> Any:
    """FX's record of how the arguments and the results nest. None if they are flat."""
    return graph._codegen.pytree_info if isinstance(graph._codegen, _PyTreeCodeGen) else None


def after_the_inputs(graph: Graph) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    return inputs[-1].next if inputs else next(iter(graph.nodes))


def read_program(program: ExportedProgram) -> Signature:
    """Reads what the decompositions erase, such as that `return self.total.add_(x)` returns the buffer."""
    graph, signature = program.graph, Signature(declared=declared_parameters(program))
    signature.needs_dict_order = program.graph_module.meta.get(NEEDS_DICT_ORDER, False)
    inputs = zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    state = {node: spec.target for node, spec in inputs if spec.target}
    arguments = [node for node in graph.find_nodes(op="placeholder") if node not in state]
    outputs = zip(outputs_of(program.graph), program.graph_signature.output_specs, strict=True)
    for index, result in enumerate(node for node, spec in outputs if spec.kind.name == "USER_OUTPUT"):
        while isinstance(result, Node) and any(x in result.args[:1] for x in written_nodes([result])):
            result = result.args[0]
        if result in state or result in arguments:
            signature.returned[index] = state.get(result) or arguments.index(result)

    _require_same_dtypes_and_shapes(graph, state)
    signature.finder = ConditionFinder(program)
    stored = {name: (program.state_dict | program.constants).get(name) for name in state.values()}
    require_separate(stored, [state[node] for node in written_nodes(graph.nodes) if node in state])

    by_example: dict[int, list[Node]] = {}
    for node, example in zip(arguments, pytree.tree_leaves(program.example_inputs), strict=False):
        by_example.setdefault(id(example if torch.is_tensor(example) else node), []).append(node)
    for twins in (each for each in by_example.values() if len(each) > 1):
        if any(node in twins for node in written_nodes(graph.nodes)):
            raise ValueError(f"{_merging(*twins)}, and the model writes to it; {_APART}")
        if (read := next((node for node in twins if node.users), None)) is not None:
            signature.merged |= {arguments.index(x): arguments.index(read) for x in twins if not x.users}
    return signature


def _require_same_dtypes_and_shapes(graph: Graph, state: Mapping[Node, str]) -> None:
    """Export writes an assignment as a copy into the old tensor."""
    for write in assignments(graph):
        if write.args[0] in state:
            require_one_form(state[write.args[0]], *map(value_of, write.args[:2]))


def require_separate(
    stored: Mapping[str, Any], written: Collection[str], even_if_identical: bool = False
) -> None:
    """Export tracks one tensor that has two names, but not two tensors that share memory."""
    if not even_if_identical:
        by_tensor = {id(stored[name]): name for name in sorted(stored, key=written.__contains__)}
        stored = {name: stored[name] for name in by_tensor.values()}
    if written and (pair := overlapping(stored, written)):
        raise ValueError(
            f"the model writes to {pair[0]}, which shares memory with {pair[1]}, and torch.export takes them "
            "for separate tensors; register one buffer, and make the views in forward"
        )


def _merging(*arguments: Node) -> str:
    return f"one tensor was the example of {' and '.join(node.name for node in sorted(arguments))}"


def message_of(assertion: Node) -> str:
    return str(assertion.args[1]).encode()[:_LONGEST_MESSAGE].decode(errors="ignore")


def is_refused(gm: GraphModule, point: Point) -> bool:
    """Whether the compiled module will raise at these sizes, as far as lowering knows."""
    signature = gm.meta.get(SIGNATURE)
    return bool(signature and signature.finder and not signature.finder.hold_at(signature.conditions, point))


def complete_conditions(lowered: GraphModule) -> None:
    """The body of a branch or a loop has no signature."""
    if (signature := lowered.meta.get(SIGNATURE)) and signature.finder:
        signature.conditions = signature.finder.with_those_of_lowering(lowered, signature.conditions)
        signature.finder = None


def take_signature(gm: GraphModule) -> None:
    """Makes the written state an input, and each new value and each assertion an output.

    `gm.meta` keeps the signature.
    """
    graph, signature = gm.graph, read_early.get() or Signature()
    read_early.set(None)
    if signature.finder:
        signature.conditions = signature.finder.of_export(gm)
    gm.meta[SIGNATURE] = signature
    arguments = graph.find_nodes(op="placeholder")
    signature.arguments = [node.meta.get("val") for node in arguments]
    for node in (each for each in arguments if isinstance(each.meta.get("val"), str)):
        node.meta["val"] = None  # Torch-TensorRT raises on a string
    signature.layout = layout_of(graph)
    if signature.layout:
        signature.parameters = parameters.choose(
            signature.declared, signature.layout, signature.needs_dict_order
        )
    new_values = []
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = write.args[:2]
        signature.written.append(arguments.index(target) if target in arguments else target.target)
        write.replace_all_uses_with(value)
        graph.erase_node(write)
        # The write casts anyway, and a batch norm's statistics do not have the dtype that it declares.
        is_cast = value.target is aten._to_copy.default and value.args[0].target is operator.getitem
        new_values.append(value.args[0] if is_cast and not value.users else value)
    flags = []
    for assertion in [node for node in graph.nodes if node.target in ASSERTIONS]:
        flags.append(assertion.args[0])
        signature.assertions.append(message_of(assertion))
        graph.erase_node(assertion)
    graph.output_node().args = ((*outputs_of(gm.graph), *new_values, *flags),)
    if flags and bindings.is_for_tensorrts_own_runtime():
        signature.drop_assertions(graph)
    _lift_state(gm, signature)

    inputs, (results, writes) = signature.inputs(gm.graph), signature.outputs(gm.graph)
    unwritten = {node for place, node in inputs.items() if place not in writes}
    signature.views = {at for at, x in enumerate(results) if isinstance(x, Node) and base_of(x) in unwritten}
    for index, read in signature.merged.items():
        cause = _merging(arguments[index], arguments[read])
        logger.warning("%s, so torch.export merged them, and they must stay equal; %s", cause, _APART)
    signature.returned = {index: place for index, place in signature.returned.items() if place in inputs}
    if signature.written or signature.assertions:
        graph.set_codegen(CodeGen())  # the model's own knows neither the new inputs nor the new outputs
    gm.recompile()


def _lift_state(gm: GraphModule, signature: Signature) -> None:
    graph, read = gm.graph, [node for node in gm.graph.find_nodes(op="get_attr") if node.users]
    names = [place for place in signature.written if isinstance(place, str)]
    stored = {name: operator.attrgetter(name)(gm) for name in (*names, *(str(node.target) for node in read))}
    require_separate(stored, names, even_if_identical=True)
    first = after_the_inputs(graph)
    for name in names:
        readers = [node for node in graph.find_nodes(op="get_attr") if node.target == name]
        with graph.inserting_before(first), unset_fake_temporarily():
            lifted = graph.placeholder(f"buf_{name.replace('.', '_')}")  # as Torch-TensorRT names it
            copy = stored[name].detach().clone()
            is_parameter = isinstance(stored[name], torch.nn.Parameter)
            signature.state[name] = torch.nn.Parameter(copy, requires_grad=False) if is_parameter else copy
        lifted.target, lifted.meta = lifted.name, dict(readers[0].meta)
        for node in readers:
            node.replace_all_uses_with(lifted)
