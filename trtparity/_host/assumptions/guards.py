"""Sorts export's guards: one is dropped only where an op asked it, and the graph is right where it fails.

Most such guards chose a tensor's strides, which an engine does not have.
"""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.export import ExportedProgram
from torch.fx import map_arg
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.functions import Mod, PythonMod

from trtparity._host.assumptions.arguments import Arguments, source_name
from trtparity._host.assumptions.axioms import forget
from trtparity._host.assumptions.evidence import Evidence
from trtparity._host.assumptions.formulas import as_function, holds, value_at
from trtparity._host.patching import replaced
from trtparity.graph.calls import graph_modules
from trtparity.graph.node_shapes import distinct_nodes
from trtparity.graph.sizes import Point, fake_mode_of

_MOST_POINTS = 2048
"""At so many sizes, a guard is evaluated in search of those at which it fails."""
_STORES_GUARDS = torch.__version__ >= (2, 9)  # type: ignore[operator]


class Guards:
    def __init__(self, program: ExportedProgram, arguments: Arguments, evidence: Evidence) -> None:
        self._program, self._arguments, self._evidence = program, arguments, evidence
        self._shape_env = arguments.shape_env
        self._agreeing: list[Point] = []

    def conditions(self, exported_count: int) -> Iterator[str]:
        """The first `exported_count` guards are the program's, and its decompositions have added the rest."""
        arguments, recorded = self._arguments, list(self._shape_env.guards)
        stored = set(self._program._guards_code if _STORES_GUARDS else ())
        codes = list(map(self._code_of, recorded))
        yield from arguments.read_stored(sorted(stored - set(codes)))

        guards: dict[Any, Any] = {}  # and each one's place in the code, if export itself made it
        for at, (guard, code) in enumerate(zip(recorded, codes, strict=True)):
            is_exports = code in stored if _STORES_GUARDS else at < exported_count
            test = self._shape_env.replace(guard.expr)
            if test is not sympy.true and not arguments.is_on_layout(test):
                guards.setdefault(test, guard.sloc.framework_loc if is_exports else None)
        spelt = {test: arguments.spell(test) for test in guards}
        self._equalities = [test for test, place in guards.items() if _is_a_needed_equality(test, place)]
        dropped = set()
        for test, place in guards.items():
            failing = [] if test in self._equalities else list(self._where_it_fails(test))
            if test in self._equalities or not self._decides_nothing(test, place, failing):
                yield spelt[test]
                continue
            # Export records no guard for what the model asks afterwards, if the dropped one implies it.
            traced = list(filter(self._has_no_small_size, failing))
            implied = (x for x in self._evidence.answers if not all(holds(x, each) for each in traced))
            yield from (f"{spelt[test]} or {arguments.spell(each)}" for each in implied)
            if traced:
                dropped.add(test)
        forget(self._shape_env, dropped)

    def _has_no_small_size(self, point: Point) -> bool:
        """Sizes 0 and 1 have no guard in most programs, and are judged apart."""
        return all(point[axis] >= 2 for axis in self._arguments.axes)

    def _code_of(self, guard: Any) -> str | None:
        """As `ExportedProgram` stores it."""
        sources = self._shape_env.var_to_sources
        if not all(sources.get(each) for each in guard.expr.free_symbols):
            return None
        return str(ShapeGuardPythonPrinter(sources, source_name, sources).doprint(guard.expr))

    def _decides_nothing(self, test: Any, place: Any, failing: Sequence[Point]) -> bool:
        evidence = self._evidence
        if not failing:  # which proves it only if every size was tried
            ranges = map(self._arguments.range_of, test.free_symbols)
            return all(high <= _tried_of_each(test) for _, high in ranges)
        samples = _ends_and_middle(failing)
        if place is not None and not all(self._is_asked_by_an_op(place, each) for each in samples):
            return False
        traced = list(filter(self._has_no_small_size, failing))
        if not (allowed := [x for x in traced if all(holds(each, x) for each in evidence.answers)]):
            return not traced
        if not all(map(evidence.keeps_shapes, [*_ends_and_middle(allowed), *_farthest(test, allowed)])):
            return False
        if all(holds(test, each) for each in self._agreeing) and evidence.compare(allowed[0]) == "agrees":
            self._agreeing.append(allowed[0])
        return not all(holds(test, each) for each in self._agreeing)

    def _where_it_fails(self, test: Any) -> Iterator[Point]:
        """The smallest sizes first. Only those that the model's equalities allow."""
        symbols, function = as_function(test)
        numbers = {abs(int(each)) + step for each in test.atoms(sympy.Integer) for step in (-1, 0, 1)}
        tried = []
        for symbol in symbols:
            low, high = self._arguments.range_of(symbol)
            low, example = max(low, 0), self._arguments.example[symbol]
            sizes = {*range(low, low + _tried_of_each(test) + 1), *numbers, example, 2 * example}
            tried.append(sorted(each for each in sizes if low <= each <= high))
        for combination in itertools.islice(itertools.product(*tried), 8 * _MOST_POINTS):
            if not function(*combination):
                point = {**self._arguments.example, **dict(zip(symbols, combination, strict=True))}
                if all(holds(each, point) for each in self._equalities):
                    yield point

    def _is_asked_by_an_op(self, place: Any, point: Point) -> bool:
        """At a point where the guard from that place fails."""
        model, example = self._evidence.model, self._arguments.example
        if model.lend and not model.has_dynamo_parts:  # then the model's own comparisons are all known
            return True
        line = getattr(place, "filename", None), getattr(place, "lineno", None)
        asked = (test for test, lines in self._questions_of_ops if line in lines)
        return any(holds(test, point) != holds(test, example) for test in asked)

    @functools.cached_property
    def _questions_of_ops(self) -> set[tuple[Any, frozenset[Any]]]:
        """What the program's ops ask of their sizes when they run without the model, and from which lines."""
        found, stock_evaluate = set(), self._shape_env.evaluate_sym_node
        mode = fake_mode_of(self._arguments.nodes)

        def evaluate(question: Any, *args: Any, **kwargs: Any) -> Any:
            if question.pytype is bool and question.expr.free_symbols <= self._arguments.example.keys():
                frames = itertools.takewhile(lambda each: each[0] is not here, traceback.walk_stack(None))
                lines = frozenset((frame.f_code.co_filename, number) for frame, number in frames)
                found.add((question.expr, lines))
            return stock_evaluate(question, *args, **kwargs)

        def fresh(value: Any) -> Any:  # a tensor remembers whether it is contiguous
            if not isinstance(value, torch.Tensor):
                return value
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)

        here = sys._getframe()
        graphs = graph_modules(self._program.graph_module)
        with (
            mode,
            enable_python_dispatcher(),
            replaced(mode, "cache_enabled", False),
            replaced(self._shape_env, "evaluate_sym_node", evaluate),
            self._shape_env.suppress_guards(),
            self._shape_env.ignore_fresh_unbacked_symbols(),
        ):
            for node in itertools.chain.from_iterable(map(distinct_nodes, graphs)):
                with suppress(Exception):  # then its guards stay
                    operands = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
                    args, kwargs = map_aggregate(operands, fresh)
                    results = node.target(*args, **kwargs)  # type: ignore[operator]
                    tree_map_only(torch.Tensor, _extract_tensor_metadata, results)  # as the tracer does
        return found


def _is_a_needed_equality(test: Any, place: Any) -> bool:
    """Any but that of a slice which happens to be contiguous, since it covers its axis at the example.

    Once a remainder is 0, PyTorch strikes it from every formula.
    """
    is_on_strides = "contiguous" in getattr(place, "name", "") and not test.has(Mod, PythonMod)
    return bool(place) and test.is_Equality and not is_on_strides


def _tried_of_each(test: Any) -> int:
    return int(_MOST_POINTS ** (1 / max(len(test.free_symbols), 1)))


def _ends_and_middle(points: Sequence[Point]) -> list[Point]:
    return [points[at] for at in sorted({0, len(points) // 2, len(points) - 1})]


def _farthest(test: Any, points: Sequence[Point]) -> list[Point]:
    """From each comparison's boundary, on which both of its answers may mean the same."""
    gaps = (abs(each.lhs - each.rhs) for each in test.atoms(sympy.core.relational.Relational))
    return [max(points, key=functools.partial(value_at, each)) for each in gaps]
