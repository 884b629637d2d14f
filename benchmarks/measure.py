"""Measures one compile, with the plugin on or off, and prints tables."""

from __future__ import annotations

import ctypes
import functools
import gc
import logging
import math
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

import trtparity
from trtparity._host.builder.layers import layer_type
from trtparity._host.engines import offline
from trtparity._host.loading import host
from trtparity._host.patching import replaced
from trtparity._host.releases import versions
from trtparity.checking.explain.kernels import kernels_of
from trtparity.graph.copying import copy_program
from trtparity.graph.marks import WEIGHT
from trtparity.report import Kernel
from trtparity.testing import without_gpu

COMPILERS: dict[str, dict[str, Any]] = {
    "stock": {"plugin": False},
    "trtparity": {"plugin": True},
    "trtparity, size": {"plugin": True, "prefer": "size"},
}
PLAN_COLUMNS = ["Kernels", "Moved MB", "Activation MB"]
COLUMNS = [
    "Engines",
    "Engine MB",
    *PLAN_COLUMNS,
    "Compile s",
    "Peak memory MB",
    *(["Latency ms"] * torch.cuda.is_available()),
]


def quiet() -> None:
    """Imports Torch-TensorRT, and silences the warnings that it and its neighbours print."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with redirect_stderr(StringIO()):
        host()


def hardware() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no CUDA device, so no latency"
    stack = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"{stack}; {platform.machine()}, {torch.get_num_threads()} thread(s); {device}"


@contextmanager
def step(label: str) -> Iterator[None]:
    """Shows progress on stderr, so that the tables on stdout stay clean."""
    print(f"{label} ...", end="", file=sys.stderr, flush=True)
    start = time.perf_counter()
    yield
    print(f" {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


@dataclass
class Cost:
    seconds: float = 0.0
    peak_bytes: int = 0
    """How far resident memory rose above where it began."""


def _meter() -> Callable[[], Cost]:
    """Starts measuring, and returns a function that reads the cost so far."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    resident, start = status_bytes("VmRSS"), time.perf_counter()
    return lambda: Cost(time.perf_counter() - start, status_bytes("VmHWM") - resident)


@contextmanager
def cost() -> Iterator[Cost]:
    result, so_far = Cost(), _meter()
    yield result
    vars(result).update(vars(so_far()))


def latency(function: Callable[..., Any], args: Sequence[Any], warm_up: int = 20, runs: int = 100) -> str:
    """The median in milliseconds between CUDA events, with the 10th and 90th percentile."""
    args = [each.cuda() if isinstance(each, torch.Tensor) else each for each in args]
    times = []
    with torch.no_grad():
        for _ in range(warm_up + runs):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            function(*args)
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    deciles = statistics.quantiles(times[warm_up:], n=10)
    return f"{deciles[4]:.3f} ({deciles[0]:.3f} to {deciles[8]:.3f})"


def on_cuda(program: ExportedProgram) -> ExportedProgram:
    return move_to_device_pass(copy_program(program), "cuda")


@dataclass
class Compile:
    partitions: list[Any]
    """Those that the builder accepted."""
    module: Any
    cost: Cost
    conversion: Cost
    """Until the builder starts on the first network."""
    failed: bool
    latency: str = "-"

    @property
    def engine_bytes(self) -> int:
        return sum(each.engine_bytes for each in self.partitions)

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [] if self.failed else [kernel for each in self.partitions for kernel in kernels_of(each)]

    @property
    def bytes_moved(self) -> int:
        return sum(each.bytes_moved or 0 for each in self.kernels)

    def moved_beside(self, floats: Compile) -> str:
        """Only for one engine: the plan says nothing of what runs in PyTorch between several."""
        return f"{self.bytes_moved / floats.bytes_moved:.2f}" if self.kernels and self.is_whole else "-"

    @property
    def is_whole(self) -> bool:
        in_pytorch = [name for name, _ in self.module.named_children() if name.startswith("_run_on_gpu")]
        return len(self.partitions) == 1 and not in_pytorch

    @property
    def stores_floats(self) -> bool:
        weights = (node.meta.get(WEIGHT) for each in self.partitions for node in each.layers)
        return any(each.handling == "floats" for each in weights if each)

    def plan_cells(self) -> list[str]:
        """One for each of `PLAN_COLUMNS`."""
        if not self.kernels:
            return ["-"] * len(PLAN_COLUMNS)
        activations = sum(each.plan.activation_bytes or 0 for each in self.partitions if each.plan)
        return [str(len(self.kernels)), f"{self.bytes_moved / 1e6:.2f}", f"{activations / 1e6:.1f}"]

    def floor_bytes(self) -> int:
        """What the networks would move if they touched each constant, input and output once, and no more."""
        tensors = [
            tensor
            for network in (each.network for each in self.partitions)
            for tensor in (
                *(layer.get_output(0) for layer in network if layer_type(layer) == "CONSTANT"),
                *map(network.get_input, range(network.num_inputs)),
                *map(network.get_output, range(network.num_outputs)),
            )
        ]
        return int(sum(math.prod(each.shape) * (each.dtype.itemsize or 1) for each in tensors))

    def cells(self) -> list[str]:
        """One for each of `COLUMNS`."""
        engines = (
            ["fails", "-"] if self.failed else [str(len(self.partitions)), f"{self.engine_bytes / 1e6:.2f}"]
        )
        costs = [f"{self.cost.seconds:.1f}", f"{self.cost.peak_bytes / 1e6:.0f}"]
        return [*engines, *self.plan_cells(), *costs, self.latency][: len(COLUMNS)]


def compile_program(
    program: ExportedProgram, args: Sequence[Any], *, plugin: bool, prefer: str = "auto", **settings: Any
) -> Compile:
    """Through the real builder. With a CUDA device, the engines are also loaded and timed."""
    module, own, build, readings = None, copy_program(program), offline.build, []

    def read_and_build(*arguments: Any) -> Any:
        readings.append(so_far())
        return build(*arguments)

    with trtparity.enabled(prefer=prefer) if plugin else nullcontext():
        with without_gpu(keep_going=True) as partitions, replaced(offline, "build", read_and_build):
            so_far = _meter()
            try:
                module = host().dynamo.compile(own, arg_inputs=list(args), **settings)
            except Exception:
                if plugin:
                    raise
            readings.append(so_far())
        built = [each for each in partitions if each.error is None]
        failed = module is None or len(built) < len(partitions)
        result = Compile(built, module, readings[-1], readings[0], failed)
        if torch.cuda.is_available() and not result.failed:
            result.latency = latency(
                host().dynamo.compile(on_cuda(program), arg_inputs=list(args), **settings), args
            )
    return result


def compile_each_way(program: ExportedProgram, args: Sequence[Any]) -> dict[str, Compile]:
    """Stock and trtparity; and preferring size, where the default stores a weight as floats."""
    built: dict[str, Compile] = {}
    for label, how in COMPILERS.items():
        if "prefer" not in how or built["trtparity"].stores_floats:
            built[label] = compile_program(program, args, **how)
    return built


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, aligned for a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    sys.stdout.flush()
