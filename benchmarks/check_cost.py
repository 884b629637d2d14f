"""What a check costs at real widths, each beside its baseline.

`python -m benchmarks.check_cost [decoders | convolutions | resnet | attention]`
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import trtparity
from benchmarks import measure, real_size
from trtparity._host.loading import host
from trtparity.testing import without_gpu

DECODER = {"num_hidden_layers": 2, "vocab_size": 16384}
_GPU = "8.6"


class Cost(NamedTuple):
    seconds: float
    """Of CPU time."""
    peak: int
    """Of the whole process, with the model and PyTorch."""
    rise: int
    """How far the peak is above where the work began."""


def _cost_of(work: Callable[[], Any]) -> Cost:
    start = time.process_time()
    with measure.cost() as cost:
        work()
    return Cost(time.process_time() - start, measure.status_bytes("VmHWM"), cost.peak_bytes)


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """In a process of its own, which inherits no other row's memory or caches."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    label = f"{function.__name__.strip('_')}, {', '.join(map(str, args))}"
    with measure.step(label), context.Pool(1, measure.quiet) as pool:
        return pool.apply(function, args)


def _compile(program: Any, args: Any, kwargs: Any = None) -> None:
    with trtparity.enabled(), without_gpu(gpu=_GPU):
        host().dynamo.compile(program, arg_inputs=list(args), kwarg_inputs=kwargs, min_block_size=1)


def _check(model: Any, args: Any) -> None:
    report = trtparity.check(model, args, gpu=_GPU, min_block_size=1)
    if not report.ok or report.compared != "outputs":
        raise RuntimeError(str(report))


def _decoder(model: str, work: str) -> Cost:
    case = real_size.case_of(model, "save", DECODER)
    if work == "compile":
        return _cost_of(lambda: _compile(case.program, case.args, case.kwargs))
    options = {"kwargs": case.kwargs, "profiles": case.profiles, "gpu": _GPU, "check": work == "save"}
    with tempfile.TemporaryDirectory() as folder:
        return _cost_of(lambda: trtparity.save(case.program, case.args, Path(folder, "model.pt2"), **options))


def decoders() -> None:
    rows = []
    for label, model in {"fp16": "1b-fp16", "INT4": "1b-int4"}.items():
        plain, unchecked, saved = (_apart(_decoder, model, work) for work in ("compile", "unchecked", "save"))
        cells = [f"{each.seconds:.1f} s, {each.peak / 1e9:.2f} GB" for each in (plain, unchecked, saved)]
        rows.append([label, *cells, f"{saved.seconds / plain.seconds:.2f}", f"{saved.peak / plain.peak:.2f}"])
    header = ["Weights", "Plain compile", "save, check=False", "save", "Time ratio", "Memory ratio"]
    measure.print_table("Two layers of Llama-3.2-1B, by the chat recipe", header, rows)


class Block(nn.Module):
    """As in Stable Diffusion's VAE."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        steps = (
            [nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)]
            for _ in range(2)
        )
        self.steps = nn.Sequential(*(each for step in steps for each in step))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.steps(x)


def _convolutions(kind: str, dtype: torch.dtype) -> Cost:
    torch.manual_seed(0)
    plain = [each for _ in range(4) for each in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*(plain if kind == "ReLU" else [Block(128), Block(128)])).to(dtype).eval()
    x = torch.randn(1, 128, 128, 128).to(dtype)
    _check(model, (x[..., :8, :8],))  # loads the builder
    return _cost_of(lambda: _check(model, (x,)))


def convolutions() -> None:
    rows = []
    for kind in ("ReLU", "a VAE's blocks"):
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        wide, *halves = (_apart(_convolutions, kind, dtype).seconds for dtype in dtypes)
        rows.append([kind, f"{wide:.1f} s", *(f"{each:.1f} s, {each / wide:.2f} times" for each in halves)])
    title = "A check of four convolutions, with 128 channels of 128 x 128"
    measure.print_table(title, ["With", "fp32", "fp16", "bf16"], rows)


def _resnet(batch: int) -> list[float]:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    model, x = resnet50().eval(), torch.randn(batch, 3, 224, 224)
    _check(nn.Conv2d(3, 4, 3), (x[:1],))  # loads the builder
    with torch.no_grad():
        works = [lambda: model(x), lambda: _compile(torch.export.export(model, (x,)), (x,))]
        seconds = [_cost_of(each).seconds for each in works]
    return [*seconds, _cost_of(lambda: _check(model, (x,))).seconds]


def resnet() -> None:
    eager, compiling, checking = _apart(_resnet, 32)
    header = ["Eager", "Export and compile", "check", "In eager passes", "Without export and compile"]
    passes = [f"{each / eager:.1f}" for each in (checking, checking - compiling)]
    row = [*(f"{each:.1f} s" for each in (eager, compiling, checking)), *passes]
    measure.print_table("ResNet-50 in fp32 at batch 32", header, [row])


class Attention(nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _attention(tokens: int, dtype: torch.dtype) -> Cost:
    torch.manual_seed(0)
    args = tuple(torch.randn(1, 8, tokens, 64).to(dtype) for _ in range(3))
    _check(Attention(), tuple(each[:, :, :16].clone() for each in args))  # loads the builder
    return _cost_of(lambda: _check(Attention(), args))


def attention() -> None:
    lengths = (2048, 4096, 8192)
    rows = [
        [label, *(f"{_apart(_attention, tokens, dtype).rise / 1e6:.0f} MB" for tokens in lengths)]
        for label, dtype in {"fp32": torch.float32, "fp16": torch.float16}.items()
    ]
    title = "The memory that a check of causal attention in 8 heads adds"
    measure.print_table(title, ["Type", *(f"{each:,} tokens" for each in lengths)], rows)


TABLES = {each.__name__: each for each in (decoders, convolutions, resnet, attention)}


def main() -> None:
    if unknown := set(sys.argv[1:]) - TABLES.keys():
        sys.exit(f"no table {', '.join(sorted(unknown))}; choose from {', '.join(TABLES)}")
    measure.quiet()
    print(measure.hardware())
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()


if __name__ == "__main__":
    main()
