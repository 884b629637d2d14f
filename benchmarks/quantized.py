"""Whole models, stock beside trtparity, with default compile settings."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

import trtparity
from benchmarks import models
from benchmarks.data import photo_crops
from benchmarks.measure import (
    COLUMNS,
    COMPILERS,
    compile_each_way,
    compile_program,
    hardware,
    latency,
    on_cuda,
    print_table,
    quiet,
    step,
)

NARROW = ("INT8", "FP8", "INT4", "FP4")


class Family(NamedTuple):
    name: str
    model: torch.nn.Module
    args: models.Args
    variants: dict[str, Callable[[], ExportedProgram]]


def roberta() -> Family:
    name = "FacebookAI/roberta-base"
    return Family("RoBERTa", models.text_model(name), models.tokens(name, "test"), {})


def resnet() -> Family:
    model, calibration = models.resnet18(), models.photos("calibration", 12)
    variants = {
        label: functools.partial(
            models.with_pt2e, model, models.x86_quantizer(symmetric=symmetric), calibration
        )
        for label, symmetric in (("PT2E symmetric", True), ("PT2E affine", False))
    }
    return Family("ResNet-18", model, models.photos("test", 1)[0], variants)


def mobilenet() -> Family:
    model, (args,), batches = models.mobilenet_v2(), models.photos("test", 1), photo_crops(12).split(4)
    variants = {
        label: functools.partial(models.with_qat, model, batches, fused=fused, args=args)
        for label, fused in (("QAT fused", True), ("QAT plain", False))
    }
    return Family("MobileNetV2", model, args, variants)


def distilbert() -> Family:
    model = models.text_model(models.DISTILBERT, "AutoModelForSequenceClassification")
    ids, masks = models.tokens(models.DISTILBERT, "calibration", 8)
    calibration = list(zip(ids.split(2), masks.split(2), strict=True))
    variants = {
        "PT2E dynamic": functools.partial(
            models.with_pt2e, model, models.x86_quantizer(dynamic=True), calibration
        ),
        "ModelOpt INT8": functools.partial(models.with_modelopt, model, "INT8_DEFAULT_CFG", calibration),
        "ModelOpt FP8": functools.partial(models.with_modelopt, model, "FP8_DEFAULT_CFG", calibration),
    }
    return Family("DistilBERT", model, models.tokens(models.DISTILBERT, "test"), variants)


def calibrated(name: str, model: torch.nn.Module, args: models.Args, formats: list[str]) -> Family:
    variants = {
        f"ptq {each.upper()}": functools.partial(
            trtparity.ptq.quantize, model, [args], format=each, method="max"
        )
        for each in formats
    }
    return Family(name, model, args, variants)


def resnet_fp16() -> Family:
    ((photo,),) = models.photos("test", 1)
    return calibrated("ResNet-18, fp16", models.resnet18().half(), (photo.half(),), ["int8"])


def bert_fp16() -> Family:
    name = "google-bert/bert-base-uncased"
    return calibrated(
        "BERT-base, fp16", models.text_model(name).half(), models.tokens(name, "test"), ["int8", "fp8"]
    )


def quantized_weight_elements(program: ExportedProgram) -> int:
    """Counted in the model's own graph: what its quantize ops make of constants."""
    inputs = set(program.graph_signature.user_inputs)
    constant, total = set(), 0
    for node in program.graph.nodes:
        if node.name not in inputs and all(each in constant for each in node.all_input_nodes):
            constant.add(node)
            if any(word in str(node.target) for word in ("dequantize", "fake_quantize", "quantize_op")):
                total += node.meta["val"].numel()
    return total


def rows(family: Family) -> Iterator[list[Any]]:
    args = family.args
    with step(f"{family.name}, float"):
        original = models.export(family.model, args)
        floats = compile_program(original, args, plugin=False)
    if family.variants:
        yield [family.name, "float", "stock", *floats.cells(), "1.000", "1.00", "", ""]
    for label, make in (family.variants or {"float": lambda: original}).items():
        with step(f"{family.name}, {label}"), redirect_stdout(sys.stderr):
            program = make()
            built = compile_each_way(program, args)
            for compiler, each in built.items():
                size = f"{each.engine_bytes / floats.engine_bytes:.3f}" if each.kernels else "-"
                verdict = judged(program, args, COMPILERS[compiler]) if compiler != "stock" else ["", ""]
                yield [
                    family.name,
                    label,
                    compiler,
                    *each.cells(),
                    size,
                    each.moved_beside(floats),
                    *verdict,
                ]
            if torch.cuda.is_available():
                eager, blank = on_cuda(program).module(), [""] * (len(COLUMNS) - 1)
                for peer, function in (("eager", eager), ("torch.compile", torch.compile(eager))):
                    yield [family.name, label, peer, *blank, latency(function, args), *[""] * 4]


def judged(program: ExportedProgram, args: models.Args, how: dict[str, Any]) -> list[str]:
    report = trtparity.check(program, args, prefer=how.get("prefer"))
    elements = quantized_weight_elements(program)
    narrow = sum(report.constants.get(each, 0) for each in NARROW)
    return ["yes" if report.ok else "NO", f"{narrow / elements:.0%}" if elements else "-"]


FAMILIES = {
    "roberta": roberta,
    "resnet": resnet,
    "mobilenet": mobilenet,
    "distilbert": distilbert,
    "resnet-fp16": resnet_fp16,
    "bert-fp16": bert_fp16,
}


def main() -> None:
    quiet()
    table = [row for name in sys.argv[1:] or FAMILIES for row in rows(FAMILIES[name]())]
    header = [
        "Model",
        "Quantized with",
        "Compiler",
        *COLUMNS,
        "Size of float",
        "Moved of float",
        "Parity",
        "Narrow weights",
    ]
    print_table(f"Whole models ({hardware()})", header, table)


if __name__ == "__main__":
    main()
