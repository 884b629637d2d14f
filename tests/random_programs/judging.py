"""Compiles several programs as one model, and compares each with eager at each of its sizes."""

import logging
from contextlib import nullcontext
from logging.handlers import BufferingHandler
from typing import NamedTuple

import torch

import trtparity
from trtparity._host.loading import host
from trtparity.graph.marks import CONVERSION, HELD_BACK
from trtparity.testing import without_gpu

RIGHT, FALLS_BACK, SELF_TEST = "right, in an engine", "right, with a fallback", "right, by the self-test"
WRONG, CRASH, NOT_COUNTED = "wrong", "crash", "export fails"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}
"""Relative and absolute. Every other type must be equal."""


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    sizes: int = 0
    """At how many it was compared."""


class Bundle(torch.nn.Module):
    def __init__(self, programs):
        super().__init__()
        self.functions = [each.function() for each in programs]

    def forward(self, x, y):
        return [function(x, y) for function in self.functions]


@torch.no_grad()
def judge(programs, *, stock=False):
    """A result for each program of one group. None if there are several and any raised or fell back."""
    bundle, first, failure = Bundle(programs), programs[0], NOT_COUNTED
    example = first.arguments(first.sizes[0])
    try:
        exported = torch.export.export(bundle, example, dynamic_shapes=first.dynamic_shapes())
        failure = CRASH
        with nullcontext() if stock else trtparity.enabled(), without_gpu():
            module, warned = _compile(exported, example)
            calls = {size: _call(module, exported, first, size) for size in first.sizes}
    except Exception as error:
        return [Result(failure, f"{type(error).__name__}: {error}"[:400])] if len(programs) == 1 else None
    placement = _placement(module, warned)
    if placement.outcome != RIGHT and len(programs) > 1:
        return None
    results, calls = [placement] * len(programs), {size: got for size, got in calls.items() if got}
    for size, got in calls.items():
        for at, wanted in enumerate(bundle(*first.arguments(size))):
            if difference := _difference(got[at], wanted):
                results[at] = Result(WRONG, f"at {size}: {difference}")
    return [each._replace(sizes=len(calls)) for each in results]


def _compile(exported, arguments):
    logger, warnings = logging.getLogger("trtparity"), BufferingHandler(1000)
    logger.addHandler(warnings)
    try:
        module = host().dynamo.compile(exported, arg_inputs=arguments, min_block_size=1)
    finally:
        logger.removeHandler(warnings)
    return module, [each.getMessage() for each in warnings.buffer]


def _placement(module, warned):
    """Whether PyTorch computes any tensor."""
    if by_self_test := [each for each in warned if "wrongly" in each]:
        return Result(SELF_TEST, " ".join(by_self_test[0].split()))
    parts = [x for name, x in module.named_modules() if "_run_on_gpu" in name and hasattr(x, "graph")]
    if not any("_run_on_acc" in name for name, _ in module.named_modules()):
        parts = [module]
    for node in (node for part in parts for node in part.graph.nodes):
        if HELD_BACK in node.meta:
            return Result(FALLS_BACK, f"{node.target}: {node.meta[CONVERSION].reason}")
        if isinstance(node.target, torch._ops.OpOverload) and torch.is_tensor(node.meta.get("val")):
            return Result(FALLS_BACK, str(node.target))
    return Result(RIGHT)


def _call(module, exported, program, size):
    """None for a size that export assumed away, which the compiled module may refuse."""
    try:
        return module(*program.arguments(size))
    except Exception as error:
        is_refused_one = 1 in size and "export" in str(error)
        if is_refused_one or _raises(exported.module(), program.arguments(size)):
            return None
        raise RuntimeError(f"at {size}: {error!r}") from error


def _raises(module, arguments):
    try:
        module(*arguments)
    except Exception:
        return True
    return False


def _difference(got, wanted):
    tolerance = TOLERANCES.get(wanted.dtype, 0)
    try:
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None
