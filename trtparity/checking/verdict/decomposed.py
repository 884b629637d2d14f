"""Compares each op that was decomposed with the nodes that it became, its parts.

The node-by-node comparison uses the decomposed graph on both sides, so it cannot see a wrong decomposition.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from trtparity.checking.running.calls import cpu_copy
from trtparity.checking.running.source import Source
from trtparity.checking.verdict.bias import find_bias
from trtparity.checking.verdict.compare import (
    TOLERANCES,
    gap,
    identical,
    locate,
    precision_of,
    same,
    tolerance_rule,
    tolerated,
    typical,
    widened,
)
from trtparity.checking.verdict.rounding import in_float64
from trtparity.graph.constants import base_of
from trtparity.graph.devices import CPU
from trtparity.graph.layers import layer_kind
from trtparity.graph.nodes import dtype_of, schema
from trtparity.graph.running import Compute, run_steps
from trtparity.graph.sizes import formula, number_at
from trtparity.graph.views import VIEWS
from trtparity.report import Difference

_UNSPECIFIED = ("empty", "rand", "argm", "sort", "topk", "median", "mode", "kthvalue", "indices")
"""In the names of ops whose values, or whose choice among equal ones, eager leaves unspecified."""


@dataclass(eq=False)
class Decomposition:
    op: Node
    """In the exported program."""
    parts: list[Node]
    operands: dict[Node, Node]
    """For each tensor that the op takes, the node that its parts read in its place."""

    @property
    def inputs(self) -> set[Node]:
        return {each for part in self.parts for each in part.all_input_nodes} - set(self.parts)

    @property
    def results(self) -> list[Node]:
        return [each for each in self.parts if dtype_of(each) and each.users.keys() - self.parts]


def find_decompositions(program: ExportedProgram, source: Source) -> list[Decomposition]:
    """Omits the ops whose operands cannot be told apart, as after a write through a view."""
    if source.steps and not any("from_node" in node.meta for node in source.nodes.values()):
        raise RuntimeError(
            f"PyTorch {torch.__version__} does not record which op a decomposed node comes from, so "
            "decompositions cannot be checked; use a release that trtparity supports"
        )
    exported = {node.name: node for node in program.graph.nodes}
    origins = {node: exported.get(_exported_name(node)) for node in source.nodes.values()}
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in source.steps:
        if op := origins[node]:
            groups[op].append(node)
    found = []
    for op, parts in groups.items():
        if _is_decomposed(op, parts):
            each = Decomposition(op, parts, {})
            read = list(filter(dtype_of, each.inputs))
            for operand in filter(dtype_of, op.all_input_nodes):
                maker = _maker(operand, groups)
                match = [x for x in read if origins[x] is maker and _form(x) == _form(operand)]
                if len(match) > 1 and operand.target is operator.getitem:  # as the halves of a `chunk`
                    match = [
                        x for x in match if x.target is operator.getitem and x.args[1] == operand.args[1]
                    ]
                if len(match) != 1 or _writes_to_a_view(maker):
                    break
                each.operands[operand] = match[0]
            else:
                if len(each.operands) == len(read) == len(
                    set(each.operands.values())
                ) and not _is_only_out_of_place(each):
                    found.append(each)
    return found


def _exported_name(node: Node) -> str:
    """A call names the call that it was traced from, and an input or a weight its placeholder."""
    history = node.meta.get("from_node")
    if history and node.op == "call_function" and history[0].from_node:
        history = history[0].from_node
    return str(history[0].name) if history else ""


def _is_decomposed(op: Node, parts: list[Node]) -> bool:
    if getattr(op.target, "namespace", "") != "aten" or _writes_to_a_view(op):
        return False
    if any(word in schema(op).name for word in _UNSPECIFIED):
        return False
    computed = [each for each in parts if dtype_of(each) and each.target not in (*VIEWS, operator.getitem)]
    if op.target in VIEWS or (layer_kind(op) and len(computed) == 1 and layer_kind(computed[0])):
        return False
    return any(schema(each) and each.target is not op.target for each in parts)


def _is_only_out_of_place(each: Decomposition) -> bool:
    """As `relu_` becomes `relu`, on the same arguments."""
    op, (part, *others) = each.op, each.parts
    if others or not schema(part) or dtype_of(op) != dtype_of(part):
        return False
    is_twin = (schema(op).name, schema(op).overload_name) == (
        f"{schema(part).name}_",
        schema(part).overload_name,
    )
    return is_twin and map_arg((op.args, op.kwargs), each.operands.get) == (part.args, part.kwargs)


def _writes_to_a_view(node: Any) -> bool:
    return bool(schema(node) and schema(node).is_mutable) and (
        not isinstance(node.args[0], Node) or base_of(node.args[0]) is not node.args[0]
    )


def _maker(node: Any, groups: Mapping[Node, list[Node]]) -> Node:
    """An op that left no node, as a cast to the same type does, hands on its input."""
    while node not in groups and node.all_input_nodes and not _writes_to_a_view(node):
        node = node.all_input_nodes[0]
    maker: Node = node
    return maker


def _form(node: Node) -> tuple[Any, ...]:
    return dtype_of(node), str(node.meta["val"].shape)


class DecomposedOps:
    """Judges each decomposition as soon as a run has shown all its inputs."""

    def __init__(
        self, source: Source, decompositions: list[Decomposition], start: Mapping[Node, Any]
    ) -> None:
        self.wrong: tuple[Node, Difference] | None = None
        """The first op whose parts differ from it."""
        self._source, self._sizes = source, dict[Any, Any]()
        self._readers: dict[Node, list[Decomposition]] = defaultdict(list)
        self._missing: dict[Decomposition, set[Node]] = {}
        self._given: dict[Decomposition, dict[Node, Any]] = defaultdict(dict)
        for node in source.inputs:
            self._note_sizes(node, start.get(node))
        for each in decompositions:
            self._missing[each] = {x for x in each.inputs if not source.constants.is_known(x)}
            for node in self._missing[each]:
                self._readers[node].append(each)
            if not self._missing[each]:
                self._judge(each)
        for node, value in start.items():
            self.see(node, value)

    def see(self, node: Node, value: Any) -> None:
        for each in self._readers.pop(node, ()):
            self._given[each][node] = value
            self._missing[each].remove(node)
            if not self._missing[each]:
                self._judge(each)

    def _note_sizes(self, node: Node, value: Any) -> None:
        traced = node.meta.get("val")
        pairs = zip(getattr(traced, "shape", [traced]), getattr(value, "shape", [value]), strict=False)
        self._sizes |= {formula(size): actual for size, actual in pairs if isinstance(size, torch.SymInt)}

    def _judge(self, each: Decomposition) -> None:
        given = self._given.pop(each, {})
        given |= {node: self._source.constants.value(node) for node in each.inputs - given.keys()}
        for node, value in given.items():
            self._note_sizes(node, value)
        # An op may refuse a size at which its parts run, and a number may not follow from the sizes.
        with suppress(RuntimeError, IndexError, TypeError, ValueError):
            if not self.wrong and (difference := next(self._differences(each, given), None)):
                self.wrong = each.op, difference

    def _differences(self, each: Decomposition, given: dict[Node, Any]) -> Iterator[Difference]:
        """The parts may round otherwise than the op. So a difference counts only if float64 has it too."""
        precisions = {torch.float64}

        def exactly(node: Node, args: Any, kwargs: Any) -> Any:
            value = in_float64(self._source.compute, node, args, kwargs, casts=False)
            precisions.update(filter(None, map(precision_of, pytree.tree_leaves(value))))
            return value

        parts, whole = self._run(each, given, self._source.compute)
        for at, got in enumerate(parts):
            alike = [i for i, x in enumerate(whole) if (x.shape, x.dtype) == (got.shape, got.dtype)]
            if not alike or not all(_suspects(got, whole[i])[1].any() for i in alike):
                continue
            exact_parts, exact_whole = self._run(each, given, exactly)
            precision = max(precisions, key=TOLERANCES.__getitem__)
            found = [
                _confirmed(each.op, got, whole[i], exact_parts[at], exact_whole[i], precision) for i in alike
            ]
            if all(found):  # nothing says which of several results it stands for
                yield from filter(None, found)

    @torch.no_grad()
    def _run(
        self, each: Decomposition, given: dict[Node, Any], compute: Compute
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The results of the parts, and those of the op."""
        values, results = dict(given), each.results
        run_steps(each.parts, values, compute, keep=results)
        # A norm updates its running statistics, though its schema does not say so.
        is_norm = "norm" in schema(each.op).name

        def operand(node: Node) -> Any:
            if node in each.operands:
                writes = schema(each.op).is_mutable or (is_norm and node is not each.op.args[0])
                return cpu_copy(given[each.operands[node]]) if writes else given[each.operands[node]]
            if not isinstance(size := node.meta.get("val"), torch.SymInt):
                raise TypeError(f"{node.name} is not a size")
            return number_at(size, self._sizes)

        arguments = map_arg((each.op.args, each.op.kwargs), operand)
        whole = compute(each.op, *pytree.tree_map_only(torch.device, lambda _: CPU, arguments))
        return [values[x] for x in results], [x for x in pytree.tree_leaves(whole) if isinstance(x, Tensor)]


def _suspects(got: Tensor, wanted: Tensor, precision: torch.dtype | None = None) -> tuple[str, Tensor]:
    """The rule that they break, and the elements that do."""
    if identical(got, wanted):
        return "", torch.tensor(False)
    own, got, wanted = precision_of(wanted), widened(got), widened(wanted)
    if own is None:
        return "integers must match exactly", ~same(got, wanted)
    precision = precision or own
    tolerance = tolerated(wanted, precision)
    allowed = tolerance + TOLERANCES[precision] / 2 * typical(wanted)
    beyond = gap(got, wanted) > allowed
    if bias := find_bias(got, wanted, allowed, tolerance):
        return bias.rule, bias.elements | beyond
    return tolerance_rule(precision), beyond


def _confirmed(
    op: Node, got: Tensor, wanted: Tensor, exact_got: Tensor, exact: Tensor, precision: torch.dtype
) -> Difference | None:
    rule, wrong = _suspects(got, wanted)
    wrong = wrong & _suspects(exact_got, exact, precision)[1]
    got, wanted, exact_got, exact = (widened(x).double() for x in (got, wanted, exact_got, exact))
    in_float64_too = gap(exact_got, exact) >= torch.maximum(gap(got, wanted) / 2, 2 * gap(wanted, exact))
    return locate(f'the parts of "{op.name}"', rule, got, wanted, wrong & in_float64_too)
