"""Keeps the nodes that need an output allocator out of a graph whose engine updates a cache in place.

The runtime refuses an engine that has both.
"""

from __future__ import annotations

from trtparity._host import host_api
from trtparity.graph.marks import hold_back
from trtparity.lowering.rewriter.context import Lowering

_REASON = "it needs an output allocator, which the runtime refuses beside a cache that is updated in place"


def hold_back_output_allocators(graph: Lowering) -> None:
    for node in graph.gm.graph.nodes:
        if host_api.needs_output_allocator(node, graph.settings):
            hold_back(node, _REASON)
