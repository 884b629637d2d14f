"""Accuracy and cost of `ptq.quantize`: `python -m benchmarks.calibration`.

Accuracy is beside ModelOpt's and torchao's defaults. Everything runs eagerly on the CPU, on the same data.
Calibration and test inputs are disjoint.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

import trtparity
from benchmarks.data import photo_crops, sentences
from benchmarks.measure import hardware, print_table, quiet, step
from trtparity import ptq

Batch = tuple[torch.Tensor, ...]
FORMATS = ("int8", "fp8")
DEPTHS = (25, 250)
METHODS = {
    "max": {"method": "max"},
    "percentile": {"method": "percentile"},
    "mse": {"method": "mse"},
    "distribution, same": {"method": "distribution", "scenario": "same"},
    "distribution, p3": {"method": "distribution", "scenario": "p3"},
}


@dataclass
class Task:
    model: nn.Module
    calibration: list[Batch]
    test: list[Batch]
    labels: torch.Tensor | None = None

    @cached_property
    def histograms(self) -> ptq.Histograms:
        return ptq.calibrate(self.model, self.calibration)


class Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.classifier(input_ids=input_ids, attention_mask=attention_mask).logits


def batched(size: int, *tensors: torch.Tensor) -> list[Batch]:
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def resnet18() -> Task:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return Task(model, batched(8, photo_crops(64)), batched(8, photo_crops(96, split="test")))


def distilbert() -> Task:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(texts: list[str]) -> list[Batch]:
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=24, return_tensors="pt")
        return batched(32, tokens["input_ids"], tokens["attention_mask"])

    model = Logits(AutoModelForSequenceClassification.from_pretrained(name)).eval()
    return Task(model, encoded(sentences(128)), encoded(sentences(256, split="test")))


def digits() -> Task:
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    train, test = torch.randperm(len(labels)).tensor_split([-800])
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for rows in train.split(50) * 15:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return Task(model.eval(), batched(100, images[train[:500]]), batched(100, images[test]), labels[test])


TASKS = {"ResNet-18": resnet18, "DistilBERT": distilbert, "Digits CNN": digits}


def modelopt_default(task: Task, format: str) -> nn.Module:
    import modelopt.torch.quantization as mtq

    config = mtq.INT8_DEFAULT_CFG if format == "int8" else mtq.FP8_DEFAULT_CFG
    return mtq.quantize(copy.deepcopy(task.model), config, lambda model: logits(model, task.calibration))


def torchao_default(task: Task) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    # The others leave products of two activations in float.
    quantizer.set_function_type_qconfig(torch.matmul, None)
    module = torch.export.export(copy.deepcopy(task.model), task.calibration[0]).module()
    prepared = prepare_pt2e(module, quantizer)
    logits(prepared, task.calibration)
    return convert_pt2e(prepared)


@torch.no_grad()
def logits(model: Callable[..., torch.Tensor], batches: list[Batch]) -> torch.Tensor:
    return torch.cat([model(*batch) for batch in batches])


def scorer(task: Task) -> Callable[[nn.Module], str]:
    expected = logits(task.model, task.test)

    def score(model: nn.Module) -> str:
        actual = logits(model, task.test)
        if task.labels is not None:
            return f"{(actual.argmax(1) == task.labels).float().mean():.2%}"
        decibels = 10 * torch.log10(expected.square().sum() / (actual - expected).square().sum())
        return f"{decibels:.1f} dB, {(actual.argmax(1) == expected.argmax(1)).float().mean():.1%}"

    return score


def library_rows(task: Task) -> Iterator[list[str]]:
    score = scorer(task)
    measure = "SNR, agreement" if task.labels is None else f"Accuracy (float: {score(task.model)})"
    for format in FORMATS:
        ours = score(ptq.quantize(task.model, task.histograms, format=format).module())
        torchao = score(torchao_default(task)) if format == "int8" else "-"
        yield [measure, format.upper(), ours, score(modelopt_default(task, format)), torchao]


def method_rows(task: Task) -> Iterator[list[str]]:
    score = scorer(task)
    for format in FORMATS:
        cells = [
            score(ptq.quantize(task.model, task.histograms, format=format, **options).module())
            if format == "fp8" or options["method"] != "distribution"
            else "-"
            for options in METHODS.values()
        ]
        yield [format.upper(), *cells]


def engine_rows(task: Task) -> Iterator[list[str]]:
    args = tuple(tensor[:1] for tensor in task.test[0])
    source = torch.export.export(task.model, args)
    histograms = ptq.calibrate(task.model, task.calibration[:2])
    float_bytes = trtparity.check(source, args).engine_bytes
    for format in FORMATS:
        report = trtparity.check(ptq.quantize(source, histograms, format=format), args)
        size = f"{report.engine_bytes / 1e6:.2f} MB", f"{report.engine_bytes / float_bytes:.3f}"
        yield [format.upper(), str(report.engines), "yes" if report.ok else "no", *size]


class BetweenQDQ(nn.Linear):
    """A float layer with a quantized input, as `complete_groups` finds them."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        scale = torch.full((1, 1), 2.0**-5)
        return super().forward(trtparity.dequantize(trtparity.quantize(input, scale), scale))


def cpu_seconds(call: Callable[[], object]) -> float:
    """CPU time, so that other processes on the machine count as little as possible."""
    gc.collect()
    start = time.process_time()
    call()
    return time.process_time() - start


def calls_at_depth(depth: int) -> dict[str, Callable[[], object]]:
    def stack(block: Callable[[], list[nn.Module]]) -> nn.Module:
        return nn.Sequential(*(module for _ in range(depth) for module in block())).eval()

    torch.manual_seed(0)
    rows, images = torch.randn(32, 16).split(8), torch.randn(32, 8, 8, 8).split(8)
    linear = stack(lambda: [nn.Linear(16, 16), nn.ReLU()])
    convolutions = stack(lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()])
    groups = torch.export.export(stack(lambda: [BetweenQDQ(16, 16), nn.ReLU()]), rows[:1])
    return {
        "`quantize`, linear layers": partial(ptq.quantize, linear, rows),
        "`quantize`, convolutions with batch norm": partial(ptq.quantize, convolutions, images),
        "`calibrate`, linear layers": partial(ptq.calibrate, linear, rows),
        "`complete_groups`, linear layers": partial(ptq.complete_groups, groups),
    }


def depth_rows() -> Iterator[list[str]]:
    shallow, deep = map(calls_at_depth, DEPTHS)
    for name in shallow:
        runs = [(cpu_seconds(shallow[name]), cpu_seconds(deep[name])) for _ in range(3)]
        short, long = map(min, zip(*runs, strict=True))
        yield [name, f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.1f}"]


TABLES = {
    "libraries": (library_rows, ["Measure", "Format", "trtparity", "ModelOpt", "torchao"]),
    "methods": (method_rows, ["Format", *METHODS]),
    "engines": (engine_rows, ["Format", "Engines", "Parity", "Size", "Of float"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=[*TABLES, "depth"], action="append", help="print only this table")
    parser.add_argument("--model", choices=TASKS, action="append", help="run only this model")
    options = parser.parse_args()
    quiet()

    tables = options.table or ["depth", *TABLES]
    if "depth" in tables:
        with step("Calibration: depth"):
            cells = list(depth_rows())
        header = ["Call", *(f"{depth} layers" for depth in DEPTHS), "Ratio"]
        print_table(f"Calibration: CPU time by depth ({hardware()})", header, cells)
    tables = [table for table in tables if table in TABLES]
    tasks = {name: TASKS[name]() for name in options.model or TASKS} if tables else {}
    for table in tables:
        rows, header = TABLES[table]
        with step(f"Calibration: {table}"), contextlib.redirect_stdout(sys.stderr):  # ModelOpt prints
            cells = [[name, *row] for name, task in tasks.items() for row in rows(task)]
        print_table(f"Calibration: {table} ({hardware()})", ["Model", *header], cells)


if __name__ == "__main__":
    main()
