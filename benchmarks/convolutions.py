"""Image models in INT8 against fp16, at a batch of 8: `python -m benchmarks.convolutions`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torchvision

from benchmarks import models
from benchmarks.measure import Compile, compile_program, hardware, print_table, quiet, step
from trtparity import ptq
from trtparity._host.builder import targets
from trtparity.checking.explain.kernels import estimated_time_of

NAMES = ("resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3_large")


def with_random_weights(name: str) -> torch.nn.Module:
    model = getattr(torchvision.models, name)()
    for each in model.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1.0  # so that one batch sets the statistics, and activations stay in range
    with torch.no_grad():
        model(torch.randn(8, 3, 64, 64))
    return model.eval().half()


def rows() -> Iterator[list[str]]:
    args = (torch.randn(8, 3, 224, 224).half(),)
    for name in NAMES:
        with step(name), targets.building_for("8.6"):
            model = with_random_weights(name)
            floats = compile_program(models.export(model, args), args, plugin=False)
            program = ptq.quantize(model, [args], format="int8", method="max")
            built = [compile_program(program, args, plugin=True, prefer=each) for each in ("auto", "size")]
        yield [name, f"{floats.bytes_moved / 1e6:.0f}", *(x for each in built for x in shares(each, floats))]


def shares(ours: Compile, floats: Compile) -> list[str]:
    times = [estimated_time_of(each.kernels) or math.nan for each in (ours, floats)]
    return [ours.moved_beside(floats), f"{times[0] / times[1]:.2f}"]


if __name__ == "__main__":
    quiet()
    torch.manual_seed(0)
    header = [
        "Model",
        "fp16, stock: MB moved",
        "INT8: moved",
        "Estimated time",
        'prefer="size": moved',
        "Estimated time",
    ]
    print_table(f"The builder's plan for 8.6, not a time ({hardware()})", header, rows())
