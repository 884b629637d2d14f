"""An engine takes a uint8 input, but cannot transpose or slice it. So its cast moves before its views."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import dtype_of
from trtparity.graph.unsupported_dtypes import has_unsupported_dtype
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

_MOVES = {*VIEWS, aten.flip.default, aten.index.Tensor, aten.index_select.default}


def is_a_cast_of_uint8(node: Node) -> bool:
    is_cast = node.target is aten._to_copy.default and dtype_of(node.args[0]) == torch.uint8
    return is_cast and not has_unsupported_dtype(node)


def cast_before_views(graph: Lowering) -> None:
    for cast in filter(is_a_cast_of_uint8, list(graph.gm.graph.nodes)):
        moves: list[Node] = []
        source: Any = cast.args[0]
        while source.target in _MOVES and graph.may_rewrite(source):
            moves.insert(0, source)
            source = source.args[0]
        if moves and source.op == "placeholder" and graph.may_rewrite(cast):
            wide = graph.call(cast, aten._to_copy.default, source, dtype=dtype_of(cast))
            graph.replace(cast, graph.replay(cast, wide, moves))
