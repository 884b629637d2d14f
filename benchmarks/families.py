"""Compiles each architecture with static and with dynamic shapes, beside stock, and compares it with eager.

`check` then judges it with each way of writing a dynamic axis.
Each result is stored as it comes, so a second run computes only what is missing or outdated.
"""

from __future__ import annotations

import argparse
import functools
import gc
import hashlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

# Each compile runs in a fork, which CUDA does not survive. The values come from the evaluator.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import transformers
from torch.export import Dim, ExportedProgram

import trtparity
from benchmarks.architectures import ARCHITECTURES, Architecture, Inputs
from benchmarks.measure import hardware, print_table, quiet
from trtparity._host.loading import host
from trtparity._host.releases import versions
from trtparity.graph.sizes import size_range
from trtparity.storage.atomic import replacing
from trtparity.testing import without_gpu

SETTINGS, SIDES = ("static", "dynamic"), ("stock", "trtparity")
HINTS = {"named": None, "Dim.DYNAMIC": Dim.DYNAMIC, "Dim.AUTO": Dim.AUTO}
TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 2e-2
"""Of the largest output. A quantized model gets more, since one code may flip at a tie."""
CPU_SECONDS = 450
RESULTS = Path(".families")

Result = dict[str, Any]


def path_of(name: str, setting: str, side: str) -> Path:
    return RESULTS / f"{name} {setting} {side}.json"


def stamp(side: str) -> str:
    """What a stored result depends on."""
    sources = sorted(Path(trtparity.__file__).parent.rglob("*.py")) if side != "stock" else []
    stack = {**versions(), "trtparity": "", "transformers": transformers.__version__}
    return hashlib.sha256(repr([stack, *(each.read_bytes() for each in sources)]).encode()).hexdigest()


def stored(name: str, setting: str, side: str) -> Result:
    path = path_of(name, setting, side)
    return json.loads(path.read_text()) if path.exists() else {}


def store(name: str, setting: str, side: str, result: Result) -> None:
    print(f"{name}, {setting}, {side}: {result}", file=sys.stderr, flush=True)
    with replacing(path_of(name, setting, side)) as file:
        file.write(json.dumps({**result, "stamp": stamp(side)}).encode())


def in_a_fork(work: Callable[[], None], seconds: int) -> str | None:
    """How the process ended, unless it returned."""

    def limited() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        work()

    gc.freeze()  # Torch-TensorRT collects garbage in each compile
    process = multiprocessing.get_context("fork").Process(target=limited)
    process.start()
    process.join(10 * seconds)
    is_hung = process.exitcode in (None, -signal.SIGXCPU)
    process.kill()
    return "hangs" if is_hung else "aborts" if process.exitcode else None


def ranges(architecture: Architecture, program: ExportedProgram) -> list[tuple[int, int]]:
    """Those of the batch size and the length that export has left."""
    length = architecture.lengths[1]
    name = program.graph_signature.user_inputs[0]
    (shape,) = (node.meta["val"].shape for node in program.graph.nodes if node.name == name)
    declared = {
        str(size): (int(each.lower), int(each.upper)) for size, each in program.range_constraints.items()
    }
    sizes = [shape[0], next((size for size in shape[1:] if not isinstance(size, int)), length)]
    return [declared.get(str(size)) or size_range(size) for size in sizes]


def samples(architecture: Architecture, program: ExportedProgram) -> list[Inputs]:
    """At the example's size, and at a smaller and a larger one that the program's own guards allow."""
    length, guarded = architecture.lengths[1], program.module()
    (fewest, most), (shortest, longest) = ranges(architecture, program)
    torch.manual_seed(1)
    found = {(2, length): architecture.inputs(2, length)}
    smaller = range(max(shortest, length - 5), length + 1)
    larger = range(min(longest, 2 * length + 9), length - 1, -1)
    for batch, lengths in ((fewest, smaller), (min(most, 3), larger)):
        for size in ((batch, each) for each in lengths):
            with suppress(AssertionError, RuntimeError):
                guarded(inputs := found.get(size) or architecture.inputs(*size))
                found[size] = inputs
                break
    return list(found.values())


def judge(
    architecture: Architecture,
    model: torch.nn.Module,
    program: ExportedProgram,
    inputs: list[Inputs],
    side: str,
) -> Result:
    start = time.process_time()
    try:
        with trtparity.enabled() if side == "trtparity" else nullcontext(), without_gpu() as engines:
            module = host().dynamo.compile(program, arg_inputs=[inputs[0]])
        pairs = [(module(each), model(each)) for each in inputs]
        errors = torch.stack([(got - wanted).abs().max() / wanted.abs().max() for got, wanted in pairs])
    except Exception as error:
        return {"outcome": "crashes", "cause": f"{type(error).__name__}: {error}"[:600]}
    parts = [each for name, each in module.named_children() if name.startswith("_run_on_gpu")]
    nodes = [node for part in parts or [module] * (not engines) for node in part.graph.nodes]
    in_pytorch = Counter(str(node.target) for node in nodes if node.op == "call_function")
    is_right = errors.max() <= (QUANTIZED_TOLERANCE if architecture.quantize else TOLERANCE)
    is_whole = len(engines) == 1 and not in_pytorch
    return {
        "outcome": "wrong" if not is_right else "one engine" if is_whole else "splits",
        "engines": len(engines),
        "in_pytorch": dict(in_pytorch),
        "error": float(errors.max()),
        "shapes": [list(next(iter(each.values())).shape) for each in inputs],
        "seconds": round(time.process_time() - start, 1),
    }


def measure(name: str, setting: str, sides: list[str]) -> None:
    """Exports once. Each side compiles in a fork of its own, which takes an abort or a hang with it."""
    architecture = ARCHITECTURES[name]
    model, program = architecture.export(dynamic=setting == "dynamic")
    inputs = samples(architecture, program)
    for side in sides:

        def work(side: str = side) -> None:
            store(name, setting, side, judge(architecture, model, program, inputs, side))

        if ending := in_a_fork(work, CPU_SECONDS):
            store(name, setting, side, {"outcome": ending})


def checked(name: str, setting: str) -> None:
    architecture = ARCHITECTURES[name]
    model, example = architecture.model(), architecture.inputs(2, architecture.lengths[1])
    shapes = architecture.dynamic_shapes(named=not architecture.is_guarded, hint=HINTS[setting])
    model = architecture.quantize(model, example, shapes) if architecture.quantize else model
    report = trtparity.check(model, (example,), dynamic_shapes=shapes)
    outcome = "passes" if report.ok else "fails"
    if report.failures and "torch.export raised" in report.failures[0].message:
        outcome = "does not export"
    details = {"sizes": len(report.runs), "notes": report.notes} if report.ok else {"cause": str(report)}
    store(name, setting, "check", {"outcome": outcome, **details})


def cell(result: Result) -> str:
    outcome = result.get("outcome", "not run")
    return f"{result['engines']} and PyTorch" if outcome == "splits" else outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="architectures; default: all")
    parser.add_argument("--setting", choices=[*SETTINGS, *HINTS], help="default: all")
    parser.add_argument("--side", choices=SIDES, help="default: both")
    options = parser.parse_args()
    if unknown := set(options.only) - set(ARCHITECTURES):
        parser.error(f"no architecture {', '.join(sorted(unknown))}; choose from {'; '.join(ARCHITECTURES)}")
    names = options.only or list(ARCHITECTURES)
    settings, hints = (
        [each for each in known if options.setting in (None, each)] for known in (SETTINGS, HINTS)
    )
    hints = [] if options.side == "stock" else hints
    sides = [options.side] if options.side else SIDES
    quiet()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    RESULTS.mkdir(exist_ok=True)
    for name in names:
        for setting in settings:
            due = [side for side in sides if stored(name, setting, side).get("stamp") != stamp(side)]
            if due and in_a_fork(lambda: measure(name, setting, due), 3 * CPU_SECONDS):  # noqa: B023
                for side in due:
                    path_of(name, setting, side).unlink(missing_ok=True)
        for hint in (each for each in hints if stored(name, each, "check").get("stamp") != stamp("check")):
            if ending := in_a_fork(functools.partial(checked, name, hint), 2 * CPU_SECONDS):
                store(name, hint, "check", {"outcome": ending})

    columns = [
        *((setting, side) for setting in settings for side in sides),
        *((each, "check") for each in hints),
    ]
    rows = [[name, *(cell(stored(name, *each)) for each in columns)] for name in names]
    by_column = list(zip(*rows, strict=True))[1:]
    totals = [
        "One engine, or passes",
        *(each.count("one engine") + each.count("passes") for each in by_column),
    ]
    header = ["Architecture", *(f"{setting[0].upper()}{setting[1:]}, {side}" for setting, side in columns)]
    print_table(f"Whole models ({hardware()})", header, [*rows, totals])
    ours = (stored(name, *each).get("outcome") for name in names for each in columns if each[1] != "stock")
    return int(not set(ours) <= {"one engine", "splits", "passes", "does not export"})


if __name__ == "__main__":
    sys.exit(main())
