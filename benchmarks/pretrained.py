"""`check` on pretrained models of nine families, with default settings."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.export import Dim

import trtparity
from benchmarks import models
from benchmarks.measure import hardware, print_table, quiet, step

Case = tuple[torch.nn.Module, dict[str, Any], dict[str, Any]]
"""The model, its keyword arguments, and options for `check`."""


def loaded(name: str, kind: str = "AutoModel") -> Any:
    return getattr(transformers, kind).from_pretrained(name).eval()


def photo() -> torch.Tensor:
    return models.photos("test", 1)[0][0]


def words(name: str) -> dict[str, Any]:
    return dict(zip(("input_ids", "attention_mask"), models.tokens(name, "test", length=32), strict=True))


def gpt2() -> Case:
    name = "openai-community/gpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(models.sentences(1), return_tensors="pt")[
        "input_ids"
    ]
    shapes = {"input_ids": {1: Dim("length", min=2, max=64)}, "use_cache": None}
    return loaded(name), {"input_ids": ids, "use_cache": False}, {"dynamic_shapes": shapes}


def t5() -> Case:
    name = "google-t5/t5-small"
    given = words(name)
    return (
        loaded(name),
        {**given, "decoder_input_ids": given["input_ids"][:, :8].contiguous(), "use_cache": False},
        {},
    )


def whisper() -> Case:
    name = "openai/whisper-tiny"
    chirp = torch.sin(torch.linspace(0, 150, 48000) ** 2).numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(
        chirp, sampling_rate=16000, return_tensors="pt"
    )
    return loaded(name).encoder, dict(features), {}


def detr() -> Case:
    return (
        loaded("facebook/detr-resnet-50", "AutoModelForObjectDetection"),
        {"pixel_values": photo()},
        {},
    )


def roberta_dynamic() -> Case:
    name = "FacebookAI/roberta-base"
    axes = {1: Dim("length", min=2, max=64)}
    return loaded(name), words(name), {"dynamic_shapes": {"input_ids": axes, "attention_mask": axes}}


def mobilenet() -> Case:
    """torchvision's architecture. Random weights need batch statistics, or the output vanishes."""
    model = models.mobilenet_v2()
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(models.photo_crops(4))
    return model.eval(), {"x": photo()}, {}


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-18": lambda: (models.resnet18(), {"x": photo()}, {}),
    "MobileNetV2, random weights": mobilenet,
    "ViT-base": lambda: (
        loaded("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        {"pixel_values": photo()},
        {},
    ),
    "BERT-base": lambda: (loaded(name := "google-bert/bert-base-uncased"), words(name), {}),
    "GPT-2, dynamic length": gpt2,
    "T5-small": t5,
    "Whisper-tiny's encoder": whisper,
    "DETR": detr,
    "RoBERTa, dynamic length": roberta_dynamic,
}


def finding(report: trtparity.Report) -> str:
    if report.ok:
        return f"matches; error {max(run.error for run in report.runs):.0e}"
    if report.failures:
        failure = report.failures[0]
        return (
            f"fails to {failure.stage} {failure.node or failure.partition}: {failure.message.split(':')[0]}"
        )
    return f"differs at {report.first_divergence.op}" if report.first_divergence else "differs"


def rows(selected: list[str]) -> Iterator[list[Any]]:
    for name, make in CASES.items():
        if selected and not any(word in name for word in selected):
            continue
        with step(name):
            model, kwargs, options = make()
            report = trtparity.check(model, (), kwargs=kwargs, **options)
        if not report.ok:
            print(report, file=sys.stderr)
        in_torch = sum(node.outcome == "refused" for node in report.nodes)
        yield [name, report.engines, len(report.nodes), in_torch, finding(report)]


def main() -> None:
    quiet()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["Model", "Engines", "Nodes", "In PyTorch", "Result"]
    print_table(f"check on whole models ({hardware()})", header, rows(sys.argv[1:]))


if __name__ == "__main__":
    main()
