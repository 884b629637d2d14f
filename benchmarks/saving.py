"""Writing and reading a `.pt2`, beside Torch-TensorRT's own way: `python -m benchmarks.saving`.

With `--large`, it only tests that a program with an engine above 2 GiB reads back.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

import trtparity
from benchmarks.measure import cost, hardware, print_table, quiet, step
from trtparity._host.builder import targets
from trtparity._host.engines import programs
from trtparity._host.loading import upstream
from trtparity._host.patches.devices import showing_a_gpu
from trtparity._host.releases import versions
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Report
from trtparity.shipping import archive
from trtparity.shipping.programs import write
from trtparity.storage.atomic import replacing

WIDTH = 4096
"""Each layer adds 32 MiB to the engine."""


@contextmanager
def one_engine(layers: int) -> Iterator[Compiled]:
    """The compile inside a `save`, with no check."""
    model = torch.nn.Sequential()
    for _ in range(layers):
        model.extend([torch.nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.float16), torch.nn.ReLU()])
    args, compiled = (torch.ones(2, WIDTH, dtype=torch.float16),), Compiled()
    compiled.keep_engines = True
    with targets.building_for("8.6"), trtparity.enabled():
        compiled.compile(torch.export.export(model, args), args, {"min_block_size": 1})
        (partition,) = compiled.partitions
        if partition.error:
            raise partition.error
        yield compiled


def write_ours(compiled: Compiled, path: Path) -> None:
    with replacing(path) as file:
        if obstacle := write(file, compiled, Report("reference", versions=versions(), gpu="8.6")):
            raise RuntimeError(obstacle)


def read_ours(path: Path) -> bytes:
    """All of `load` up to the GPU."""
    with archive.reading(path) as saved:
        module = programs.as_module(saved.program(), saved.note, saved.engine, gpu=0)
    return module._run_on_acc_0.serialized_engine


def write_stock(compiled: Compiled, path: Path) -> None:
    """Torch-TensorRT's way to save an engine that it has not loaded."""
    (partition,) = compiled.partitions
    with showing_a_gpu((8, 6)), ExitStack() as stack:
        stack.callback(setattr, compiled.module, partition.name, partition)
        setattr(compiled.module, partition.name, partition.as_runtime_module())
        export = upstream("dynamo._exporter:export")
        torch.export.save(export(compiled.module, cross_compile_module=True, use_legacy_exporter=True), path)


def read_stock(path: Path) -> bytes:
    (node,) = programs.engines_of(torch.export.load(path).graph)
    return base64.b64decode(node.args[1 + upstream("dynamo.runtime._serialized_engine_layout:ENGINE_IDX")])


def round_trip(
    compiled: Compiled, write: Callable[[Compiled, Path], None], read: Callable[[Path], bytes]
) -> list[Any]:
    """Raises unless the engine that is read is the one that was built."""
    (partition,), start = compiled.partitions, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        with cost() as writing:
            write(compiled, path := Path(folder, "model.pt2"))
        with cost() as reading:
            engine = read(path)
        sizes, seconds = (
            (path.stat().st_size, writing.peak_bytes, reading.peak_bytes),
            time.process_time() - start,
        )
    if hashlib.sha256(engine).digest() != hashlib.sha256(partition.engine).digest():
        raise RuntimeError("the file holds another engine than the one that was built")
    shares = (f"{each / partition.engine_bytes:.2f}" for each in sizes)
    return [f"{partition.engine_bytes / 1e6:.0f}", *shares, f"{seconds:.1f}"]


def writing_and_reading(layers: int = 4) -> Iterator[list[Any]]:
    with step("writing and reading"), one_engine(layers) as compiled:
        yield ["trtparity", *round_trip(compiled, write_ours, read_ours)]
        yield ["stock", *round_trip(compiled, write_stock, read_stock)]


def largest_engine(layers: int = 66) -> list[Any]:
    """Stock is not tried: at the share that `writing_and_reading` shows, it would need some 40 GB."""
    with step("an engine above 2 GiB"), one_engine(layers) as compiled:
        if compiled.partitions[0].engine_bytes <= 2**31:
            raise RuntimeError("the engine is not above 2 GiB")
        return ["trtparity", *round_trip(compiled, write_ours, read_ours)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    only_large = parser.parse_args().large
    quiet()
    print(hardware())
    rows = [] if only_large else list(writing_and_reading())
    print_table(
        "A .pt2 with one engine; the file and the extra memory are in sizes of the engine",
        ["Saved by", "Engine MB", "File", "Writing", "Reading", "CPU s"],
        [*rows, largest_engine()],
    )
