"""The dynamic sizes of a call, and how a condition names them.

A condition is a Python expression in which `args` holds the flat arguments.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from trtparity._host.assumptions.condition_source import first_failure, in_words
from trtparity.graph.sizes import (
    SYMBOLIC,
    Point,
    called_range,
    formula,
    number_at,
    shape_at,
    shape_env_of,
    symbol_example,
)

_ON_LAYOUT = re.compile(r"\.(stride\(\)|storage_offset\(\)|_base\b)")


def _untestable(assumption: Any) -> ValueError:
    return ValueError(
        f"torch.export traced the model for {assumption}, which cannot be told from the shapes of the "
        "arguments; make the axes that it names static, or give each a Dim of its own"
    )


class Arguments:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
        self.nodes = [node for node, spec in specs if spec.kind.name == "USER_INPUT"]
        self.values = [node.meta.get("val") for node in self.nodes]
        self.sizes: dict[str, Any] = {}
        """Each dynamic axis and integer, by its name in a condition."""
        for at, value in enumerate(self.values):
            if isinstance(value, torch.SymInt):
                self.sizes[f"args[{at}]"] = value
            for axis, size in enumerate(getattr(value, "shape", ())):
                if isinstance(size, torch.SymInt):
                    self.sizes[f"args[{at}].shape[{axis}]"] = size
        self.shape_env: Any = shape_env_of(program.graph.nodes)
        self._names: dict[Any, Any] = {}
        self.relations = list(self._read_relations())
        """Between sizes that share a `Dim`, and the range of each integer."""
        self.example = {each: self._example_of(each) for each in self._names}
        axes = free_symbols([each for name, each in self.sizes.items() if ".shape" in name])
        self.axes = [each for each in self._names if each in axes]
        """The symbols that are not just an integer argument."""

    def _example_of(self, symbol: Any) -> int:
        hint = symbol_example(self.shape_env, symbol)
        low, high = self.range_of(symbol)
        return min(max(low, 2), high) if hint is None else hint

    def range_of(self, symbol: Any) -> tuple[int, int]:
        """TensorRT holds a size in 32 bits."""
        bounds = called_range(self.shape_env.var_to_range[symbol])
        return int(max(bounds.lower, -(2**31))), int(min(bounds.upper, 2**31 - 1))

    def _read_relations(self) -> Iterator[str]:
        known = self._names
        for name, number in sorted(self.sizes.items(), key=lambda each: not formula(each[1]).is_Symbol):
            size = formula(number)
            if ".shape" not in name and (bounds := self._program.range_constraints.get(size)):
                ends = (">=", bounds.lower), ("<=", bounds.upper)
                yield from (f"{name} {sign} {end}" for sign, end in ends if end.is_Integer)
            unknown = size.free_symbols - known.keys()
            if not unknown:
                yield f"{name} == {self.spell(size)}"
            elif len(unknown) == 1 and (line := size.as_poly(*unknown)) and line.degree() == 1:
                step, start = map(self.spell, line.all_coeffs())
                solved = name if size.is_Symbol else f"(({name} - ({start})) // ({step}))"
                known[unknown.pop()] = sympy.Symbol(solved, integer=True)
                if step != "1":
                    yield f"({name} - ({start})) % ({step}) == 0"
            else:
                raise _untestable(f"{self.in_words(name)} == {size}")

    def spell(self, expression: Any) -> str:
        if not expression.free_symbols <= self._names.keys():
            raise _untestable(expression)
        printer = type("Printer", (PythonPrinter,), {"_print_Symbol": lambda _, x: self._names[x].name})
        return str(printer().doprint(expression))

    def is_on_layout(self, guard: Any) -> bool:
        """Whether it is about an argument's strides, which are no part of the call."""
        others = guard.free_symbols - self._names.keys()
        sources = (self.shape_env.var_to_sources.get(each) for each in others)
        return bool(others) and all(each and _ON_LAYOUT.search(source_name(each[0])) for each in sources)

    def read_stored(self, guards: Iterable[str]) -> Iterator[str]:
        """A loaded program has its guards as code, in which `L` holds the model's parameters."""
        call: Any = self._program.module_call_graph[0].signature
        args, kwargs = call.in_spec.unflatten(range(len(self.values)))
        roots = {re.escape(f"L['flat_args'][{at}]"): at for at in range(len(self.values))}
        names = [name for name in call.forward_arg_names or () if name not in kwargs]
        for name, nested in [*zip(names, args, strict=False), *kwargs.items()]:
            spellings = [f"L[{name!r}]"]
            if packed := re.fullmatch(r"(\w+)_(\d+)", name):  # one of `*args`
                spellings.append(f"L[{packed[1]!r}][{packed[2]}]")
            patterns = list(map(re.escape, spellings))
            if name in kwargs:  # one of `**kwargs`, whatever the model calls that
                patterns.append(rf"L\['(?!(?:{'|'.join([*names, *kwargs])})')\w+'\]\[{name!r}\]")
            for path, at in pytree.tree_leaves_with_path(nested):
                roots |= {each + re.escape(pytree.keystr(path)): at for each in patterns}
        for guard in (each for each in guards if not _ON_LAYOUT.search(each)):
            condition = guard.replace(".size()[", ".shape[")
            for pattern in sorted(roots, key=len, reverse=True):
                condition = re.sub(pattern, f"args[{roots[pattern]}]", condition)
            if re.search(r"\bL\[|args\[\d+\](?!\.shape\[)[.\[]", condition):
                raise _untestable(guard)
            yield condition

    def satisfy(self, conditions: Iterable[str], point: Point) -> bool:
        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return SimpleNamespace(shape=shape_at(value, point))
            return number_at(value, point) if isinstance(value, SYMBOLIC) else value

        return first_failure(tuple(conditions), list(map(stand_in, self.values))) is None

    def in_words(self, condition: str) -> str:
        return in_words(condition, [node.name for node in self.nodes])


def source_name(source: Any) -> str:
    """It is a method before PyTorch 2.10."""
    return str(source.name() if callable(source.name) else source.name)
