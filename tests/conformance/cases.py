"""The cases: seeded draws from PyTorch's own OpInfo samples, in each dtype."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

LEFT_OUT = (
    # Random, or uninitialised.
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "rand"),
    *("uniform", "empty", "new_empty", "resize_", "svd_lowrank", "pca_lowrank", "nn.functional.rrelu"),
    *("nn.functional.dropout", "nn.functional.alpha_dropout", "nn.functional.feature_alpha_dropout"),
    "nn.functional.fractional_max_pool",
    # Sparse, or without a kernel on the CPU.
    *("sparse.", "to_sparse", "jiterator", "torch._scaled_mm"),
)
RARE = ("fft.", "linalg.", "special.", "signal.", "masked.")
"""By default these get one float32, one tiny and one int64 sample."""
_SIZED_BY_VALUES = ("bincount", "nn.functional.one_hot")


def _past(limit):
    return lambda position, x: x.long() + torch.where(x < 0, -limit, limit)


def _times(factor):
    return lambda position, x: x * factor


def _mixed(first, others):
    return lambda position, x: x.to(others if position else first)


class Variant(NamedTuple):
    drawn_in: torch.dtype
    family: str
    """Cases that crash as one program are tried again by family, and then alone."""
    samples: int = 1
    change: Callable | None = None
    """Of each tensor that has the dtype `drawn_in`, given its position among them."""
    number: float | None = None
    """Takes the place of a binary op's second operand."""


VARIANTS = {
    "float32": Variant(torch.float32, "floats", samples=5),
    "float16": Variant(torch.float16, "floats"),
    "bfloat16": Variant(torch.bfloat16, "floats"),
    "tiny float32": Variant(torch.float32, "extreme", change=_times(2**-30)),
    "tiny float16": Variant(torch.float16, "extreme", change=_times(2**-12)),
    "large float32": Variant(torch.float32, "extreme", change=_times(8)),
    "huge float32": Variant(torch.float32, "extreme", change=_times(2**30)),
    "int32": Variant(torch.int32, "integers"),
    "int64": Variant(torch.int64, "integers"),
    "int64 past 2**24": Variant(torch.int32, "integers", change=_past(2**24)),
    "int64 past 2**53": Variant(torch.int32, "integers", change=_past(2**53)),
    "uint8": Variant(torch.uint8, "narrow"),
    "int8": Variant(torch.int8, "narrow"),
    "bool": Variant(torch.bool, "narrow"),
    "int64 with float32": Variant(torch.float32, "mixed", change=_mixed(torch.int64, torch.float32)),
    "float32 with float16": Variant(torch.float32, "mixed", change=_mixed(torch.float32, torch.float16)),
    "int32 with bool": Variant(torch.int32, "mixed", change=_mixed(torch.int32, torch.bool)),
    "int64 with 2.5": Variant(torch.int64, "mixed", number=2.5),
    "float16 with 3": Variant(torch.float16, "mixed", number=3),
    "bool with 2": Variant(torch.bool, "mixed", number=2),
    "dynamic float32": Variant(torch.float32, "dynamic"),
}


class Case(NamedTuple):
    op: str
    variant: str
    draw: int
    """The how-manieth draw of that op and variant."""
    function: Callable
    inputs: tuple[torch.Tensor, ...]
    shown: str

    @property
    def name(self):
        return f"{self.op}[{self.variant}]{self.draw}"

    @property
    def is_dynamic(self):
        return VARIANTS[self.variant].family == "dynamic"


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {each.full_name: each for each in op_db if not each.full_name.startswith(LEFT_OUT)}


def cases_of(op, *, times=1, seed=0):
    """`times` multiplies the number of samples, and above 1 gives rare ops every variant."""
    is_rare = times == 1 and op.startswith(RARE)
    for name in ("float32", "tiny float32", "int64") if is_rare else VARIANTS:
        yield from itertools.islice(_draws(op, name, seed), 1 if is_rare else VARIANTS[name].samples * times)


def _draws(op, name, seed):
    info, variant = op_infos()[op], VARIANTS[name]
    if variant.drawn_in not in info.supported_dtypes("cpu") or (variant.change and op in _SIZED_BY_VALUES):
        return
    if variant.number is not None and not hasattr(info, "rhs_make_tensor_kwargs"):
        return
    torch.manual_seed(seed)
    samples = list(info.sample_inputs_func(info, "cpu", variant.drawn_in, False))
    if not samples:
        return
    random.Random(f"{seed} {op} {name}").shuffle(samples)
    # The first draw is the only one in most dtypes, so it is no empty or 0-d tensor if there is a choice.
    samples.insert(0, samples.pop(min(range(len(samples)), key=lambda at: _is_degenerate(samples[at]))))
    made = filter(None, (_made(info, variant, each) for each in samples))
    for draw, parts in enumerate(made):
        yield Case(op, name, draw, *parts)


def _is_degenerate(sample):
    first = next((each for each in pytree.tree_leaves(sample.input) if torch.is_tensor(each)), None)
    return first is not None and first.numel() < 2


def _without_ties(x):
    """Along any axis that is shorter than 101."""
    places = (torch.arange(size).reshape(-1, *[1] * axis) for axis, size in enumerate(reversed(x.shape)))
    return (sum(places, torch.tensor(0)) * 37 % 101).to(x.dtype)


def _made(info, variant, sample):
    """None where the sample does not suit the variant, or eager rejects it."""
    args = sample.args if variant.number is None else (variant.number, *sample.args[1:])
    leaves, spec = pytree.tree_flatten(((sample.input, *args), sample.kwargs))
    places = [at for at, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    data = [at for at in places if leaves[at].dtype == variant.drawn_in]
    if any(leaves[at].layout != torch.strided for at in places):
        return None
    is_multi_head = info.name == "nn.functional.multi_head_attention_forward"
    if sample.kwargs.get("dropout_p") or (is_multi_head and args[9] and sample.kwargs["training"]):  # random
        return None
    if info.name == "topk":  # eager leaves the order of ties open
        leaves[0] = _without_ties(leaves[0])
    if variant.change and len(data) < (2 if variant.family == "mixed" else 1):
        return None
    for position, at in enumerate(data if variant.change else ()):
        leaves[at] = variant.change(position, leaves[at])
    inputs = tuple(leaves[at].detach().clone(memory_format=torch.contiguous_format) for at in places)
    if variant.family == "dynamic" and not (inputs and inputs[0].dim() and len(inputs[0]) > 1):
        return None

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(at, each) for at, each in enumerate(leaves)], spec)
        return [each for each in pytree.tree_leaves(info.op(*args, **kwargs)) if torch.is_tensor(each)]

    try:
        if not function(*(each.clone() for each in inputs)):
            return None
    except Exception:
        return None
    shown = pytree.tree_map_only(
        torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", pytree.tree_unflatten(leaves, spec)
    )
    return function, inputs, str(shown).replace("'", "")
