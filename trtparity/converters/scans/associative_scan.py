"""An inclusive scan with any associative operation, from ordinary layers and in logarithmic depth."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trtparity.converters.net import Tensor
from trtparity.converters.scans.rows import Rows, Size

State = tuple[Tensor, ...]
"""Rows of one shape, whose elements together stand for a stretch of the input."""

BLOCK = 4


def _unchanged(state: State) -> State:
    return state


@dataclass(frozen=True)
class Operation:
    combine: Callable[[State, State], State]
    """Combines an earlier stretch and the one right after it. It must broadcast."""
    identity: tuple[float, ...]
    """The state of an empty stretch. Combined with another, it changes no later result."""
    normalize: Callable[[State], State] = _unchanged
    """Makes room for more combines. The input must be normal, and at most `BLOCK` combines follow."""


def associative_scan(rows: Rows, operation: Operation, state: State) -> State:
    """Each element combined with all before it."""
    if rows.longest is None:
        rows.net.report(
            "emulated",
            "the scan axis has no maximum, so a loop does n log n work; give its Dim a max for linear work",
        )
        return _scan_in_a_loop(rows, operation, state)
    rows.net.report(
        "emulated", "TensorRT's cumulative layer can only sum, so ordinary layers scan in parallel"
    )
    return scan_in_blocks(rows, operation, state, rows.longest) if rows.longest > 1 else state


def identities(rows: Rows, operation: Operation, state: State) -> State:
    """The operation's identity, as 0-d tensors."""
    net = rows.net
    return tuple(
        net.scalar(value, net.dtype(x), 0) for value, x in zip(operation.identity, state, strict=True)
    )


def scan_in_blocks(rows: Rows, operation: Operation, state: State, longest: int, block: int = BLOCK) -> State:
    """Scans within each block, then scans the blocks' totals likewise, and hands each block what precedes it.

    A level of n elements combines fewer than 2 n, and the next level is `block` times shorter.
    """
    net, padding = rows.net, identities(rows, operation, state)

    def take(state: State, start: int, count: Size, step: int, stays_inside: bool) -> State:
        return tuple(
            rows.take(x, start, count, step, None if stays_inside else outside)
            for x, outside in zip(state, padding, strict=True)
        )

    def level(state: State, length: Size, longest: int, exclusive: bool) -> State:
        """Its rows are padded to whole blocks. If `exclusive`, a result leaves out its own element."""
        width = min(block, longest)
        # An empty row has no element to repeat, so it must get no block.
        count = 1 if longest == width and not any(map(rows.wraps, state)) else rows.blocks(length, width)
        in_last_block = (length - 1) % width + 1 if isinstance(length, int) else 0
        columns = [take(state, start, count, width, start < in_last_block) for start in range(width)]
        columns = list(itertools.accumulate(columns, operation.combine))
        totals = columns[-1]
        if exclusive:
            if operation.normalize is _unchanged:
                first = tuple(map(rows.filled_like, columns[0], padding))
            else:  # reading a normalized column again would take a kernel of its own
                first = tuple(rows.repeated(each, count) for each in padding)
            columns = [first, *columns[:-1]]
        state = tuple(net.add("concatenation", list(parts), axis=2) for parts in zip(*columns, strict=True))
        if longest > width:
            before = level(operation.normalize(totals), count, rows.blocks(longest, width), exclusive=True)
            state = operation.combine(operation.normalize(take(before, 0, count, 1, True)), state)
        return tuple(rows.flatten(x, count, width) for x in state)

    state = level(state, rows.length, longest, exclusive=False)
    is_padded = not isinstance(rows.length, int) or rows.length % min(block, longest)
    return take(state, 0, rows.length, 1, True) if is_padded else state


def _scan_in_a_loop(rows: Rows, operation: Operation, state: State) -> State:
    """Each trip combines every element with the one `reach` before it, and then doubles the reach."""
    net = rows.net
    # Each row gets the identity in front, which stands for everything before the row.
    length = rows.calculate("SUM", rows.length, 1)
    padding = identities(rows, operation, state)
    pairs = zip(padding, state, strict=True)
    starts = [net.add("concatenation", [rows.repeated(each, 1), x], axis=1) for each, x in pairs]
    positions = rows.count_up(length, torch.int64)

    loop = net.network.add_loop()
    doubling, *carried = (
        net.named(loop.add_recurrence(x), "recurrence") for x in (net.scalar(1, torch.int64, 1), *starts)
    )
    reach, state = doubling.get_output(0), tuple(each.get_output(0) for each in carried)
    unfinished = net.reshape(net.binary("LESS", reach, rows.length), [])
    net.named(loop.add_trip_limit(unfinished, net.trt.TripLimit.WHILE), "trip_limit")

    sources = net.binary("MAX", net.binary("SUB", positions, reach), 0)
    earlier = tuple(net.add("gather", x, sources, 1) for x in state)
    for each, x in zip(carried, operation.normalize(operation.combine(earlier, state)), strict=True):
        each.set_input(1, x)
    doubling.set_input(1, net.binary("SUM", reach, reach))
    last = [net.named(loop.add_loop_output(x, net.trt.LoopOutput.LAST_VALUE), "loop_output") for x in state]
    return tuple(rows.take(each.get_output(0), 1, rows.length) for each in last)
