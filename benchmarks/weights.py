"""A language model with narrow weights, stock beside trtparity: `python -m benchmarks.weights [FORMAT]`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torchao.quantization import quantize_

import trtparity
from benchmarks import models
from benchmarks.measure import (
    COLUMNS,
    COMPILERS,
    Compile,
    compile_program,
    hardware,
    print_table,
    quiet,
    step,
)
from examples.language_model import CONFIGS, Logits, prompt

CODE_BITS = {"INT8": 8, "INT4": 4, "NVFP4": 4, "MXFP4": 4}
WIDTH, DEPTHS = 2048, (4, 40)


def narrow_bytes(model: torch.nn.Module, format: str) -> int:
    """Of the quantized weights' codes and scales."""
    weights = [each for each in model.parameters() if hasattr(each, "qdata")]
    return sum(each.numel() * CODE_BITS[format] // 8 + each.scale.nbytes for each in weights)


def floor_bytes(model: torch.nn.Module, format: str) -> int:
    plain = (each for each in model.parameters() if not hasattr(each, "qdata"))
    return narrow_bytes(model, format) + sum(each.nbytes for each in plain)


def allowed_growth(model: torch.nn.Module, format: str) -> int:
    """One narrow copy of the weights, and ten times the largest layer in fp32."""
    return narrow_bytes(model, format) + 10 * 4 * max(each.numel() for each in model.parameters())


def exported(model: torch.nn.Module, args: models.Args, plugin: bool) -> Any:
    return models.export(trtparity.prepare(model) if plugin else model, args)


def language_model(format: str, floats: Compile) -> Iterator[list[Any]]:
    model, args = Logits().eval(), (prompt(),)
    quantize_(model, CONFIGS[format])
    floor, allowed = floor_bytes(model, format), allowed_growth(model, format)
    for name, how in COMPILERS.items():
        if "prefer" in how and "FP4" not in format:  # the others reach a kernel
            continue
        with step(f"SmolLM2, {format}, {name}"):
            program = exported(model, args, how["plugin"])
            built = compile_program(program, args, **how)
            size = f"{built.engine_bytes / floor:.3f}" if built.partitions and not built.failed else "-"
            row = [
                format,
                name,
                *built.cells(),
                size,
                built.moved_beside(floats),
                f"{built.conversion.peak_bytes / 1e6:.0f}",
            ]
            del built
            parity = (
                ""
                if name == "stock"
                else "yes"
                if trtparity.check(program, args, prefer=how.get("prefer")).ok
                else "NO"
            )
        yield [*row, f"{allowed / 1e6:.0f}", parity]


def scaling(format: str) -> Iterator[list[Any]]:
    args, first = (torch.randn(2, WIDTH, dtype=torch.bfloat16),), None
    for depth in (1, *DEPTHS):  # the first only warms up
        layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(depth))
        model = torch.nn.Sequential(*layers).eval()
        quantize_(model, CONFIGS[format])
        with step(f"{depth} layers, {format}"):
            built = compile_program(
                exported(model, args, True), args, plugin=True, prefer="size", min_block_size=1
            )
        if depth not in DEPTHS:
            continue
        figures = [built.cost.seconds, built.cost.peak_bytes / 1e6, built.conversion.peak_bytes / 1e6]
        first = first or figures
        cells = [f"{now:.1f} ({now / base:.1f}x)" for now, base in zip(figures, first, strict=True)]
        yield [format, depth, *cells, f"{allowed_growth(model, format) / 1e6:.0f}"]


def main() -> None:
    quiet()
    transformers.logging.disable_progress_bar()
    formats, growth = sys.argv[1:] or list(CONFIGS), ["Until converted MB", "Allowed MB"]
    header = ["Format", "Layers", "Compile s", "Peak memory MB", *growth]
    title = f"Ten times the weights: linear layers of {WIDTH} by {WIDTH}"
    print_table(title, header, (row for format in formats for row in scaling(format)))
    header = ["Format", "Compiler", *COLUMNS, "Size of floor", "Moved of float", *growth, "Parity"]
    with step("SmolLM2, float"):
        floats = compile_program(models.export(Logits().eval(), (prompt(),)), (prompt(),), plugin=False)
    rows = [["bf16", "stock", *floats.cells(), "", "1.00", *[""] * 3]]
    rows += [row for format in formats for row in language_model(format, floats)]
    print_table(f"SmolLM2-135M-Instruct in bf16 ({hardware()})", header, rows)


if __name__ == "__main__":
    main()
