"""Checkpoints of each kind, as the builder plans them: `python -m benchmarks.checkpoints [WORD]`."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import torch

import trtparity
from benchmarks import checkpoint_writers as writers
from benchmarks.checkpoint_writers import Logits
from benchmarks.measure import Compile, compile_program, cost, hardware, print_table, quiet, step
from benchmarks.models import Args, export

HIDDEN, TOKENS, DEPTHS = 768, (1, 8), (1, 10)
SCHEMES = ("W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "NVFP4")
SOURCES: dict[str, Callable[[Any], Any]] = {
    **{f"compressed-tensors {each}": partial(writers.compressed_tensors, scheme=each) for each in SCHEMES},
    "GPTQ": partial(writers.packed, layout="gptq"),
    "GPTQ, activation order": partial(writers.packed, layout="gptq", activation_order=True),
    "AWQ": partial(writers.packed, layout="awq"),
    "bitsandbytes NF4": partial(writers.nf4, nested=False),
    "bitsandbytes NF4, nested": partial(writers.nf4, nested=True),
}
SCALED = ("compressed-tensors W4A16_ASYM", "compressed-tensors NVFP4", "bitsandbytes NF4, nested")


def cells(built: list[Compile], floats: list[Compile]) -> list[str]:
    if built[0].failed:
        return ["fails to compile", "-"]
    engines = f"{len(built[0].partitions)}, {built[0].engine_bytes / 1e6:.2f} MB"
    return [engines, " / ".join(each.moved_beside(own) for each, own in zip(built, floats, strict=True))]


def stock_cells(model: torch.nn.Module, inputs: list[Args], floats: list[Compile]) -> list[str]:
    try:
        with redirect_stderr(StringIO()):
            programs = [export(copy.deepcopy(model), args) for args in inputs]
    except Exception:
        return ["fails to export", "-"]
    return cells(
        [compile_program(*each, plugin=False) for each in zip(programs, inputs, strict=True)], floats
    )


def plan_rows(names: list[str]) -> Iterator[list[str]]:
    source, inputs = writers.language_model(HIDDEN), [(writers.tokens(count),) for count in TOKENS]
    floats = [compile_program(export(Logits(source), args), args, plugin=False) for args in inputs]
    yield ["bf16", *cells(floats, floats), "", ""]
    for name in names:
        with step(name):
            model = Logits(SOURCES[name](source))
            prepared = trtparity.prepare(model)
            ours = [compile_program(export(prepared, args), args, plugin=True) for args in inputs]
            row = [name, *stock_cells(model, inputs, floats), *cells(ours, floats)]
        yield row


def scaling_rows(names: list[str]) -> Iterator[list[str]]:
    sources = [writers.language_model(HIDDEN, layers) for layers in DEPTHS] if names else []
    for name in names:
        with step(f"prepare, {name}"):
            seconds, peaks = [], []
            for model in map(SOURCES[name], sources):
                trtparity.prepare(model)  # reads the mapped file, which is not prepare's memory
                with cost() as spent:
                    start = time.process_time()
                    trtparity.prepare(model)
                    seconds.append(time.process_time() - start)
                peaks.append(spent.peak_bytes / 1e6)
        floats = sum(each.nbytes for each in sources[-1].parameters()) / 1e6
        yield [
            name,
            f"{seconds[0]:.2f} s, {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f}x)",
            f"{peaks[0]:.0f} MB, {peaks[1]:.0f} MB ({peaks[1] / peaks[0]:.1f}x)",
            f"{floats:.0f} MB",
        ]


def main() -> None:
    quiet()
    torch.manual_seed(0)
    names = [name for name in SOURCES if "".join(sys.argv[1:]) in name]
    moved = f"Moved, of bf16 ({' / '.join(map(str, TOKENS))} tokens)"
    header = ["Checkpoint", "Stock: engines, size", moved, "trtparity: engines, size", moved]
    title = f"One decoder layer of {HIDDEN}; the builder's plan, not a time ({hardware()})"
    print_table(title, header, plan_rows(names))
    header = ["Checkpoint", "CPU time", "Peak memory", "The deeper one in bf16"]
    title = f"prepare on {DEPTHS[0]} and {DEPTHS[1]} decoder layers"
    print_table(title, header, scaling_rows([name for name in names if name in SCALED]))


if __name__ == "__main__":
    main()
