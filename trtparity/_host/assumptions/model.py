"""What is known of the model behind a program, where the plugin saw its export."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._guards import CompileContext
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch.export import ExportedProgram

from trtparity._host.assumptions.formulas import holds
from trtparity._host.assumptions.hidden_state import Changes
from trtparity.graph.borrowing import borrowed
from trtparity.graph.sizes import Point, formula, shape_env_of

Lend = Callable[[bool], AbstractContextManager[Any]]
"""Gives the model for some calls, and undoes what they change.

It takes whether they write to parameters, which it otherwise need not copy."""

_COMPARISONS = {f"__{name.lower()}__": getattr(sympy, name) for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")}
_CHOICES = dict.fromkeys(("__sym_min__", "__sym_max__"), sympy.Lt)
COMPARING_METHODS = _COMPARISONS | _CHOICES


@dataclass
class Model:
    lend: Lend | None = None
    changes: Changes = field(default_factory=Changes)
    comparisons: set[tuple[Any, Any, Any]] = field(default_factory=set)
    """Those of sizes that its Python code made: the relation, and the formulas of both sides."""
    choices: set[tuple[Any, Any, Any]] = field(default_factory=set)
    """Those of its `min` and `max`. They decide a path only below 2: export takes `min(n, 2)` for 2."""
    has_dynamo_parts: bool = False
    """As in a strict export, or the body of a `cond`. There, an op's comparisons look like the model's."""
    asked_ranges: dict[Any, tuple[int, int, int]] = field(default_factory=dict)
    """The least, the usual and the largest value of each size symbol, if it was exported for `Input`s."""
    at_least_two: set[Any] = field(default_factory=set)
    """The size symbols that are refused at 1, so that the engines' profiles start above it."""

    def answers(self, shape_env: Any, example: Point, *, with_choices: bool) -> list[Any]:
        """Each comparison of the arguments' sizes, or its negation: whichever holds at the example."""
        tests = (
            relation(shape_env.replace(left), shape_env.replace(right), evaluate=False)
            for relation, left, right in self.comparisons.union(self.choices if with_choices else ())
        )
        of_sizes = (each for each in tests if each.free_symbols and each.free_symbols <= example.keys())
        return sorted({each if holds(each, example) else each.negated for each in of_sizes}, key=str)


_models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
"""By the `ShapeEnv`, which all copies of a program share."""


def model_of(shape_env: Any) -> Model:
    return _models.setdefault(shape_env, Model())


@contextmanager
def _lend_module(module: torch.nn.Module, writes_parameters: bool) -> Iterator[torch.nn.Module]:
    with borrowed([module], tracing=not writes_parameters):
        yield module


def note_model(
    program: ExportedProgram,
    owner: Any,
    lend: Callable[[Any, bool], AbstractContextManager[Any]] = _lend_module,
    changes: Changes | None = None,
) -> None:
    """`owner` is the model, or holds it. The note ends with it: a compiled module must not keep it."""
    if shape_env := shape_env_of(program.graph.nodes):
        model, reference = model_of(shape_env), weakref.ref(owner)
        model.lend = lambda writes_parameters: lend(reference(), writes_parameters)
        model.changes = changes or Changes()
        weakref.finalize(owner, setattr, model, "lend", None)


def note_comparison(name: str, size: Any, other: Any) -> None:
    """`name` is that of the method which was called, one of `COMPARING_METHODS`."""
    if name in _CHOICES and isinstance(other, int) and other <= 1:  # as in each stride that PyTorch computes
        return
    model = model_of(size.node.shape_env)
    if CompileContext.try_get() is not None:
        model.has_dynamo_parts = True
    # Export's tracer is off while an op runs, and its function modes are off during any call into PyTorch.
    elif _get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY) is not None and (
        torch._C._len_torch_function_stack() > 0 or name in _CHOICES
    ):
        sides = sympy.sympify(formula(size)), sympy.sympify(formula(other) * 1)
        (model.choices if name in _CHOICES else model.comparisons).add((COMPARING_METHODS[name], *sides))
