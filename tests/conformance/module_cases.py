"""Seeded draws from PyTorch's own module samples, and their comparison with eager."""

import contextlib
import copy
import functools
import itertools
import random
from typing import NamedTuple

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.conformance import judging
from tests.conformance.judging import Result, difference

PRECISIONS = ("float32", "float16", "autocast")
VARIANTS = (*PRECISIONS, *(f"dynamic {each}" for each in PRECISIONS))


class Call(torch.nn.Module):
    """A sample's module with its arguments, as a function from tensors to a list of tensors."""

    def __init__(self, module, leaves, spec, autocast):
        super().__init__()
        self.module, self.spec, self.autocast = module, spec, autocast
        self.others = {at: each for at, each in enumerate(leaves) if not torch.is_tensor(each)}

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [self.others[at] if at in self.others else next(given) for at in range(self.spec.num_leaves)]
        args, kwargs = self.spec.unflatten(leaves)
        with torch.autocast("cpu", torch.float16) if self.autocast else contextlib.nullcontext():
            return list(filter(torch.is_tensor, pytree.tree_leaves(self.module(*args, **kwargs))))


class Case(NamedTuple):
    op: str
    variant: str
    draw: int
    call: Call
    inputs: tuple[torch.Tensor, ...]
    shown: str

    @property
    def name(self):
        return f"{self.op}[{self.variant}]{self.draw}"

    @property
    def is_dynamic(self):
        return self.variant.startswith("dynamic")


@functools.cache
def module_infos():
    from torch.testing._internal.common_modules import module_db

    # A lazy module is its plain twin after one call.
    return {each.name: each for each in module_db if not each.is_lazy}


def cases_of(op, *, times=1, seed=0):
    """Each variant takes the next samples, so that a module with few of them has all drawn."""
    info, per_variant = module_infos()[op], 2 * times

    @functools.cache
    def samples(dtype):
        torch.manual_seed(seed)
        found = list(info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False))
        random.Random(f"{seed} {op}").shuffle(found)
        return found

    for place, variant in enumerate(VARIANTS):
        found = samples(torch.float16 if variant.endswith("float16") else torch.float32)
        start = place * per_variant % len(found)
        made = filter(None, (_made(info, variant, each) for each in found[start:] + found[:start]))
        for draw, parts in enumerate(itertools.islice(made, per_variant)):
            yield Case(op, variant, draw, *parts)


def _made(info, variant, sample):
    """None where the sample does not suit the variant, or eager rejects it."""
    given, passed = sample.constructor_input, sample.forward_input
    leaves, spec = pytree.tree_flatten((passed.args, passed.kwargs))
    inputs = tuple(x.detach().clone() for x in leaves if torch.is_tensor(x))
    if variant.startswith("dynamic") and max(inputs[0].shape, default=0) < 2:
        return None
    try:
        module = copy.deepcopy(info.module_cls(*given.args, **given.kwargs)).eval()
        _give_statistics(module)
        call = Call(module.half() if variant.endswith("float16") else module, leaves, spec, "auto" in variant)
        call(*inputs)
    except Exception:
        return None
    shown = pytree.tree_map_only(
        torch.Tensor,
        lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}",
        (given.args, given.kwargs, passed.args, passed.kwargs),
    )
    return call, inputs, str(shown).replace("'", "")


@torch.no_grad()
def _give_statistics(module):
    """A new norm has ones and zeros, with which a conversion that ignores them is right."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and "_random" not in name
            and tensor.unique().numel() == 1
        ):
            tensor += torch.rand_like(tensor) / 2


class _Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.calls = torch.nn.ModuleList(case.call for case in cases)
        self.spec = pytree.tree_structure([case.inputs for case in cases])

    def by_case(self, inputs):
        return [call(*each) for call, each in zip(self.calls, self.spec.unflatten(inputs), strict=True)]

    def forward(self, *inputs):
        return tuple(pytree.tree_leaves(self.by_case(inputs)))


def judge(cases, *, stock=False):
    """A result for each case. To save time, cases share a compile, and are halved while that fails."""
    results = _judge_together(cases, stock)
    if len(cases) == 1 or results[0].outcome not in ("crashes", "does not export"):
        return results
    return judge(cases[: len(cases) // 2], stock=stock) + judge(cases[len(cases) // 2 :], stock=stock)


def _judge_together(cases, stock):
    model, examples = _Together(cases), [x.clone() for case in cases for x in case.inputs]
    sizes = tuple(_dynamic_axes(x) if case.is_dynamic else None for case in cases for x in case.inputs)
    try:
        program = torch.export.export(model, tuple(examples), dynamic_shapes=(sizes,))
    except Exception as error:
        return [Result("does not export", judging._first_line(error))] * len(cases)
    longer = _longer(program, cases)
    try:
        module, placed = judging._compile(program, examples, stock)
        with torch.no_grad():
            runs = [(pytree.tree_leaves(module(*each)), each) for each in (examples, longer)]
    except Exception as error:
        return [Result("crashes", judging._first_line(error))] * len(cases)
    results, start = [], 0
    for index, case in enumerate(cases):
        outputs = slice(start, start := start + len(case.call(*case.inputs)))
        found = (_difference(case, got[outputs], model.spec.unflatten(given)[index]) for got, given in runs)
        problem = next(filter(None, found), None)
        results.append(Result("wrong", problem) if problem else placed(outputs))
    return results


def _dynamic_axes(x):
    """Export fixes those that the module's weights determine."""
    return {axis: Dim.AUTO(max=2 * size) for axis, size in enumerate(x.shape) if size > 1}


def _longer(program, cases):
    """All inputs, one longer along each axis with which the exported program still agrees with eager."""
    given = [list(case.inputs) for case in cases]
    names, module = iter(program.graph_signature.user_inputs), program.module()
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    for index, case in enumerate(cases):
        shapes = [[str(size) for size in values[next(names)].shape] for _ in case.inputs]
        for symbol in dict.fromkeys(size for shape in shapes for size in shape if size.isidentifier()):
            trial = list(map(functools.partial(_lengthened, symbol), given[index], shapes))
            with contextlib.suppress(Exception), torch.no_grad():
                case.call(*trial)
                module(*pytree.tree_leaves([*given[:index], trial, *given[index + 1 :]]))
                given[index] = trial
    return pytree.tree_leaves(given)


def _lengthened(symbol, x, shape):
    for axis in (axis for axis, size in enumerate(shape) if size == symbol):
        x = torch.cat([x, x.narrow(axis, 0, 1)], axis)
    return x


@torch.no_grad()
def _difference(case, got, inputs):
    """A result may match eager in float64 instead. Where fp16 takes part, it has that type's tolerance."""
    wanted = case.call(*inputs)
    problem = difference(got, wanted, has_sums=True)
    if not problem or [x.dtype for x in got] != [x.dtype for x in wanted]:
        return problem
    wide = copy.deepcopy(case.call).double()
    wide.autocast = False
    exact = wide(*_floats_as(torch.float64, inputs))
    if not case.variant.endswith("float32"):
        got, wanted = (_floats_as(torch.float16, each) for each in (got, wanted))
    return difference(got, wanted, has_sums=True, exact=exact)


def _floats_as(dtype, tensors):
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]
