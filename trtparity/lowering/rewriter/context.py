"""What every pass is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from trtparity._host import host_api
from trtparity.graph.marks import HELD_BACK
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.lowering.rewriter.recorder import Recorder

PREFERENCES = ("auto", "size", "speed")


@dataclass(frozen=True)
class Options:
    """The arguments of `enable`."""

    exact_rounding: bool = False
    prefer: str = "auto"

    def __post_init__(self) -> None:
        if self.prefer not in PREFERENCES:
            raise ValueError(f"prefer is {self.prefer!r}; pass 'auto', 'size' or 'speed'")


class Lowering(GraphEditor):
    """The graph, with trtparity's options and Torch-TensorRT's `CompilationSettings`."""

    def __init__(self, gm: GraphModule, options: Options, settings: Any) -> None:
        super().__init__(gm)
        self.options, self.settings = options, settings

    def emit(self, before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inserts `function(*args, **kwargs)`, whose arguments may be nodes. Returns the result's nodes."""
        return Recorder(self, before).record(function, args, kwargs)

    def may_rewrite(self, node: Node) -> bool:
        """False for a node that the user's settings keep in PyTorch."""
        return not host_api.asked_to_run_in_torch(node, self.settings)

    def converts(self, node: Node) -> bool:
        """Whether the node goes to an engine, as far as is known by now."""
        return HELD_BACK not in node.meta and self.may_rewrite(node) and host_api.accepts(node, self.settings)
