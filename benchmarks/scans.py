"""The five scans beside stock, and the schemes for the parallel scan: `python -m benchmarks.scans`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import measure
from trtparity._host.patching import replaced
from trtparity.checking.explain.outcomes import layer_type
from trtparity.converters.scans import associative_scan
from trtparity.converters.scans.associative_scan import Operation, State, identities, scan_in_blocks
from trtparity.converters.scans.rows import Rows

LENGTHS = [16, 256, 4096, 65_536, 1_048_576]
OPS = [torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp]
NETWORK_COLUMNS = ["Layers", "Written per element"]


class Scan(torch.nn.Module):
    def __init__(self, op: Callable[..., Any], axis: int = -1) -> None:
        super().__init__()
        self.op, self.axis = op, axis

    def forward(self, x: torch.Tensor) -> Any:
        return self.op(x, self.axis)


def doubling(rows: Rows, operation: Operation, state: State, length: int) -> State:
    """Hillis and Steele: every element combines with the one 1, 2, 4 and so on before it."""
    padding = identities(rows, operation, state)
    for power in range((length - 1).bit_length()):
        earlier = [rows.take(x, -(2**power), length, 1, fill) for x, fill in zip(state, padding, strict=True)]
        state = operation.normalize(operation.combine(tuple(earlier), state))
    return state


def odd_even(rows: Rows, operation: Operation, state: State, length: int) -> State:
    """Brent and Kung, for a power of two: scans the pairs, and fills in the elements between them."""
    if length == 1:
        return state
    half, padding = length // 2, identities(rows, operation, state)
    evens, odds = (tuple(rows.take(x, start, half, 2) for x in state) for start in (0, 1))
    odds = odd_even(rows, operation, operation.normalize(operation.combine(evens, odds)), half)
    if half > 1:
        earlier = tuple(rows.take(x, -1, half, 1, fill) for x, fill in zip(odds, padding, strict=True))
        evens = operation.normalize(operation.combine(earlier, evens))
    pairs = (rows.net.add("concatenation", list(pair), axis=2) for pair in zip(evens, odds, strict=True))
    return tuple(rows.flatten(x, length) for x in pairs)


SCHEMES = {
    "doubling": doubling,
    "odd-even": odd_even,
    "blocks of 4 (used)": scan_in_blocks,
    "blocks of 8": functools.partial(scan_in_blocks, block=8),
}


def network_cells(compiled: measure.Compile, length: int) -> list[str]:
    """Counts every output of every layer, reshapes included. A loop's body writes once per trip."""
    layers = [layer for partition in compiled.partitions for layer in partition.network]
    if not layers:
        return ["-", "-"]
    if any(layer_type(layer) == "TRIP_LIMIT" for layer in layers):
        return [str(len(layers)), "a loop"]
    written = sum(math.prod(layer.get_output(i).shape) for layer in layers for i in range(layer.num_outputs))
    return [str(len(layers)), f"{written / length:.1f}"]


def compile_scan(
    op: Callable[..., Any], x: torch.Tensor, axis: int = -1, *, plugin: bool = True
) -> list[str]:
    program = torch.export.export(Scan(op, axis), (x,))
    floor = x.nbytes + sum(each.nbytes for each in tree_leaves(op(x, -1)))
    compiled = measure.compile_program(program, (x,), plugin=plugin, min_block_size=1)
    return [*network_cells(compiled, x.numel()), *compiled.cells(), f"{floor / 1e6:.2f}"]


def beside_stock(op: Callable[..., Any]) -> Iterator[list[str]]:
    for length in LENGTHS:
        x = torch.rand(1, length) + 0.5
        eager = [measure.latency(Scan(op), (x,))] if torch.cuda.is_available() else []
        for label, plugin in (("stock", False), ("trtparity", True)):
            yield [f"{length:,}", label, *compile_scan(op, x, plugin=plugin), *eager]


def schemes() -> Iterator[list[str]]:
    x = torch.rand(1, LENGTHS[-1]) + 0.5
    for op in (torch.cumprod, torch.cummax):
        for label, scheme in SCHEMES.items():
            with replaced(associative_scan, "scan_in_blocks", scheme):
                yield [op.__name__, label, *compile_scan(op, x)]


def main() -> None:
    measure.quiet()
    print(measure.hardware())
    with measure.step("Warming up the builder"):
        compile_scan(torch.cummax, torch.rand(2))
    columns = [*NETWORK_COLUMNS, *measure.COLUMNS, "Floor MB"]
    for op in OPS:
        with measure.step(op.__name__):
            rows = list(beside_stock(op))
        eager = ["Eager CUDA ms"] * torch.cuda.is_available()
        measure.print_table(f"{op.__name__}, fp32", ["Length", "Converter", *columns, *eager], rows)
    with measure.step("An inner axis"):
        x = torch.rand(64, 256, 64) + 0.5
        ways = [(op, label) for op in OPS for label in ("stock", "trtparity")]
        rows = [[op.__name__, label, *compile_scan(op, x, 1, plugin=label != "stock")] for op, label in ways]
    measure.print_table(f"Axis 1 of {tuple(x.shape)}, fp32", ["Op", "Converter", *columns], rows)
    with measure.step("Schemes"):
        rows = list(schemes())
    measure.print_table(f"Schemes at {LENGTHS[-1]:,} elements, fp32", ["Op", "Scheme", *columns], rows)


if __name__ == "__main__":
    main()
