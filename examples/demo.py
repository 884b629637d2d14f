"""What stock Torch-TensorRT gets wrong, cannot build or leaves in floats, beside trtparity. Needs no GPU."""

from __future__ import annotations

import argparse
import copy
import os
import subprocess
import sys
import textwrap
from collections import Counter
from typing import Any

import torch

import trtparity
from benchmarks import models
from benchmarks.measure import Compile, compile_program, hardware, print_table, quiet, step

HEADER = ["", "stock", "trtparity"]


class RunningSum(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)


def verdict(report: trtparity.Report) -> str:
    if report.failures or not report.engines:
        return "fails" if report.failures else "no engine to check"
    return f"{'yes' if report.ok else 'NO'} (error {report.runs[0].error:.1e})"


def both(label: str, program: Any, args: Any, **settings: Any) -> list[trtparity.Report]:
    reports = []
    for name in HEADER[1:]:
        with step(f"{label}: building and checking with {name}"):
            reports.append(trtparity.check(program, args, stock=name == "stock", **settings))
    return reports


def cumsum() -> bool:
    args = (torch.tensor([16777216, 1, 1, 1, 1, 1], dtype=torch.int32),)
    program = models.export(RunningSum(), args)
    compiles = [compile_program(program, args, plugin=plugin, min_block_size=1) for plugin in (False, True)]
    last, wanted = [int(each.module(*args)[-1]) for each in compiles], int(args[0].cumsum(0)[-1])
    print_table(
        f"cumsum of int32 {args[0].tolist()}; eager ends at {wanted}", HEADER, [["last value", *last]]
    )
    return last[1] == wanted


def roberta() -> bool:
    name = "FacebookAI/roberta-base"
    with step("RoBERTa: loading and exporting"):
        args = models.tokens(name, "test")
        program = models.export(models.text_model(name), args)
    reports = both("RoBERTa", program, args)
    scans = [next(node for node in report.nodes if "cumsum" in node.op) for report in reports]
    rows = [
        ["engines", *(report.engines for report in reports)],
        ["matches eager", *map(verdict, reports)],
        [
            "its position ids",
            *(
                "cumulative layer"
                if "CUMULATIVE" in each.layers
                else "loop"
                if "LOOP_OUTPUT" in each.layers
                else "?"
                for each in scans
            ),
        ],
    ]
    print_table(f"{name} on padded sentences", HEADER, rows)
    return reports[1].ok and reports[1].engines == 1


def kernel_types(report: trtparity.Report) -> str:
    """What the kernels of the linear layers read, the most frequent first."""
    counts = Counter(
        " x ".join(layer.reads) or "unknown" for layer in report.layers if len(layer.operands) == 2
    )
    return (
        ", ".join(f"{count} of {types}" for types, count in counts.most_common()) if report.engines else "-"
    )


def moved(report: trtparity.Report, floats: Compile) -> str:
    if not report.bytes_moved:
        return "-"
    return f"{report.bytes_moved / 1e6:.0f} MB, {report.bytes_moved / floats.bytes_moved:.2f} of float"


def smollm() -> bool:
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    from examples.language_model import CONFIGS, NAME, Logits, prompt

    with step("SmolLM2: loading, and building the float engine"):
        model, args = Logits().eval(), (prompt(),)
        floats = compile_program(models.export(model, args), args, plugin=False)
    affine, ok = IntxWeightOnlyConfig(torch.int4, PerGroup(64), MappingType.ASYMMETRIC), True
    for label, config in {"INT8": CONFIGS["INT8"], "INT4 with zero points": affine}.items():
        with step(f"SmolLM2: quantizing to {label} and exporting"):
            quantize_(quantized := copy.deepcopy(model), config)
            program = models.export(quantized, args)
        reports = both(f"SmolLM2 in {label}", program, args)
        rows = [
            ["engines", len(floats.partitions), *(report.engines for report in reports)],
            ["matches eager", "", *map(verdict, reports)],
            ["matmul kernels read", "", *map(kernel_types, reports)],
            [
                "moved in a call",
                f"{floats.bytes_moved / 1e6:.0f} MB",
                *(moved(each, floats) for each in reports),
            ],
        ]
        title = f"{NAME} in {label}; the builder's plan, not a measured time"
        print_table(title, ["", "bf16, stock", *HEADER[1:]], rows)
        ok &= reports[1].ok and reports[1].engines == 1
    return ok


def resnet() -> bool:
    with step("ResNet-18: loading, calibrating on photos and exporting"):
        model, (args,) = models.resnet18(), models.photos("test", 1)
        program = models.with_pt2e(
            model, models.x86_quantizer(symmetric=True), models.photos("calibration", 12)
        )
    with step("ResNet-18: building the float engine"):
        floats = compile_program(models.export(model, args), args, plugin=False)
    reports = both("ResNet-18", program, args)
    kinds = [
        sorted({layer.quantization for layer in report.layers if "conv" in layer.op}) for report in reports
    ]
    rows = [
        ["engines", *(report.engines for report in reports)],
        ["matches eager", *map(verdict, reports)],
        [
            "size against float",
            *(f"{r.engine_bytes / floats.engine_bytes:.3f}" if r.engines else "-" for r in reports),
        ],
        ["moved in a call", *(moved(each, floats) for each in reports)],
        [
            "INT8 convolutions",
            *(", ".join(kind) if r.engines else "-" for kind, r in zip(kinds, reports, strict=True)),
        ],
    ]
    version = list(reports[1].versions.items())[-1]
    print_table(f"timm/resnet18.a1_in1k in symmetric INT8, on {' '.join(version)}", HEADER, rows)
    for warning in reports[1].warnings:
        print(f"\n{textwrap.fill(warning, 110)}")
    return reports[1].ok and reports[1].engines == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rtx17", metavar="FOLDER", help="a second TensorRT-RTX, to show ResNet-18 on as well"
    )
    parser.add_argument("--only-resnet", action="store_true")
    options = parser.parse_args()
    with step("Importing Torch-TensorRT"):
        quiet()
    ok = all([part() for part in ([resnet] if options.only_resnet else [cumsum, roberta, smollm, resnet])])  # noqa: C419
    if options.rtx17:
        command = [sys.executable, "-m", "examples.demo", "--only-resnet"]
        ok &= subprocess.run(command, env={**os.environ, "PYTHONPATH": options.rtx17}).returncode == 0
    if not options.only_resnet:
        runner = (
            "The engines ran on the GPU" if torch.cuda.is_available() else "The evaluator ran each network"
        )
        print(f"\nThe real builder built every engine. {runner}.\n{hardware()}")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
