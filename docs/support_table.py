"""Writes supported-ops.md by compiling and checking a case for each cell: `python -m docs.support_table`."""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

import trtparity
from trtparity import plugin, registry
from trtparity._host.builder.layers import layer_type
from trtparity.checking import check
from trtparity.checking.running.compiled import Compiled
from trtparity.quant import FORMATS, Format

PAGE = Path(__file__).parent / "appendix/supported-ops.md"
TARGETS = ("7.5", "8.0", "8.6", "8.9", "12.0")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.float64, torch.complex64, torch.bool)
DTYPES += (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

TEMPLATE = """\
# Supported ops

`python -m docs.support_table` writes this page, and a test compares a sample of it. Each cell is the outcome
of a small model that passed `check` on TensorRT-RTX 1.6, with `prefer="size"`.
For your own TensorRT and model, run `check`.

| Outcome | Meaning |
| --- | --- |
| native | TensorRT's own typed layer: cumulative, quantize, dequantize or dynamic quantize. |
| emulated | Inside the engine, from ordinary layers. The same values, but no special kernel. |
| refused | Left in PyTorch, with a reason. |
| - | Eager PyTorch does not run it. |

## Targets

A column is a [compute capability](../building.md#the-target), as `gpu=` names it.

{model_dtypes}

## Scans, by input dtype

The oldest and the newest target give the same outcomes, for the dtypes that both have.
Complex scans have [further limits](../ops.md#scans).

{scans}

## Quantize and dequantize, by format

An activation is quantized and dequantized with a constant scale. A weight is a constant that is dequantized
for a matmul; beside the outcome is its type in the engine. Each cell holds for the model dtypes that its
target has, and where it names two outcomes, the dtype decides. No layer reads the activations here.
In front of a linear layer or a convolution, 8-bit ones
[with a zero point](../quantization.md#zero-points-and-scales) are native too.

{formats}

## Ops that have a frontend

These become the quantize and dequantize ops above. Weights that torchao or your own code decodes with
ordinary ops need no frontend: they are [recognised by value](../quantization.md#how-weights-are-recognised).

{frontends}
"""


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def scan_names() -> list[str]:
    plugin.load_extensions()
    return sorted(name for op in registry.converters if "cum" in (name := op.__name__.split(".")[0]))


def scan_row(gpu: str, dtype: torch.dtype) -> dict[str, tuple[str, str]]:
    """The outcome of each scan that eager runs, and its reason if that is a refusal."""
    x, ops = torch.tensor([2, 1, 3]).to(dtype), []
    for op in scan_names():
        with suppress(RuntimeError):
            getattr(torch, op)(x, 0)
            ops.append(op)

    def outcomes(ops: list[str]) -> Iterator[tuple[str, tuple[str, str]]]:
        def model(x: torch.Tensor) -> list[object]:
            return [getattr(torch, op)(x, 0) for op in ops]

        report = trtparity.check(model, (x,), gpu=gpu, min_block_size=1)
        if report.differences or report.failures:
            raise AssertionError(report)
        for op in ops:
            node = next(each for each in report.nodes if f".{op}." in each.op)
            yield op, (node.outcome, node.reason * (node.outcome == "refused"))

    # One complex scan that stays in PyTorch would keep the others there.
    groups = [[op] for op in ops] if dtype.is_complex else [ops]
    return dict(each for group in groups for each in outcomes(group))


def scans() -> str:
    reasons: dict[str, int] = {}

    def cell(outcome: str, reason: str) -> str:
        return f"{outcome} ({reasons.setdefault(reason, len(reasons) + 1)})" if reason else outcome

    rows = []
    for dtype in DTYPES:
        row = scan_row(TARGETS[-1], dtype)
        if dtype != torch.bfloat16 and (oldest := scan_row(TARGETS[0], dtype)) != row:
            raise AssertionError(f"{dtype} depends on the target: {oldest}, {row}")
        rows.append([name_of(dtype), *(cell(*row.get(op, ("-", ""))) for op in scan_names())])
    notes = [f"{number}. {reason}." for reason, number in reasons.items()]
    return "\n".join([table(["dtype", *(f"`{op}`" for op in scan_names())], rows), "", *notes])


class Activation(torch.nn.Module):
    def __init__(self, format: Format, zero_point: int | None = None) -> None:
        super().__init__()
        self.format, self.scale = format.name, torch.tensor([[0.25]])
        self.zero = None if zero_point is None else torch.tensor([[zero_point]])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes = trtparity.quantize(x, self.scale, self.zero, format=self.format)
        return trtparity.dequantize(codes, self.scale, self.zero, format=self.format, dtype=x.dtype)


class Weight(torch.nn.Module):
    def __init__(self, format: Format, blocks: int) -> None:
        super().__init__()
        scale, steps = torch.full((8, blocks), 0.25), torch.linspace(format.lowest, format.highest, 512)
        self.format = format.name
        self.codes = trtparity.quantize(steps.view(8, 64) / 4, scale, format=format.name)
        self.scale = scale / format.highest if format.highest > 448 else scale  # stays within fp16

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ trtparity.dequantize(self.codes, self.scale, format=self.format, dtype=x.dtype).T


USES = {
    "Activations": Activation,
    "Activations with a zero point": lambda format: Activation(format, 3) if format.is_integer else None,
    "Weights, per channel": functools.partial(Weight, blocks=1),
    "Weights, in blocks of 32": functools.partial(Weight, blocks=2),
}


class Cells(torch.nn.ModuleDict):
    """Each on an input of its own, so that one check serves a whole column."""

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [cell(x) for cell, x in zip(self.values(), inputs, strict=True)]


def column(gpu: str, dtype: torch.dtype) -> dict[str, str]:
    made = {
        f"{use}_{name}": make(each)
        for use, make in enumerate(USES.values())
        for name, each in FORMATS.items()
    }
    model = Cells({name: cell for name, cell in made.items() if cell is not None})
    inputs = [torch.linspace(-2, 2, 512).view(8, 64).to(dtype) for _ in model]
    compiled = Compiled()
    report = check(model, (inputs,), _compiled=compiled, gpu=gpu, prefer="size", min_block_size=1)
    if not report.ok or any(node.outcome == "refused" for node in report.nodes):
        raise AssertionError(report)
    layers = {node.name: made for each in compiled.partitions for node, made in each.layers.items()}

    def cell(name: str) -> str:
        node = next(each for each in report.nodes if each.module == name and "dequantize" in each.op)
        if isinstance(model[name], Activation):
            return node.outcome
        constants = [
            each.get_output(0) for each in layers.get(node.name, ()) if layer_type(each) == "CONSTANT"
        ]
        stored = max(constants, key=lambda each: math.prod(each.shape)).dtype.name if constants else "FLOAT"
        return f"{node.outcome}, {'float' if stored in ('FLOAT', 'HALF', 'BF16') else stored}"

    return {name: cell(name) for name in model}


def formats() -> Iterator[str]:
    columns = [[column(gpu, dtype) for dtype in FLOATS if model_dtype(gpu, dtype)[0]] for gpu in TARGETS]
    for use, title in enumerate(USES):
        keys = {name: f"{use}_{name}" for name in FORMATS if f"{use}_{name}" in columns[0][0]}
        rows = (
            [name, *(" or ".join(dict.fromkeys(each[key] for each in by_dtype)) for by_dtype in columns)]
            for name, key in keys.items()
        )
        yield f"### {title}\n\n{table(['Format', *TARGETS], rows)}"


@functools.cache
def model_dtype(gpu: str, dtype: torch.dtype) -> tuple[bool, str]:
    """Whether a small model in that dtype is an engine, and what the report has to say."""
    x = torch.eye(8, dtype=dtype)
    report = trtparity.check(lambda x: (x @ x).cumsum(0), (x,), gpu=gpu, min_block_size=1)
    refusals = [node.reason for node in report.nodes if node.outcome == "refused"]
    return report.ok and not refusals, next(iter([*refusals, *report.warnings]), "")


def model_dtypes() -> str:
    notes: dict[str, int] = {}

    def cell(gpu: str, dtype: torch.dtype) -> str:
        is_engine, note = model_dtype(gpu, dtype)
        number = f" ({notes.setdefault(note, len(notes) + 1)})" if note else ""
        return f"{'engine' if is_engine else 'refused'}{number}"

    rows = [[name_of(dtype), *(cell(gpu, dtype) for gpu in TARGETS)] for dtype in FLOATS]
    return "\n".join([table(["Model", *TARGETS], rows), "", *(f"{n}. {note}." for note, n in notes.items())])


def frontends() -> str:
    plugin.load_extensions()
    libraries: dict[str, set[str]] = {}
    for op in (op for rule in registry.rules_at(registry.Stage.FRONTEND) for op in rule.ops):
        library, name, _ = str(op).split(".")
        libraries.setdefault(library, set()).add(f"`{name}`")
    rows = ([f"`{library}`", ", ".join(sorted(names))] for library, names in sorted(libraries.items()))
    return table(["Namespace", "Ops"], rows)


def page() -> str:
    return TEMPLATE.format(
        model_dtypes=model_dtypes(),
        scans=scans(),
        formats="\n\n".join(formats()),
        frontends=frontends(),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
