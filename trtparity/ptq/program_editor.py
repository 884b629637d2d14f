"""An editable copy of an `ExportedProgram`.

Edits go straight into the graph and its signature. Nothing is traced again, so symbolic shapes,
their ranges and the calling convention stay as they were.
"""

from __future__ import annotations

import builtins
import copy
import dataclasses
import operator
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import GraphModule, Node
from torch.fx._pytree import tree_flatten_spec
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from trtparity.graph.constants import Constants, written_nodes
from trtparity.graph.copying import copy_graph
from trtparity.graph.nodes import packet, value_of
from trtparity.graph.sizes import fake_mode_of
from trtparity.ptq.batches import Call

aten = torch.ops.aten

_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_PROVENANCE = ("nn_module_stack", "stack_trace")


class ProgramEditor:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self.graph = copy_graph(program.graph)
        inputs = self.graph.find_nodes(op="placeholder", sort=True)
        self._specs = dict(zip(inputs, program.graph_signature.input_specs, strict=True))
        stored = {**program.state_dict, **program.constants}
        self._state: dict[Node, Any] = {
            node: stored[spec.target or ""] for node, spec in self._specs.items() if spec.kind in _STATE
        }
        self._fake_mode: Any = fake_mode_of(inputs)
        self._mutated = set(self._find_mutated())
        self._outputs = copy.deepcopy(program.graph_signature.output_specs)
        self._rename_written_builtins()
        self._constants = Constants(self.graph.nodes, self._fixed_tensor)
        self._taken_names = {spec.target for spec in self._specs.values()}
        self._next_suffix: Counter[str] = Counter()
        # Export expects parameters, then persistent buffers, then everything else.
        leading = (InputKind.TOKEN, InputKind.PARAMETER)
        self._after_buffers = next(
            node
            for node in self.graph.nodes
            if not ((spec := self._specs.get(node)) and (spec.persistent or spec.kind in leading))
        )

    def is_constant(self, node: Node) -> bool:
        """Whether `node` follows from the weights alone."""
        return self._constants.is_known(node)

    def value(self, node: Node) -> Any:
        """Evaluates a constant node. The result may be the caller's tensor: never write to it."""
        return self._constants.value(node)

    def state_name(self, node: Node) -> str | None:
        return self._specs[node].target if node in self._state else None

    def input_values(self, call: Call) -> dict[Node, Any]:
        """The value of each node that the graph does not compute."""
        given = tree_flatten_spec((call.args, call.kwargs), self._program.call_spec.in_spec)
        inputs = (node for node, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT)
        module, attributes = self._program.graph_module, self.graph.find_nodes(op="get_attr")
        subgraphs = {node: operator.attrgetter(node.target)(module) for node in attributes}
        return {**self._state, **subgraphs, **dict(zip(inputs, given, strict=True))}

    def user_outputs(self) -> list[Node]:
        results = zip(self._outputs, self.graph.find_nodes(op="output")[0].args[0], strict=True)
        return [
            node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
        ]

    def add_buffer(self, name: str, tensor: torch.Tensor) -> Node:
        name = self._unused_name(re.sub(r"[^\w.]", "_", name).lstrip("."))
        with self.graph.inserting_before(self._after_buffers):
            node = self.graph.placeholder("b_" + name.replace(".", "_"))
        node.target = node.name
        self._state[node] = tensor.contiguous()
        self._specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        node.meta["val"] = self._fake_mode.from_tensor(self._state[node], static_shapes=True)
        self._constants.classify(node)
        return node

    def call(self, op: Any, *args: Any, before: Node, **kwargs: Any) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        node.meta.update({key: before.meta[key] for key in _PROVENANCE if key in before.meta})
        with self._fake_mode:
            node.meta["val"] = op(*map_arg(args, value_of), **kwargs)
        self._constants.classify(node)
        return node

    def finish(self, *, share_weights: bool = False) -> ExportedProgram:
        """The edited program; edit no further. It owns its tensors, unless `share_weights` is set."""
        self._drop_unused()
        state: dict[str, Any] = {}
        constants = {k: v for k, v in self._program.constants.items() if not isinstance(v, torch.Tensor)}
        copies: dict[int, torch.Tensor] = {}  # tied weights stay tied
        for node, tensor in self._state.items():
            spec = self._specs[node]
            if (not share_weights or node in self._mutated) and id(tensor) not in copies:
                copies[id(tensor)] = _copy_tensor(tensor)
            home = state if spec.kind == InputKind.PARAMETER or spec.persistent else constants
            home[spec.target or ""] = copies.get(id(tensor), tensor)

        module = GraphModule(self._program.graph_module, copy_graph(self.graph))
        module.meta.update(self._program.graph_module.meta)
        root, *children = self._program.module_call_graph
        program = ExportedProgram(
            root=module,
            graph=module.graph,
            graph_signature=self._signature(),
            state_dict=state,
            range_constraints=dict(self._program.range_constraints),
            # The signatures of submodules name nodes, which may be gone.
            module_call_graph=[copy.deepcopy(root), *(ModuleCallEntry(child.fqn) for child in children)],
            example_inputs=_as_zeros(self._program.example_inputs),
            constants=constants,
            verifiers=self._program.verifiers,
        )
        if hasattr(self._program, "_guards_code"):  # a loaded program cannot derive them from its shapes
            program._guards_code = list(self._program._guards_code)
        return program

    def _find_mutated(self) -> Iterator[Node]:
        outputs = self._program.graph_signature.output_specs
        targets = {spec.target for spec in outputs if spec.kind != OutputKind.USER_OUTPUT}
        yield from (node for node in self._state if self.state_name(node) in targets)
        yield from written_nodes(self.graph.nodes)

    def _fixed_tensor(self, node: Node) -> torch.Tensor | None:
        """None for a tensor subclass, such as torchao's weights, and for state that the model updates."""
        tensor = self._state.get(node)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return tensor if is_plain and node not in self._mutated else None

    def _rename_written_builtins(self) -> None:
        """`ExportedProgram.module` loses track of a written input that is called `input`."""
        for output in self._outputs:
            if output.kind == OutputKind.USER_INPUT_MUTATION and hasattr(builtins, output.target or ""):
                node = next(each for each in self._specs if each.name == output.target)
                node.name = node.target = output.target = f"written_{node.name}"
                self._specs[node] = dataclasses.replace(self._specs[node], arg=TensorArgument(node.name))

    def _unused_name(self, name: str) -> str:
        candidate = name
        while candidate in self._taken_names:
            self._next_suffix[name] += 1
            candidate = f"{name}_{self._next_suffix[name]}"
        self._taken_names.add(candidate)
        return candidate

    def _drop_unused(self) -> None:
        # Export guards each cast with an assertion, which would keep a replaced float weight alive.
        for node in list(self.graph.nodes):
            if packet(node) is aten._assert_tensor_metadata and self.is_constant(node):
                self.graph.erase_node(node)
        for node in reversed(self.graph.nodes):
            if (
                not node.users
                and (node in self._state or self.is_constant(node))
                and node not in self._mutated
                and packet(node) is not aten._assert_scalar  # a later trace needs the range that it states
            ):
                self.graph.erase_node(node)
                self._state.pop(node, None)
                self._specs.pop(node, None)

    def _signature(self) -> ExportGraphSignature:
        inputs = [copy.deepcopy(self._specs[node]) for node in self.graph.nodes if node in self._specs]
        outputs = copy.deepcopy(self._outputs)
        for spec, node in zip(outputs, self.graph.find_nodes(op="output")[0].args[0], strict=True):
            if isinstance(node, Node):
                spec.arg = dataclasses.replace(spec.arg, name=node.name)
        return ExportGraphSignature(inputs, outputs)


def _as_zeros(examples: Any) -> Any:
    """They are the user's data, and are saved with the program. A tensor that is there twice stays one."""
    zeros: dict[int, torch.Tensor] = {}
    return tree_map_only(torch.Tensor, lambda x: zeros.setdefault(id(x), torch.zeros_like(x)), examples)


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    copied = tensor.detach().clone()
    return (
        torch.nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copied
    )
