"""`torch.cond` and `torch.while_loop` as TensorRT's conditional and loop layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host import releases
from trtparity._host.patches.run_node import convert_body
from trtparity.converters.net import Net, Tensor
from trtparity.graph.bodies import COND, WHILE_LOOP
from trtparity.registry import converter


def _results(ctx: Any, net: Net, body: GraphModule, operands: Sequence[Any]) -> list[Tensor]:
    return [net.tensor(each) for each in convert_body(ctx, body, operands)]


def _condition(net: Net, x: Any) -> Tensor:
    return net.reshape(net.tensor(x, torch.bool), [])


def convert_cond(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> list[Tensor]:
    """A layer belongs to a branch, and so is skipped with it, if it depends on the conditional's inputs."""
    net, (condition, if_true, if_false, operands) = Net(ctx, name), args
    conditional = net.network.add_if_conditional()
    net.named(conditional.set_condition(_condition(net, condition)), "condition")

    inputs = zip(
        *(body.graph.find_nodes(op="placeholder") for body in (if_true, if_false)), operands, strict=True
    )
    entered = [
        net.named(conditional.add_input(net.tensor(x)), "conditional_input").get_output(0)
        if (first.users or second.users) and isinstance(first.meta["val"], torch.Tensor)
        else x
        for first, second, x in inputs
    ]
    pairs = list(zip(*(_results(ctx, net, body, entered) for body in (if_true, if_false)), strict=True))
    return [net.named(conditional.add_output(*pair), "conditional_output").get_output(0) for pair in pairs]


if releases.is_before(2, 15):  # which has a converter of its own
    converter(COND)(convert_cond)


@converter(WHILE_LOOP)
def convert_while_loop(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> list[Tensor]:
    net, (condition, body, initial, captured) = Net(ctx, name), args
    loop = net.network.add_loop()
    recurrences = [net.named(loop.add_recurrence(net.tensor(x)), "recurrence") for x in initial]
    state = [each.get_output(0) for each in recurrences]
    (goes_on,) = _results(ctx, net, condition, [*state, *captured])
    net.named(loop.add_trip_limit(_condition(net, goes_on), net.trt.TripLimit.WHILE), "trip_limit")
    for recurrence, x in zip(recurrences, _results(ctx, net, body, [*state, *captured]), strict=True):
        recurrence.set_input(1, x)
    last = net.trt.LoopOutput.LAST_VALUE
    return [net.named(loop.add_loop_output(x, last), "loop_output").get_output(0) for x in state]
