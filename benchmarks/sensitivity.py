"""`ptq.sensitivity` beside leaving each layer out in turn, and the size of quantized embedding tables.

Run it as `python -m benchmarks.sensitivity`. The ranking sees only the calibration inputs. The search that
it is held to sees the test inputs, on which both are scored.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Iterator, Sequence

import torch

import trtparity
from benchmarks import models
from benchmarks.calibration import TASKS, Task, logits
from benchmarks.measure import hardware, print_table, quiet, step
from trtparity import ptq

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORST = 3


def decibels(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


def ranking_row(task: Task, batches: int) -> list[str]:
    calibration, test = task.calibration[:batches], task.test[:batches]
    start = time.process_time()
    rows = ptq.sensitivity(task.model, calibration)
    ranking_seconds = time.process_time() - start

    program = torch.export.export(task.model, calibration[0])
    histograms, expected = ptq.calibrate(program, calibration), logits(task.model, test)

    def snr(exclude: Sequence[str]) -> float:
        return decibels(logits(ptq.quantize(program, histograms, exclude=exclude).module(), test), expected)

    start = time.process_time()
    without = {row.module: snr([row.module]) for row in rows}
    search_seconds = time.process_time() - start
    ours, best = [row.module for row in rows[:WORST]], sorted(without, key=without.__getitem__)[::-1][:WORST]
    base = snr([])
    gain, best_gain = snr(ours) - base, snr(best) - base
    return [
        f"{base:.1f} dB",
        f"{', '.join(ours)}: +{gain:.2f} dB, {ranking_seconds:.0f} s",
        f"{', '.join(best)}: +{best_gain:.2f} dB, {search_seconds:.0f} s",
        f"{gain / best_gain:.0%}",
    ]


def embedding_rows() -> Iterator[list[str]]:
    model, args = models.text_model(MINILM), models.tokens(MINILM, "test")
    program = models.export(model, args)
    histograms = ptq.calibrate(program, [models.tokens(MINILM, "calibration", count=32)])
    expected = logits(model, [args])
    for label, variant in {
        "fp16": models.export(copy.deepcopy(model).half(), args),
        "INT8": ptq.quantize(program, histograms),
        "INT8, embeddings=True": ptq.quantize(program, histograms, embeddings=True),
    }.items():
        report, snr = trtparity.check(variant, args), decibels(logits(variant.module(), [args]), expected)
        parity = "yes" if report.ok else "no"
        yield [label, str(report.engines), parity, f"{report.engine_bytes / 1e6:.1f} MB", f"{snr:.1f} dB"]


def main() -> None:
    names = ["ResNet-18", "DistilBERT", "MiniLM"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=names, action="append", help="run only this model")
    parser.add_argument("--batches", type=int, default=2, help="for calibration, and as many for the test")
    options = parser.parse_args()
    quiet()
    rows = []
    for name in (each for each in options.model or names if each in TASKS):
        with step(f"Sensitivity: {name}"):
            rows.append([name, *ranking_row(TASKS[name](), options.batches)])
    if rows:
        header = ["Model", "INT8", "Ranked worst", "Best to leave out", "Share"]
        print_table(f"The SNR that {WORST} layers in float give back ({hardware()})", header, rows)
    if "MiniLM" in (options.model or names):
        with step("Embeddings: MiniLM"):
            rows = list(embedding_rows())
        print_table("MiniLM", ["Weights", "Engines", "Parity", "Size", "SNR"], rows)


if __name__ == "__main__":
    main()
