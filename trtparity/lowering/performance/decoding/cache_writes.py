"""A write of consecutive positions to an input becomes TensorRT's cache update, which copies nothing.

The layer writes the same number of positions in every row, from that row's start on, into the input's own
memory. That keeps eager's values if:

1. The cache is written back, and this write is the only change to it.
2. Nothing reads its old values, which are gone by then.
3. It is (batch, heads, positions, size), and the write fills every row, head and size, and adds to nothing.
4. Each position is one past the one before. Where -1 is the last position, it is not followed by 0.
5. There is at least one position.
6. The new rows are cast and broadcast as eager's write would. `_write_in_place` does that.

Any other write stays a scatter. For a position outside of the cache the compiled module raises,
and the converter moves the write inside.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host.builder import capabilities
from trtparity._host.call.bindings import may_be_empty
from trtparity.graph.cache_ops import WRITE_CACHE
from trtparity.graph.constants import base_of
from trtparity.graph.marks import SIGNATURE, WRITTEN_BACK, warn
from trtparity.graph.nodes import argument, dtype_name, dtype_of, has_shape, value_of
from trtparity.graph.positions import first_position, from_the_start
from trtparity.graph.sizes import is_dynamic, usual_count
from trtparity.graph.views import RESHAPES
from trtparity.lowering.assertions.bounds import Bounds
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Refusal

aten = torch.ops.aten

WRITES = (aten.index_copy.default, aten.index_put.default, aten.slice_scatter.default, aten.scatter.src)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_POSITIONS = (torch.int32, torch.int64)
_LAYOUT = (
    "it is not along axis 2 of a whole tensor of (batch, heads, positions, size), in which only the batch is "
    "dynamic; give each layer's keys and values such a tensor, and write to all of its rows"
)
_NOT_CONSECUTIVE = (
    "its positions may not be consecutive; write one token a call, or to a slice, or with "
    "index_copy_ at start + torch.arange(count)"
)

Update = tuple[Callable[..., tuple[Tensor, Tensor]], tuple[Any, ...]]
"""Code that gives the new rows and the first positions, and what it takes after the cache."""


def update_caches_in_place(graph: Lowering) -> None:
    nodes, signature = graph.gm.graph, graph.gm.meta[SIGNATURE]
    inputs = signature.inputs(nodes)
    _drop_idle_steps(graph, {inputs[place] for place in signature.written})
    results, writes = signature.outputs(nodes)
    costs: dict[str, list[Node]] = {}
    for cache, value in [(inputs[place], value) for place, value in writes.items()]:
        if value.target in WRITES and value_of(cache).dim() >= 3 and graph.may_rewrite(value):
            try:
                _write_in_place(graph, cache, value)
            except Refusal as refusal:
                costs.setdefault(str(refusal), []).append(cache)
    for value in (each for each in results if isinstance(each, Node) and each not in writes.values()):
        if value.target in WRITES and value_of(value).dim() == 4 and not value._erased:
            source: Any = value.args[0]
            source = source.args[0] if source.target is aten.clone.default else source
            if source.op == "placeholder":
                costs.setdefault("the model returns a new cache; write to the given one instead", []).append(
                    source
                )
    for reason, caches in costs.items():
        size = sum(usual_count(each) * value_of(each).itemsize for each in caches)
        # The engine reads and writes each once, and so does the copy back.
        copies = 4 if caches[0] in (inputs[place] for place in writes) else 2
        names = ", ".join(each.name for each in caches[:2])
        if len(caches) > 2:
            names += f" and {len(caches) - 2} more"
        warn(
            nodes,
            f"the write to {names} is not in place, and moves {copies * size / 1e6:.3g} MB a call: {reason}",
        )


def _drop_idle_steps(graph: Lowering, written: set[Node]) -> None:
    """Export spells `cache[:, :, a:b] = new` with steps that read the old cache only for its shape."""
    for node in graph.nodes(aten.copy.default, aten.slice_scatter.default, aten.slice.Tensor):
        is_write = node.target in (aten.copy.default, aten.slice_scatter.default)
        source: Any = node.args[1] if is_write else node.args[0]
        if base_of(node.args[0]) in written and dtype_of(source) == dtype_of(node):
            if has_shape(source, value_of(node).shape):
                graph.replace(node, source)
            elif node.target is aten.copy.default and not is_dynamic(*value_of(node).shape):
                graph.replace(node, graph.call(node, aten.expand.default, source, list(value_of(node).shape)))
        elif base_of(node.args[0]) in written and has_shape(source, value_of(node).shape):
            graph.replace(node, graph.call(node, aten._to_copy.default, source, dtype=dtype_of(node)))
    graph.gm.graph.eliminate_dead_code()


def _write_in_place(graph: Lowering, cache: Node, write: Node) -> None:
    shape = value_of(cache).shape
    if write.args[0] is not cache:
        raise Refusal(
            "the model changes it more than once in a call; if it is a KV cache, give each layer its own"
        )
    if len(shape) != 4 or is_dynamic(*shape[1:]):
        raise Refusal(_LAYOUT)
    prepare, args = _update(graph, write)
    if statically_known_true(value_of(args[0]).numel() == 0):
        raise Refusal("it writes nothing")
    if graph.constants.is_foldable(args[0]):
        raise Refusal("TensorRT's cache layer takes no constant as the new rows; compute them from an input")
    readers = (user for user in cache.users if user.users or user.op == "output")  # so no assertion
    if any(user is not write and user.target is not aten.sym_size.int for user in readers):
        raise Refusal("the model also reads its old values; read it after the write")
    if dtype_of(cache) not in _FLOATS:
        raise Refusal(f"TensorRT updates no {dtype_name(dtype_of(cache))} cache; keep it in float16")
    if any(map(may_be_empty, graph.gm.graph.output_node().all_input_nodes)):
        raise Refusal("the runtime cannot do that in an engine with a result that may be empty")
    if not capabilities.has("cache_update"):
        raise Refusal("that needs Torch-TensorRT 2.14 or later, and a TensorRT with a KV cache layer")

    def update(cache: Tensor, *args: Any) -> Tensor:
        new, starts = prepare(cache, *args)
        new = new.to(cache.dtype).expand(*cache.shape[:2], new.shape[2], cache.shape[3])
        return WRITE_CACHE(cache, new, starts.reshape(-1).expand(cache.shape[0]))

    updated = graph.emit(write, update, cache, *args)
    updated.meta[WRITTEN_BACK] = True
    graph.replace(write, updated)


def _update(graph: Lowering, write: Any) -> Update:
    if write.target is aten.index_put.default:
        return _indexed_update(graph, write)
    if argument(write, "dim") % 4 != 2:
        raise Refusal(_LAYOUT)
    if write.target is aten.slice_scatter.default:
        if argument(write, "step") != 1:
            raise Refusal(_NOT_CONSECUTIVE)
        return lambda cache, new, start: (new, first_position(cache, 2, start)), (
            write.args[1],
            argument(write, "start"),
        )
    index, new = write.args[2:]
    if write.target is aten.index_copy.default and _is_consecutive(graph, index):
        return lambda cache, new, index: (new, index.reshape(-1)[:1]), (new, index)
    if write.target is aten.scatter.src and index.target is aten.expand.default:
        batch, heads, _, size = value_of(write).shape
        is_whole = all(has_shape(each, (batch, heads, 1, size)) for each in (index, new))
        if is_whole and all(each == 1 for each in value_of(index.args[0]).shape[-3:]):
            return lambda cache, new, index: (new, index), (new, index.args[0])
    raise Refusal(_NOT_CONSECUTIVE)


def _indexed_update(graph: Lowering, write: Any) -> Update:
    indices, new = write.args[1:3]
    if len(indices) != 3 or indices[1] is not None or indices[2] is None or argument(write, "accumulate"):
        raise Refusal(_LAYOUT)
    (rows, _, index), (batch, heads, length, size) = indices, value_of(write).shape
    if any(dtype_of(each) not in _POSITIONS for each in indices if each is not None):  # a mask
        raise Refusal(_NOT_CONSECUTIVE)
    count = value_of(index).numel()
    if (
        rows is None
        and value_of(index).dim() == 1
        and _is_consecutive(graph, index)
        and _has_one_sign(graph, index)
    ):

        def for_all_rows(cache: Tensor, new: Tensor, index: Tensor) -> Any:
            return new.expand(batch, heads, count, size), from_the_start(index[:1], length)

        return for_all_rows, (new, index)
    if rows is not None and _counts_the_rows(graph, rows, batch) and has_shape(index, value_of(rows).shape):

        def for_each_row(cache: Tensor, new: Tensor, index: Tensor) -> Any:
            new = new.expand(*index.shape, heads, size).reshape(-1, heads, 1, size)
            return new, from_the_start(index, length)

        return for_each_row, (new, index)
    raise Refusal(_NOT_CONSECUTIVE)


def _is_single(value: Any) -> bool:
    return not dtype_of(value) or statically_known_true(value_of(value).numel() == 1)


def _has_one_sign(graph: Lowering, index: Node) -> bool:
    bounds = Bounds(graph)
    low, high = bounds.of(index)
    return _is_single(index) or bounds.is_at_most(0, low) or bounds.is_at_most(high, -1)


def _is_consecutive(graph: Lowering, index: Any) -> bool:
    """Whether each position is one past the one before."""
    if _is_single(index):
        return True
    if dtype_of(index) not in _POSITIONS:
        return False
    if graph.constants.is_foldable(index):
        return bool((graph.constants.value(index).flatten().diff() == 1).all())
    if index.target is aten.arange.start_step:
        return argument(index, "step") == 1
    if index.target is aten.add.Tensor and not index.kwargs:
        run, offset = sorted(index.args, key=_is_single)
        return _is_single(offset) and _is_consecutive(graph, run)
    is_part = (
        index.target is aten.slice.Tensor and argument(index, "step") == 1 and value_of(index).dim() == 1
    )
    keeps_the_order = is_part or index.target in (*RESHAPES, aten._to_copy.default)
    return keeps_the_order and _is_consecutive(graph, index.args[0])


def _counts_the_rows(graph: Lowering, rows: Any, batch: Any) -> bool:
    if graph.constants.is_foldable(rows):
        return not is_dynamic(batch) and graph.constants.value(rows).flatten().tolist() == list(range(batch))
    while rows.target in RESHAPES:
        rows = rows.args[0]
    is_range = rows.target is aten.arange.start_step and (
        argument(rows, "start"),
        argument(rows, "step"),
    ) == (0, 1)
    return is_range and has_shape(rows, [batch])
