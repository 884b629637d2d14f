"""Writes that an engine does in the memory of its input, as to a KV cache."""

from __future__ import annotations

from typing import Any

import torch

from trtparity._host.loading import upstream
from trtparity.graph.constants import base_of
from trtparity.graph.marks import SIGNATURE, WRITTEN_BACK
from trtparity.graph.nodes import dtype_of
from trtparity.lowering.context import Lowering

aten = torch.ops.aten


def _form(node: Any) -> str:
    return f"{dtype_of(node)} {getattr(node.meta.get('val'), 'shape', None)}"


def update_caches_in_place(graph: Lowering) -> None:
    will_alias = upstream("dynamo.lowering._buffer_lifting:_kv_write_will_alias", since=(2, 14))
    signature = graph.gm.meta[SIGNATURE]
    inputs = signature.inputs(graph.gm.graph)
    written = {inputs[place] for place in signature.written}
    for copy in graph.nodes(aten.copy.default):  # which reads its target only for the shape and dtype
        if base_of(copy.args[0]) in written and _form(copy) == _form(copy.args[1]):
            graph.replace(copy, copy.args[1])
    graph.gm.graph.eliminate_dead_code()
    for place, value in signature.outputs(graph.gm.graph)[1].items():
        readers = [user for user in inputs[place].users if user.target is not torch.ops.aten.sym_size.int]
        is_update = readers == [value] and value.args[0] is inputs[place]
        if is_update and will_alias and will_alias(value, tuple(value.meta["val"].shape), graph.settings):
            value.meta[WRITTEN_BACK] = True
