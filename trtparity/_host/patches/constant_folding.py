"""Keeps constant folding from turning narrow weights into floats."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def patch(keep: Callable[[Node], bool]) -> AbstractContextManager[None]:
    """Not through `is_impure` or an exclusion rule: the folder asks those after computing the weight."""
    folder = upstream("dynamo.lowering.passes.constant_folding:_TorchTensorRTConstantFolder")
    stock_run = folder.run_node

    def run_node(self: Any, node: Node) -> Any:
        return self.unknown_value if keep(node) else stock_run(self, node)

    return replaced(folder, "run_node", run_node)
