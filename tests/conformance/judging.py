"""Compiles cases through the real builder, and compares what they return with eager."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import trtparity
from tests.conformance.cases import VARIANTS, op_infos
from tests.support import export
from trtparity._host import host_api
from trtparity._host.engines import compiling
from trtparity.checking.explain import outcomes
from trtparity.graph.constants import with_ancestors
from trtparity.testing import without_gpu

RIGHT = ("one engine", "in part", "in PyTorch")
FAULTS = ("wrong", "crashes", "aborts")
NOT_COUNTED = ("does not export", "constant")
TOLERANCES = {torch.float16: 2**-7, torch.bfloat16: 2**-4}
"""Eight steps of the type; 1e-4 for the others. Relative to each value, with no absolute floor."""


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    refusals: tuple[tuple[str, str], ...] = ()
    """The op and the reason of each node that stayed in PyTorch."""


def judge(cases, *, stock=False):
    """A result for each case. To save time, static cases share a compile as long as that succeeds."""
    families = [
        list(each) for _, each in itertools.groupby(cases, lambda case: VARIANTS[case.variant].family)
    ]
    if len(families) > 1 and stock:  # nearly every op crashes on one of its dtypes
        return [result for each in families for result in judge(each, stock=stock)]
    static = [case for case in cases if not case.is_dynamic]
    parts = [static, *([case] for case in cases[len(static) :])]
    if len(cases) == 1 or len(static) == len(cases):
        results = _judge_together(cases, stock)
        if len(cases) == 1 or results[0].outcome not in ("crashes", "does not export"):
            return results
        parts = families if len(families) > 1 else [[case] for case in cases]
    return [result for each in parts if each for result in judge(each, stock=stock)]


def _judge_together(cases, stock):
    examples, spec = pytree.tree_flatten([case.inputs for case in cases])

    def eager(*inputs):
        return [case.function(*each) for case, each in zip(cases, spec.unflatten(inputs), strict=True)]

    def model(*inputs):
        return tuple(pytree.tree_leaves(eager(*inputs)))

    is_dynamic = cases[0].is_dynamic
    try:
        program = export(model, _fresh(examples), (_dynamic_axes(examples),) if is_dynamic else None)
        trials = [examples, *(_longer(program, examples) if is_dynamic else ())]
    except Exception as error:
        return [Result("does not export", _first_line(error))] * len(cases)
    try:
        module, placed = _compile(program, examples, stock)
        runs = [(module(*_fresh(each)), eager(*_fresh(each))) for each in trials]
    except Exception as error:
        return [Result("crashes", _first_line(error))] * len(cases)
    ends = list(itertools.accumulate(map(len, runs[0][1]), initial=0))
    results = []
    for index, (start, end) in enumerate(itertools.pairwise(ends)):
        outputs = [pytree.tree_leaves(got)[start:end] for got, _ in runs]
        differs = functools.partial(difference, has_sums=_has_sums(cases[index].op))
        problem = next(filter(None, map(differs, outputs, [wanted[index] for _, wanted in runs])), None)
        if problem and VARIANTS[cases[index].variant].family in ("floats", "extreme"):
            problem = differs(outputs[0], runs[0][1][index], exact=_in_float64(cases[index]))
        if problem and cases[index].variant == "float32 with float16":
            problem = None if _is_as_exact_as_eager(outputs[0], cases[index]) else problem
        results.append(Result("wrong", problem) if problem else placed(slice(start, end)))
    return results


def _has_sums(op):
    """OpInfo gives the pointwise functions of one and of two tensors classes of their own."""
    return type(op_infos().get(op)).__name__ not in ("UnaryUfuncInfo", "BinaryUfuncInfo")


def _in_float64(case):
    narrow = VARIANTS[case.variant].drawn_in
    with contextlib.suppress(RuntimeError):  # such as for a float32 weight among its other arguments
        return case.function(*(x.double() if x.dtype == narrow else x.clone() for x in case.inputs))


def _is_as_exact_as_eager(got, case):
    """Eager rounds some steps to fp16, and some twice. Where it rounds none, this allows nothing."""
    exact = case.function(*(x.float() if x.dtype == torch.float16 else x.clone() for x in case.inputs))
    return all(
        (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        and ours.is_floating_point()
        and (ours - wanted).abs().max() <= (eager - wanted).abs().max()
        for ours, eager, wanted in zip(got, case.function(*_fresh(case.inputs)), exact, strict=True)
    )


def _fresh(inputs):
    return [each.clone() for each in inputs]


def _is_dynamic(x, inputs):
    return x.shape[:1] == inputs[0].shape[:1]


def _dynamic_axes(inputs):
    return tuple({0: Dim.AUTO(max=2 * len(x))} if _is_dynamic(x, inputs) else None for x in inputs)


def _longer(program, inputs):
    """The inputs with their first row twice, which keeps them sorted, if the exported program takes them."""
    longer = [torch.cat([x[:1], x]) if _is_dynamic(x, inputs) else x for x in inputs]
    with contextlib.suppress(Exception):
        program.module()(*_fresh(longer))
        yield longer


def _compile(program, inputs, stock):
    """The module, and a function that says where the nodes behind some of its outputs run."""
    lowered = {}

    def note(gm, settings):
        lowered.update(outputs=pytree.tree_leaves(gm.graph.output_node().args), settings=settings)
        return gm

    plugin = contextlib.nullcontext() if stock else trtparity.enabled()
    with plugin, without_gpu() as partitions, host_api.lowering_with(note):
        module = compiling.compile_program(program, inputs, {"min_block_size": 1})
        in_engines = {node.name for each in partitions for node in each.nodes if node.op == "call_function"}
        reasons = {
            node: "" if stock else outcomes.why_in_pytorch(node, lowered["settings"], True)
            for output in lowered["outputs"]
            for node in _operations(output)
            if node.name not in in_engines
        }

    def placed(outputs):
        nodes = {node for output in lowered["outputs"][outputs] for node in _operations(output)}
        left = nodes & reasons.keys()
        if not nodes:
            return Result("constant")
        outcome = "in PyTorch" if left == nodes else "in part" if left else "one engine"
        return Result(outcome, "", tuple(sorted({(str(node.target), reasons[node]) for node in left})))

    return module, placed


def _operations(output):
    nodes = with_ancestors(output)
    return [node for node in nodes if node.op == "call_function" and not outcomes.is_bookkeeping(node)]


def difference(got, wanted, *, has_sums=False, exact=None):
    """How two lists of tensors differ, or None. Integers must be equal.

    A sum may cancel, so it gets the tolerance of the median too. A float may match `exact` in eager's place.
    """
    if len(got) != len(wanted):
        return f"{len(got)} outputs for {len(wanted)}"
    for ours, theirs, better in zip(got, wanted, exact or wanted, strict=True):
        rtol = atol = 0.0
        if theirs.is_floating_point() or theirs.is_complex():
            sizes, limits = (
                theirs[theirs.isfinite() & (theirs != 0)].abs().double(),
                torch.finfo(theirs.dtype),
            )
            rtol = TOLERANCES.get(theirs.dtype, 1e-4)
            atol = 2 * limits.tiny * limits.eps + (
                rtol * sizes.median().item() if has_sums and len(sizes) else 0
            )
            if (
                ours.shape == theirs.shape == better.shape
                and ours.dtype == theirs.dtype
                and theirs.itemsize > 1
            ):
                better = better.to(theirs.dtype)
                theirs = better.where(torch.isclose(ours, better, rtol, atol), theirs)
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return " ".join(str(error).split())[:240]
    return None


def _first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
