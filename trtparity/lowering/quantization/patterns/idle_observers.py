"""A fused fake-quantize declares that it writes its buffers even while its observer is off."""

from __future__ import annotations

import operator
from typing import Any

import torch

from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


FUSED_OBSERVER = aten._fused_moving_avg_obs_fq_helper_functional.default


def drop_frozen_observer_writes(graph: Lowering) -> None:
    """Without those writes the scales are constants, and a weight behind them can stay narrow."""
    gm, fused = graph.gm, graph.nodes(FUSED_OBSERVER)
    switches: list[Any] = [node.args[1] for node in fused]
    if any(each.op != "get_attr" or operator.attrgetter(each.target)(gm).any() for each in switches):
        return
    for node in fused:
        results: list[Any] = list(node.users)
        for result in results:
            if result.args[1] < 2:  # the values and their mask; the buffers follow
                continue
            for user in list(result.users):
                if user.target is aten.copy_.default and not user.users:
                    gm.graph.erase_node(user)
            if all(user.target is node.target for user in result.users):  # a module called again
                result.replace_all_uses_with(node.args[result.args[1] + 1])
                gm.graph.erase_node(result)
