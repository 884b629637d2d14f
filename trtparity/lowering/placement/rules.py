"""The rules that keep nodes in PyTorch, in the order that they apply. Each sees what the earlier ones did."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Node

from trtparity.graph.marks import hold_back
from trtparity.lowering.placement import dtypes, sizes, turing
from trtparity.lowering.placement.bit_arithmetic import bit_arithmetic, reinterprets_bits
from trtparity.lowering.placement.data_dependent_sizes import data_dependent_sizes, has_a_data_dependent_size
from trtparity.lowering.rewriter.context import Lowering


class Rule(NamedTuple):
    find: Callable[[Lowering], Iterator[tuple[Node, str]]]
    """Yields each node that stays, with the reason."""
    needed_for: Callable[[Node], bool]
    is_early: bool = False
    """It runs before the patterns and frontends, and not on the final graph."""

    def apply(self, graph: Lowering) -> None:
        for node, reason in self.find(graph):
            hold_back(node, reason)


RULES = [
    # Two patterns take nodes out of such arithmetic, and would hide what it is.
    Rule(bit_arithmetic, reinterprets_bits, is_early=True),
    Rule(dtypes.bf16_that_the_target_lacks, dtypes.touches_bf16),
    Rule(turing.layers_that_turing_lacks, turing.multiplies),
    Rule(data_dependent_sizes, has_a_data_dependent_size),
    Rule(dtypes.dtypes_that_tensorrt_lacks, dtypes.has_a_lacking_dtype),
    Rule(sizes.readers_of_size_comparisons, sizes.takes_a_computed_number),
]
