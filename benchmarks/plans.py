"""The builder's plan for 16-bit models, beside stock's: `python -m benchmarks.plans [NAME ...]`."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_map_only

from benchmarks import architectures
from benchmarks.architectures import ARCHITECTURES
from benchmarks.image_models import IMAGE_MODELS
from benchmarks.measure import Compile, compile_program, hardware, print_table, quiet, step
from trtparity.graph.marks import REPAIRS

WIDE = {
    name: wide
    for name, small in architectures.SMALL.items()
    if (wide := {32: 512, 48: 2048}.get(small) or {"head_dim": 128, "d_kv": 128}.get(name))
}
"""The families' configs, at the widths of a small real model."""
DTYPES = ("float16", "bfloat16")
WITHOUT_FP16 = ("LongT5", "xLSTM")
"""Their own code does not export in that type."""
FAMILIES = [name for name, each in ARCHITECTURES.items() if not each.quantize and name not in WITHOUT_FP16]


def in_16_bits(name: str, dtype: torch.dtype) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    if name in IMAGE_MODELS:
        model, inputs = IMAGE_MODELS[name]()
    else:
        family = ARCHITECTURES[name]
        with mock.patch.dict(architectures.SMALL, WIDE):
            model, inputs = family.model(), (family.inputs(8, family.lengths[2]),)
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    return model.to(dtype).eval().requires_grad_(False), inputs


def costliest_repair(ours: Compile, stock: Compile) -> str:
    """The one with a part in the most bytes of those generated kernels that stock's plan lacks."""
    repairs = {node.name: node.meta.get(REPAIRS, ()) for each in ours.partitions for node in each.layers}
    shared, moved = Counter(each.bytes_moved for each in stock.kernels), Counter[str]()
    for kernel in ours.kernels:
        shared[kernel.bytes_moved] -= 1
        if shared[kernel.bytes_moved] < 0 and not kernel.multiply_adds:
            for name in {each.summary.split()[0] for node in kernel.nodes for each in repairs[node]}:
                moved[name] += kernel.bytes_moved or 0
    return next((name for name, _ in moved.most_common(1)), "")


def rows(names: list[str], dtype: torch.dtype) -> Iterator[list[str]]:
    for name in names:
        with step(name):
            model, inputs = in_16_bits(name, dtype)
            program = torch.export.export(model, inputs)
            stock, ours = (compile_program(program, inputs, plugin=each) for each in (False, True))
        is_compared = stock.kernels and stock.is_whole
        share = ours.moved_beside(stock) if is_compared else "-"
        theirs = stock.plan_cells()[:2] if is_compared else ["fails" if stock.failed else "splits", "-"]
        cause = costliest_repair(ours, stock) if share != "-" and float(share) > 1.02 else ""
        yield [name, *theirs, *ours.plan_cells()[:2], share, cause]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="models; default: all")
    parser.add_argument("--dtype", choices=DTYPES, help="default: both")
    options = parser.parse_args()
    quiet()
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    header = ["Model", "Stock: kernels", "MB moved", "trtparity: kernels", "MB moved", "Of stock", "Cause"]
    for dtype in [options.dtype] if options.dtype else DTYPES:
        table = rows(options.only or [*IMAGE_MODELS, *FAMILIES], getattr(torch, dtype))
        print_table(f"The builder's plan in {dtype}, not a time ({hardware()})", header, table)
