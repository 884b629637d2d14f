"""Before a compile, removes the outputs that need no engine. Afterwards, adds the results and the writes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export.unflatten import _assign_attr, _AttrKind
from torch.fx import GraphModule, Node, map_arg

from trtparity._host.call import bindings
from trtparity._host.call.signature import ASSERTIONS, Place, Signature, outputs_of
from trtparity.graph.constants import base_of, with_ancestors
from trtparity.graph.marks import AT_BOUNDARY, OUTPUT_NAME, WRITTEN_BACK
from trtparity.graph.nodes import is_number, value_of

aten = torch.ops.aten


def _needs_no_engine(node: Node) -> bool:
    """An input, a constant, or a number that the inputs' shapes give without a wait for the GPU."""
    if is_number(node) and not bindings.is_for_tensorrts_own_runtime():
        return all(each.op == "placeholder" or is_number(each) for each in with_ancestors(node))
    return node.op in ("placeholder", "get_attr")


def _is_arithmetic(node: Node) -> bool:
    return node.op == "call_function" and is_number(node) and node.target is not operator.getitem


def _with_its_arithmetic(flag: Any) -> list[Node]:
    """A flag that is a Python number is computed in `forward`, from the tensors that it is about."""
    if not isinstance(flag, Node):
        return []
    inputs = flag.all_input_nodes if _is_arithmetic(flag) else []
    return [*(node for each in inputs for node in _with_its_arithmetic(each)), flag]


def attribute(module: GraphModule, name: str, tensor: torch.Tensor, like: Node) -> Node:
    """Stores a tensor in the module, and reads it at the graph's insertion point."""
    kind = _AttrKind.PARAMETER if isinstance(tensor, torch.nn.Parameter) else _AttrKind.BUFFER
    _assign_attr(tensor, module, name, kind)
    node = module.graph.get_attr(name)
    node.meta = dict(like.meta)
    return node


@contextmanager
def without_assertions(module: Any) -> Iterator[None]:
    """Turns the assertions off meanwhile: after one fails on CUDA, the process cannot use the GPU."""
    nodes = module.graph.nodes if isinstance(module, GraphModule) else ()
    with ExitStack() as stack:
        if assertions := [node for node in nodes if node.target in ASSERTIONS]:
            stack.callback(module.recompile)
            for node in assertions:
                stack.callback(setattr, node, "target", node.target)
                node.target = operator.is_  # which takes the same arguments, and does nothing
            module.recompile()
        yield


class Results:
    """Holds nodes of the lowered graph, which the compile may erase."""

    def __init__(self, gm: GraphModule, signature: Signature) -> None:
        self._signature, self._inputs = signature, signature.inputs(gm.graph)
        self._results, self._writes = signature.outputs(gm.graph)
        self._pairs = {outputs_of(gm.graph)[index] for index in gm.meta.pop("complex_output_indices", ())}
        made = [each for index, each in enumerate(self._results) if index not in signature.returned]
        self._flags = signature.flags(gm.graph)
        tests = [each for flag, _ in self._flags for each in _with_its_arithmetic(flag)]
        arithmetic = [node for node in tests if _is_arithmetic(node)]
        given = [*made, *self._writes.values(), *(node for node in tests if not _is_arithmetic(node))]
        nodes = [each for each in dict.fromkeys(given) if isinstance(each, Node)]
        names = [
            (node, f"output{index}") for index, node in enumerate(self._results) if isinstance(node, Node)
        ]
        taken = {node.target for node in self._inputs.values()}
        for node, name in [
            *names,
            *((x, f"updated_{self._inputs[place].name}") for place, x in self._writes.items()),
            *((node, f"asserted{index}") for index, node in enumerate(tests)),
        ]:
            while name in taken:
                name += "_"
            node.meta.setdefault(OUTPUT_NAME, name)
        self._bases = {node: base_of(node) for node in nodes}
        self._computed = [node for node in nodes if not _needs_no_engine(node)]
        others = (each for node in nodes if _needs_no_engine(node) for each in with_ancestors(node))
        self._arguments = {node: node.args for node in (*others, *arithmetic) if node.op != "placeholder"}
        with unset_fake_temporarily():
            reads = (node for node in self._arguments if node.op == "get_attr")
            self._constants = {node: operator.attrgetter(str(node.target))(gm).detach() for node in reads}
        gm.graph.output_node().args = (tuple(self._computed),)
        gm.graph.eliminate_dead_code()
        gm.recompile()
        for node in (each for each in self._arguments if each._erased):
            node.meta[AT_BOUNDARY] = True

    def finish(self, module: GraphModule, targets: Mapping[Place, Node], bound: Mapping[Place, Node]) -> None:
        """`targets` are the caller's tensors and the module's state. The graph reads them as `bound`."""
        graph = module.graph
        self._values = {node: bound[place] for place, node in self._inputs.items()}
        self._values |= zip(self._computed, outputs_of(graph), strict=True)
        self._from_engines = {x for x in self._computed if bindings.is_from_an_engine(self._values[x])}
        with graph.inserting_before(graph.output_node()):
            self._add_what_needs_no_engine(module)
            # Before the writes, so that a call that fails leaves the state as it was.
            for flag, message in self._flags:
                is_tensor = isinstance(flag, Node) and not is_number(flag)
                assertion = aten._assert_async.msg if is_tensor else aten._assert_scalar.default
                graph.call_function(assertion, (self._values.get(flag, flag), message)).meta["val"] = None
            results = self._read_results(targets)
            # Every new value is read before the first write, since it may be a view of another's target.
            for place, value in [(place, self._read_new(node)) for place, node in self._writes.items()]:
                bindings.insert_call(aten.copy_.default, targets[place], value_of(targets[place]), value)
        graph.output_node().args = (tuple(results),)

    def _add_what_needs_no_engine(self, module: GraphModule) -> None:
        values = self._values
        for node, args in self._arguments.items():
            if node in self._constants:
                values[node] = attribute(module, f"_result{len(values)}", self._constants[node], node)
            else:
                values[node] = module.graph.create_node(
                    node.op, node.target, map_arg(args, values.__getitem__)
                )
                values[node].meta["val"] = node.meta["val"]
        for node in self._bases:
            values[node] = bindings.adapt_output(values[node], node, node in self._pairs)

    def _read_results(self, targets: Mapping[Place, Node]) -> list[Any]:
        """A result shares memory with a constant, an argument or state only where it does in eager."""
        results, copies = list(self._results), dict[Node, Node]()
        for index, node in enumerate(self._results):
            if index in self._signature.returned:
                results[index] = targets[self._signature.returned[index]]
            elif isinstance(node, Node):
                base = self._bases[node]
                is_held = base.op in ("placeholder", "get_attr") and node not in self._from_engines
                is_shared = WRITTEN_BACK in base.meta or (is_held and index not in self._signature.views)
                if is_shared and not is_number(node) and node not in copies:
                    copies[node] = self._apply(aten.clone.default, self._values[node], node)
                results[index] = copies.get(node, self._values[node])
        return results

    def _read_new(self, node: Node) -> Node:
        value = self._values[node]
        if node in self._from_engines:
            return value
        if any(self._bases[node] is self._inputs[place] for place in self._writes):
            value = self._apply(aten.clone.default, value, node)
        return self._apply(aten.detach.default, value, node)  # or the state would collect autograd's history

    def _apply(self, op: Any, value: Node, lowered: Node) -> Node:
        return bindings.insert_call(op, value, value_of(value if lowered in self._pairs else lowered))
