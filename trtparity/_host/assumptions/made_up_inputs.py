"""Inputs on which a model and its graph are compared, at sizes for which the user gave none."""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtparity._host.assumptions.arguments import Arguments
from trtparity.graph.attention import is_attention_mask
from trtparity.graph.sizes import Point, number_at, shape_at

_COMPARISONS = {
    getattr(torch.ops.aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_MOST_SOUGHT = 6
_LARGEST_FLOAT = 100
"""Beside a larger one, such as a mask's, two paths that are equal would round far apart."""


class Fill(NamedTuple):
    """How inputs are made up."""

    integers: tuple[int, int]
    """Their range. Ids, masks and positions take different ones."""
    deviation: float = 1.0
    """That of the floats. Large ones reach a clamp, but also make much of a rounding."""
    sought: tuple[bool, float] | None = None
    """Whether it is for floats, and a value that the model seeks. The last place and every other have it."""


FILLS = (Fill((1, 4)), Fill((0, 2)), Fill((0, 1), deviation=100.0))


class SoughtValues(TorchDispatchMode):
    """Notes the values that code looks for and that no usual fill has, such as a padding token's id."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[tuple[bool, float], None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compare := _COMPARISONS.get(func.overloadpacket):
            self._note(compare, *args[:2])
        return func(*args, **(kwargs or {}))

    def _note(self, compare: Any, x: torch.Tensor, other: Any) -> None:
        if torch.is_tensor(other) and other.numel() != 1:
            return
        number = other.item() if torch.is_tensor(other) else other
        if x.is_floating_point() and compare in (operator.eq, operator.ne) and abs(number) <= _LARGEST_FLOAT:
            self._found[True, number] = None
        elif isinstance(number, int) and not x.is_floating_point():
            near = (number, number + 1, number - 1)
            telling = next((each for each in near if compare(each, number) != compare(1, number)), 1)
            if not 0 <= telling < FILLS[0].integers[1]:
                self._found[False, telling] = None

    def fills(self, arguments: Arguments) -> list[Fill]:
        kinds = {each.is_floating_point() for each in arguments.values if torch.is_tensor(each)}
        return [FILLS[0]._replace(sought=each) for each in self._found if each[0] in kinds][:_MOST_SOUGHT]


def inputs_at(
    program: ExportedProgram, arguments: Arguments, point: Point, fill: Fill | None, seed: int
) -> list[Any] | None:
    """Without `fill`, they are the program's example, cropped or repeated."""
    generator = torch.Generator().manual_seed(seed)
    examples = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
    inputs, made = [], dict[int, torch.Tensor]()
    for node, value, example in itertools.zip_longest(arguments.nodes, arguments.values, examples):
        if not torch.is_tensor(value):
            inputs.append(number_at(value, point))
            continue
        shape = shape_at(value, point)
        if fill is None:
            if example is None or is_fake(example) or not example.numel():
                return None
            x = example.detach().cpu()
            for axis, size in enumerate(shape):
                x = x.index_select(axis, torch.arange(size) % x.shape[axis])
        elif value.is_floating_point() or value.is_complex():
            x = (fill.deviation * torch.randn(shape, generator=generator)).to(value.dtype)
        else:
            x = torch.randint(*fill.integers, shape, generator=generator).to(value.dtype)
        if fill and fill.sought and fill.sought[0] == x.is_floating_point():
            x.view(-1)[(x.numel() - 1) % 2 :: 2] = torch.tensor(fill.sought[1]).to(x.dtype)
        if x.dim() and x.numel() and is_attention_mask(node, example):
            x = x.ne(0).to(x.dtype)
            x[..., -1] = 1
        inputs.append(x if example is None else made.setdefault(id(example), x))  # export merged such twins
    return inputs
