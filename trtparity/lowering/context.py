"""What every pass is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from trtparity._host import seams
from trtparity.graph.rewriting import Rewriter


@dataclass(frozen=True)
class Options:
    """The arguments of `enable`."""

    exact_rounding: bool = False
    prefer: str = "size"

    def __post_init__(self) -> None:
        if self.prefer not in ("size", "speed"):
            raise ValueError(f"prefer is {self.prefer!r}; pass 'size' or 'speed'")


class Lowering(Rewriter):
    """The graph, with trtparity's options and Torch-TensorRT's `CompilationSettings`."""

    def __init__(self, gm: GraphModule, options: Options, settings: Any) -> None:
        super().__init__(gm)
        self.options, self.settings = options, settings

    def may_rewrite(self, node: Node) -> bool:
        """False for a node that the user's settings keep in PyTorch."""
        return not seams.asked_to_run_in_torch(node, self.settings)
