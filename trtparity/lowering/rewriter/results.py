"""Tests what a frontend or a repair returned against what its op returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import example_of
from trtparity.registry import Stage


def wrong_result(stage: Stage, node: Node, result: Any) -> str | None:
    """Why the nodes in `result` cannot stand for `node`. Only the stages that users extend are tested."""
    if stage not in (Stage.FRONTEND, Stage.REPAIR):
        return None
    wanted = node.meta.get("val")
    if not isinstance(wanted, tuple | list):
        return _wrong_tensor(result, wanted)
    if not isinstance(result, tuple | list) or len(result) != len(wanted):
        return f"must return {len(wanted)} tensors, as the op does"
    if stage is Stage.FRONTEND:  # some libraries' fake kernels declare other types than eager returns
        return None
    used: list[Any] = [user.args[1] for user in node.users]
    return next(filter(None, (_wrong_tensor(result[index], wanted[index]) for index in used)), None)


def _wrong_tensor(result: Any, wanted: Any) -> str | None:
    got = value_of(result) if isinstance(result, Node) else result
    # Two ways to compute one dynamic size need not give the same formula.
    if isinstance(wanted, torch.Tensor) and _described(got, example_of) != _described(wanted, example_of):
        return f"returned {_described(got)} where the op returns {_described(wanted)}"
    return None


def _described(value: Any, show: Callable[[Any], Any] = lambda size: size) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {tuple(map(show, value.shape))}"
    return repr(value)
