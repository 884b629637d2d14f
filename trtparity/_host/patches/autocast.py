"""Keeps `enable_autocast=True` to floats. Torch-TensorRT casts indices, masks, codes and scales as well."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.constants import written_nodes
from trtparity.graph.nodes import dtype_of

aten = torch.ops.aten

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _is_float(node: Node) -> bool:
    return dtype_of(node) in _FLOATS


@only_on(since=(2, 10))
@contextmanager
def patch(quantizes: Callable[[Node], bool]) -> Iterator[None]:
    """`quantizes` picks the ATen nodes whose result would jump by a step with their input's last bit."""
    rules = upstream("dynamo.lowering.passes.rule_based_autocast")
    classifier, stock_pass = rules.NodeClassifier, rules.rule_based_autocast
    passes = upstream("dynamo.lowering.passes._aten_lowering_pass:ATEN_PRE_LOWERING_PASSES").passes

    def rule_based_autocast(gm: GraphModule, settings: Any) -> Any:
        if not settings.enable_autocast:
            return stock_pass(gm, settings)
        exempt, dtypes = _exempt(gm, quantizes), {node: dtype_of(node) for node in gm.graph.nodes}
        names, stock_run = {node.name for node in exempt}, classifier.run

        def classify(*args: Any) -> Any:
            return [[name for name in each if name not in names] for each in stock_run(*args)]

        with replaced(classifier, "run", classify), replaced(rules, "is_tensor_node", _is_float):
            gm = stock_pass(gm, settings)
        for node in filter(exempt.__contains__, gm.graph.nodes):
            for operand in node.all_input_nodes:
                if dtype_of(operand) != dtypes[operand]:
                    with gm.graph.inserting_before(node):
                        cast = gm.graph.call_function(aten.to.dtype, (operand, dtypes[operand]))
                    cast.meta.update(operand.meta, val=operand.meta["val"].to(dtypes[operand]))
                    node.replace_input_with(operand, cast)
        gm.recompile()
        return gm

    passes[passes.index(stock_pass)] = rule_based_autocast
    try:
        yield
    finally:
        passes[passes.index(rule_based_autocast)] = stock_pass


def _exempt(gm: GraphModule, quantizes: Callable[[Node], bool]) -> set[Node]:
    """The nodes that keep their own dtypes, and get their operands back in theirs."""
    skipped = (operator.getitem, torch.ops.higher_order.wrap_with_autocast)  # by Torch-TensorRT too
    calls = [node for node in gm.graph.nodes if node.op == "call_function"]
    # Scales, and floats that hold codes or their sums, keep their precision up to the next layer.
    exact: set[Node] = set()
    for node in calls:
        operands = node.all_input_nodes
        from_integers = any(dtype_of(each) not in (*_FLOATS, torch.bool, None) for each in operands)
        is_foreign = getattr(node.target, "namespace", "aten") != "aten" and node.target not in skipped
        follows = _is_elementwise(node) and (from_integers or not exact.isdisjoint(operands))
        if is_foreign or quantizes(node) or follows:
            exact.add(node)
    # So does what computes a scale or a weight for them.
    for node in reversed(calls):
        if node in exact:
            exact.update(each for each in node.all_input_nodes if _is_elementwise(each))
    kept = exact | _lasting_writes(calls)
    return {node for node in calls if node.target not in skipped and (node in kept or _sets_its_dtype(node))}


def _lasting_writes(calls: list[Node]) -> set[Node]:
    """Writes to an input, to state or through a view, with their targets. A cast's copy would get them."""
    found: set[Node] = set()
    for node in calls:
        targets = list(written_nodes([node]))
        steps = [each for each in targets if not any(written_nodes([each]))]  # all but earlier writes
        if len(steps) > 1 or any(each.op != "call_function" for each in steps):
            found |= {node, *targets}
    return found


def _is_elementwise(node: Node) -> bool:
    """Views and casts count as elementwise here."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    return torch.Tag.pointwise in node.target.tags or any(
        each.alias_info for each in node.target._schema.returns
    )


def _sets_its_dtype(node: Node) -> bool:
    """Whether its result is anything but a float in the dtype of its float operands."""
    names_one = any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
    return names_one or not _is_float(node) or not any(map(_is_float, node.all_input_nodes))
