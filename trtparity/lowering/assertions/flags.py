"""Each assertion becomes a flag: one value that the engine computes, and that the compiled module asserts."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.call.signature import ASSERTIONS, message_of, outputs_of
from trtparity.graph.bodies import COND, ROLES, holders
from trtparity.graph.constants import with_ancestors
from trtparity.graph.copying import copy_graph
from trtparity.graph.marks import SIGNATURE, TESTED_FOR
from trtparity.graph.nodes import dtype_of, is_number, maker_of, stored_value, value_of
from trtparity.graph.range_op import IN_RANGE
from trtparity.graph.sizes import size_range
from trtparity.lowering.assertions.bounds import Bounds
from trtparity.lowering.assertions.indices import assert_indices, takes_indices
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.sizes.read_numbers import READ, as_tensor
from trtparity.registry import Refusal

aten = torch.ops.aten

_SELECTIONS = (aten.nonzero.default, aten.masked_select.default)
"""Their results have no more elements than their inputs."""


def may_raise(node: Node) -> bool:
    return node.target in (*ASSERTIONS, *ROLES) or takes_indices(node)


def state_assertions(graph: Lowering) -> None:
    """Gives the graph an assertion for each error that eager could raise, also in branches and loops."""
    _drop_needless_range_tests(graph)
    assert_indices(graph)
    for node in graph.nodes(aten._assert_scalar.default):
        _assert_asynchronously(graph, node)
    for node in filter(graph.may_rewrite, graph.nodes(*ROLES)):
        _raise_outside_of_bodies(graph, node)


def _drop_needless_range_tests(graph: Lowering) -> None:
    """A decomposition cannot see where its indices come from."""
    bounds = Bounds(graph)
    for node in graph.nodes(aten._assert_async.msg):
        test: Any = node.args[0]
        if test.target is IN_RANGE:
            index, size, from_the_end = test.args
            size = value_of(size) if isinstance(size, Node) else size
            if size_range(value_of(index).numel())[1] == 0 or bounds.fits(index, size, from_the_end):
                graph.gm.graph.erase_node(node)


def _assert_asynchronously(graph: Lowering, node: Any) -> None:
    """A condition that is read from a tensor stays on the device. One on sizes waits for nothing anyway."""
    condition, message = node.args
    if condition is True or (isinstance(condition, Node) and _is_added_by_export(condition)):
        graph.gm.graph.erase_node(node)
    elif isinstance(condition, Node) and _reads_a_tensor(condition):
        with contextlib.suppress(Refusal):
            node.target, node.args = aten._assert_async.msg, (as_tensor(graph, node, condition), message)


def _reads_a_tensor(number: Node) -> bool:
    return number.target is READ or any(map(_reads_a_tensor, filter(is_number, number.all_input_nodes)))


def _is_added_by_export(condition: Any) -> bool:
    """Export asserts the range that a number has anyway, such as that a size is not negative."""
    if condition.target not in (operator.ge, operator.le) or not isinstance(condition.args[1], int):
        return False
    number, limit = condition.args
    return all(condition.target(end, limit) for end in _natural_range(number))


def _natural_range(number: Any) -> tuple[float, float]:
    if number.target is torch.sym_ite and number.args[1:] == (1, 0):  # a bool
        return 0, 1
    if number.target is not aten.sym_size.int:
        return -math.inf, math.inf
    source = maker_of(number.args[0])
    if getattr(source.target, "namespace", "aten") != "aten":
        return 2, math.inf  # an op such as `nms` declares a minimum of 2, yet may find nothing
    most = size_range(value_of(source.args[0]).numel())[1] if source.target in _SELECTIONS else None
    return 0, math.inf if most is None else most


def _take_flags(body: Lowering) -> list[tuple[Node, str]]:
    """Erases the body's assertions. Gives the flag of each as a 0-d bool, with its message."""
    state_assertions(body)
    output, flags = body.gm.graph.output_node(), []
    for node in body.nodes(*ASSERTIONS):
        flag = as_tensor(body, output, node.args[0])
        flags.append((body.emit(output, lambda x: x.reshape(()).bool(), flag), message_of(node)))
        body.gm.graph.erase_node(node)
    return flags


def _raise_outside_of_bodies(graph: Lowering, node: Any) -> None:
    """The node gets copies of its bodies, which return their flags as further results."""
    originals = [stored_value(holder) for holder in holders(node)]
    if not any(may_raise(each) for body in originals for each in body.graph.nodes):
        return
    copies = [GraphModule(each, copy_graph(each.graph)) for each in originals]
    first, second = (Lowering(each, graph.options, graph.settings) for each in copies)
    with contextlib.suppress(Refusal), first, second:
        flags = _take_flags(first), _take_flags(second)
        if not any(flags):
            return
        return_flags = _return_flags_from_branches if node.target is COND else _return_flags_from_loop
        return_flags(graph, node, first, second, *flags)
        for index, (holder, body) in enumerate(zip(holders(node), copies, strict=True)):
            graph.gm.add_module(name := f"{node.name}_asserting{index}", body)
            with graph.gm.graph.inserting_before(node):
                node.replace_input_with(holder, graph.gm.graph.get_attr(name))
    for body in copies:
        body.recompile()


def _true(graph: Lowering, before: Node) -> Node:
    flag: Node = graph.emit(before, torch.tensor, True)
    return flag


def _return_also(body: Lowering, flags: list[Node]) -> None:
    body.gm.graph.output_node().args = ((*outputs_of(body.gm.graph), *flags),)


def _assert_further_results(graph: Lowering, node: Node, flags: list[tuple[Node, str]]) -> None:
    count, after = len(node.meta["val"]), node.next
    node.meta["val"] = (*node.meta["val"], *(value_of(_true(graph, node)) for _ in flags))
    for index, (_, message) in enumerate(flags, count):
        _assert(graph, after, graph.call(after, operator.getitem, node, index), message)


def _assert(graph: Lowering, before: Node, flag: Node, message: str) -> None:
    with graph.gm.graph.inserting_before(before):
        graph.gm.graph.call_function(aten._assert_async.msg, (flag, message))


def _return_flags_from_branches(
    graph: Lowering, node: Node, if_true: Lowering, if_false: Lowering, *flags: list[tuple[Node, str]]
) -> None:
    """Each branch gives True for the flags of the other."""
    for branch in (if_true, if_false):
        output = branch.gm.graph.output_node()
        every = (flag for own in flags for flag, _ in own)
        _return_also(branch, [x if x.graph is branch.gm.graph else _true(branch, output) for x in every])
    _assert_further_results(graph, node, [*flags[0], *flags[1]])


def _return_flags_from_loop(
    graph: Lowering,
    node: Any,
    condition: Lowering,
    body: Lowering,
    of_condition: list[tuple[Node, str]],
    of_body: list[tuple[Node, str]],
) -> None:
    """The loop carries its body's flags, and ends at the first that fails, or it might never end.

    A condition returns one value only, so its flags are computed again from the loop's last state.
    """
    count, after = len(node.args[2]), node.next
    inputs = condition.gm.graph.find_nodes(op="placeholder")
    if of_condition:
        last = [graph.call(after, operator.getitem, node, index) for index in range(count)]
        copies = dict(zip(inputs, [*last, *node.args[3]], strict=True))
        for flag, message in of_condition:
            _assert(graph, after, _copy_out_of_body(graph, after, condition, flag, copies), message)
    starts = [_true(graph, node) for _ in of_body]
    carried = _add_inputs(condition, count, starts)
    _add_inputs(body, count, starts)
    _return_also(body, [flag for flag, _ in of_body])
    node.update_arg(2, (*node.args[2], *starts))
    _assert_further_results(graph, node, of_body)
    output = condition.gm.graph.output_node()
    goes_on = as_tensor(condition, output, *pytree.tree_leaves(output.args))
    for flag in (*carried, *(flag for flag, _ in of_condition)):
        goes_on = condition.emit(output, Tensor.logical_and, goes_on, flag)
    output.args = pytree.tree_map(lambda _: goes_on, output.args)


def _add_inputs(body: Lowering, position: int, likes: list[Node]) -> list[Node]:
    added = []
    with body.gm.graph.inserting_before(list(body.gm.graph.nodes)[position]):
        for like in likes:
            added.append(flag := body.gm.graph.placeholder("flag"))
            flag.target, flag.meta["val"] = flag.name, value_of(like)
    return added


def _copy_out_of_body(
    graph: Lowering, before: Node, body: Lowering, root: Node, copies: dict[Node, Any]
) -> Node:
    """Computes a node of `body` in `graph`. `copies` has the nodes that stand for the body's inputs."""
    for node in (each for each in with_ancestors(root) if each not in copies):
        with graph.gm.graph.inserting_before(before):
            copies[node] = graph.gm.graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            copies[node].target = f"{before.name}_{copies[node].name}"
            setattr(graph.gm, copies[node].target, stored_value(node))
    repeated: Node = copies[root]
    return repeated


def trim_flags(graph: Lowering) -> None:
    """Each flag costs a kernel launch. One is left for each message, and none where PyTorch raises anyway."""
    nodes, signature = graph.gm.graph, graph.gm.meta[SIGNATURE]
    by_name, outputs = {node.name: node for node in nodes.nodes}, outputs_of(nodes)
    kept: dict[Any, tuple[Node, str]] = {}
    for flag, message in signature.flags(nodes):
        if graph.constants.is_foldable(flag) and graph.constants.value(flag):
            continue
        tested = [by_name.get(name) for name in flag.meta.get(TESTED_FOR, ())]
        if tested and all(x is not None and takes_indices(x) and not graph.converts(x) for x in tested):
            continue
        may_join = dtype_of(flag) == torch.bool and graph.converts(flag)
        key = message if may_join else flag
        if key in kept and kept[key][0] is not flag:
            pair = kept[key][0], flag
            flag = graph.emit(
                max(pair).next, lambda a, b: a.int() + b.int() > 1, *pair
            )  # see `misbuilt_forms`
        kept[key] = flag, message
    others = outputs[: len(outputs) - len(signature.assertions)]
    nodes.output_node().args = ((*others, *(flag for flag, _ in kept.values())),)
    signature.assertions = [message for _, message in kept.values()]


def returns_flags(node: Node) -> bool:
    module: Any = node.graph.owning_module
    return node.op == "output" and SIGNATURE in module.meta and bool(module.meta[SIGNATURE].assertions)
