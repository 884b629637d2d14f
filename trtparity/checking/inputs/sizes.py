"""The sizes at which a program with dynamic axes is checked, and inputs of those sizes."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.arguments import source_name
from trtparity.graph.attention import is_attention_mask
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import assumed_maximum, called_range, formula, shape_env_of
from trtparity.report import text

MOST_BYTES = 16 * 2**20
"""Resizing lets no tensor grow past this, or past four times the largest at the given inputs."""

Point = dict[Any, int]
"""A value for each of the program's size symbols."""


def user_inputs(program: ExportedProgram) -> list[Node]:
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]


def shapes_of(inputs: Sequence[Any]) -> list[list[int]]:
    return [list(each.shape) for each in inputs if isinstance(each, torch.Tensor)]


def _resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Crops the values, or repeats each in its place. So ids and masks stay valid, and offsets sorted."""
    for axis, size in sorted(enumerate(shape), key=lambda each: each[1] > x.shape[each[0]]):  # crop first
        if size != x.shape[axis]:
            places = torch.arange(size, device=x.device) * min(size, x.shape[axis]) // max(size, 1)
            if _is_shuffled(x, axis):  # it then still sorts what it sorted
                x = x.argsort(axis).index_select(axis, places).argsort(dim=axis, stable=True).to(x.dtype)
            else:
                x = x.index_select(axis, places)
    return x


def _is_shuffled(x: torch.Tensor, axis: int) -> bool:
    """Whether it holds each index of that axis once, and out of order."""
    if x.dtype not in (torch.int32, torch.int64) or x.shape[axis] < 3:
        return False
    rows, in_order = x.movedim(axis, -1), torch.arange(x.shape[axis], device=x.device)
    return bool((rows.sort().values == in_order).all() and (rows != in_order).any())


def _at(size: Any, point: Point) -> int:
    """Zero for a size that depends on data."""
    if isinstance(size, int):
        return size
    return int(size.xreplace(point)) if size.free_symbols <= point.keys() else 0


def _of_named_dims(program: ExportedProgram) -> set[Any]:
    """The symbols whose minimum is the user's own. A loaded program has lost that information."""
    if (shape_env := shape_env_of(program.graph.nodes)) is None:
        return set()
    named, sources = shape_env.source_name_to_debug_name, shape_env.var_to_sources
    return {symbol for symbol in sources if any(source_name(each) in named for each in sources[symbol])}


class _Axis(NamedTuple):
    smallest: int
    given: int
    largest: int

    def odd_sizes(self) -> list[int]:
        """A few, from the given size up, and then down."""
        upward = range(self.given | 1, self.largest + 1, 2)[:16]
        return [*upward, *range((self.given | 1) - 2, self.smallest - 1, -2)[:16]] or [self.given]


class Sizes:
    """Make it before the compile, which may freeze a size that the program declares dynamic."""

    def __init__(self, program: ExportedProgram, inputs: Sequence[Any]) -> None:
        self.notes: list[str] = []
        """Report notes on the sizes that were left out."""
        self.limits: list[str] = []
        """Report notes on the axes whose maximum was assumed."""
        self._has_skipped = False
        self._inputs, self._ranges = inputs, dict(program.range_constraints)
        self._declared = [node.meta.get("val") for node in user_inputs(program)]
        declared = dict(enumerate(self._declared))
        self._shapes = {
            at: list(map(formula, each.shape))
            for at, each in declared.items()
            if isinstance(each, torch.Tensor)
        }
        self._numbers = {at: formula(each) for at, each in declared.items() if isinstance(each, torch.SymInt)}
        sized = {**self._shapes, **{at: [each] for at, each in self._numbers.items()}}
        self.declared = {node.name: sized[at] for at, node in enumerate(user_inputs(program)) if at in sized}
        """The sizes of each input by its name. An input that is a size has that one."""
        self.profiles: Sequence[Sequence[Mapping[Any, int]]] = ()
        """With these, only their shapes are tried."""
        self.are_shipped = False
        """Then an axis without a maximum is tried at the largest size that the engines take."""
        self._given = self._point_of(inputs)
        tensors = ((at, node) for at, node in enumerate(user_inputs(program)) if self._shapes.get(at))
        self._masks = [at for at, node in tensors if is_attention_mask(node, inputs[at])]
        self._named = _of_named_dims(program)
        # Eager's `embedding_bag` may end the process if it gets indices and no offsets.
        self._may_be_empty = not any("embedding_bag" in str(node.target) for node in program.graph.nodes)
        self._byte_counts = _dynamic_byte_counts(program) if self._given else set()

    def _dynamic_sizes(self, inputs: Sequence[Any]) -> Iterator[tuple[Any, int]]:
        for at, shape in self._shapes.items():
            pairs = zip(shape, inputs[at].shape, strict=True)
            yield from (pair for pair in pairs if getattr(pair[0], "free_symbols", None))

    def is_frozen(self) -> bool:
        """Whether tracing has since tied a dynamic size to the value that it had in the example."""
        sizes = (formula(size) for each in self._declared for size in getattr(each, "shape", ()))
        return bool(
            self._given.keys() - {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
        )

    def is_too_wide(self) -> bool:
        """TensorRT holds a size in 32 bits."""
        return any(self._axis([symbol]).largest >= 2**31 for symbol in self._given)

    def _point_of(self, inputs: Sequence[Any]) -> Point:
        import sympy

        point: Point = {}
        for size, actual in self._dynamic_sizes(inputs):
            if len(unknown := size.free_symbols - point.keys()) == 1:
                symbol = unknown.pop()
                if not (solutions := [actual] if size == symbol else sympy.solve(size.subs(point) - actual)):
                    raise ValueError(
                        f"the shapes {text.shapes(shapes_of(inputs))} are outside the program's dynamic "
                        f"shapes, where a size of {actual} must be {size}; pass other inputs"
                    )
                point[symbol] = int(solutions[0])
        return point

    def allows(self, inputs: Sequence[Any]) -> bool:
        """Whether the inputs' sizes are in their ranges, and fit each other. Export starts a range at 2."""
        point = self._point_of(inputs)
        ranges = ((self._ranges[symbol], size) for symbol, size in point.items() if symbol in self._ranges)
        fit = all(size.xreplace(point) == actual for size, actual in self._dynamic_sizes(inputs))
        return fit and all(each.lower <= max(size, 2) and size <= each.upper for each, size in ranges)

    def assign(self, point: Point, name: str, shape: Sequence[int]) -> str | None:
        """Adds to `point` what it takes for an input to have that shape, or says why it cannot."""
        import sympy

        for axis, (size, wanted) in enumerate(zip(self.declared[name], shape, strict=True)):
            unknown: set[Any] = getattr(size, "free_symbols", set()) - point.keys()
            if len(unknown) == 1:
                (symbol,) = unknown
                low, high = self._range(symbol)
                first, last = sorted(_at(size, {**point, symbol: each}) for each in (low, high))
                if wanted < 1:
                    return f"a profile's sizes start at 1, and its axis {axis} at {first}"
                if not first <= wanted <= last:
                    return f"its axis {axis} was exported for {first} to {last}; widen that Dim"
                if not (solutions := sympy.solve(size.subs(point) - wanted)):
                    second = _at(size, {**point, symbol: low + 1})
                    return f"its axis {axis} was exported for {first}, {second} and so on; pass one of those"
                point[symbol] = int(solutions[0])
            if len(unknown) <= 1 and _at(size, point) != wanted:
                cause = "was exported as static" if isinstance(size, int) else "follows from other sizes"
                return f"its axis {axis} {cause}, and is {_at(size, point)} there"
        return None

    def _range(self, symbol: Any) -> tuple[int, int]:
        """The sizes that an engine takes for the symbol, which exclude 0."""
        if symbol not in self._ranges:
            return 1, 2**31 - 1
        bounds = called_range(self._ranges[symbol])
        return int(max(bounds.lower, 1)), int(min(bounds.upper, 2**31 - 1))

    def completed(self, points: list[Point]) -> list[Point]:
        """Gives each symbol that a profile omits the sizes of one with the same example, or its range."""
        examples, named = self._symbols_in(self._inputs), list(points[0])
        for symbol in examples.keys() - set(named):
            low, high = self._range(symbol)
            own = low, examples[symbol], high if high < 2**31 - 1 else assumed_maximum(1, examples[symbol])
            twin = next((each for each in named if examples[each] == examples[symbol]), None)
            for point, size in zip(points, own, strict=True):
                point[symbol] = size if twin is None or self._range(twin) != (low, high) else point[twin]
        return points

    def _symbols_in(self, inputs: Sequence[Any]) -> Point:
        numbers = {
            each: inputs[at] for at, each in self._numbers.items() if getattr(each, "is_Symbol", False)
        }
        return numbers | self._point_of(inputs)

    def profile_of(self, inputs: Sequence[Any]) -> int | None:
        """The index of the first profile that covers the inputs. By default an engine has one profile."""
        sizes = self._symbols_in(inputs).items()
        holding = (
            at
            for at, (low, _, high) in enumerate(self.profiles)
            if all(low[x] <= size <= high[x] for x, size in sizes)
        )
        return next(holding, None) if self.profiles else 0

    def shapes_in(self, profile: Sequence[Mapping[Any, int]]) -> dict[str, list[list[int]]]:
        dynamic = {
            name: shape for name, shape in self.declared.items() if not all(isinstance(x, int) for x in shape)
        }
        return {
            name: [[_at(size, dict(point)) for size in shape] for point in profile]
            for name, shape in dynamic.items()
        }

    def others(self, accepts: Callable[[list[Any]], bool]) -> Iterator[list[Any]]:
        """Resized inputs, one set at a time. `accepts` says whether the model and its program take some."""
        if not all(actual for _, actual in self._dynamic_sizes(self._inputs)):
            self.notes.append("no other size was checked, since an empty input has no values to repeat")
        elif self.profiles:
            points = (dict(point) for profile in self.profiles for point in profile)
            yield from (self.inputs_at(self._capped(point)) for point in points)
        else:
            if self._given:
                yield from map(self.inputs_at, self._points(self._groups(accepts)))
            yield from self._with_other_numbers()

    def assumed_limits(self) -> list[str]:
        """`limits`, where no other size is tried."""
        for symbol in self._given:
            if not self.profiles and symbol in self._ranges and not self._ranges[symbol].upper.is_Integer:
                self._at_the_assumed_maximum([symbol])
        return self.limits

    def _with_other_numbers(self) -> Iterator[list[Any]]:
        """The inputs with one dynamic integer argument, which is not a size, changed by 1."""
        for at, symbol in self._numbers.items():
            if symbol in self._ranges and symbol not in self._given:
                other = self._inputs[at] + (1 if self._inputs[at] < self._ranges[symbol].upper else -1)
                yield [*self._inputs[:at], other, *self._inputs[at + 1 :]]

    def is_below_a_range(self, inputs: Sequence[Any]) -> bool:
        sizes = self._point_of(inputs).items()
        return any(each in self._ranges and size < self._ranges[each].lower for each, size in sizes)

    def skip(self, inputs: Sequence[Any], reason: str) -> None:
        self._has_skipped = True
        self.notes.append(f"the shapes {text.shapes(shapes_of(inputs))} were skipped: {reason}")

    def inputs_at(self, point: Point) -> list[Any]:
        inputs = dict(enumerate(self._inputs))
        inputs |= {
            at: _resized(inputs[at], each)
            for at, each in zip(self._shapes, self._shapes_at(point), strict=True)
        }
        for at in self._masks:
            if inputs[at].shape[-1] == 1 < self._inputs[at].shape[-1]:  # cropping may leave only padding
                inputs[at] = torch.ones_like(inputs[at])
        inputs |= {at: _at(each, point) or inputs[at] for at, each in self._numbers.items()}
        return list(inputs.values())

    def _groups(self, accepts: Callable[[list[Any]], bool]) -> list[list[Any]]:
        """The symbols that must move together. Export separates many, such as a mask's from its ids'."""

        def may_move(group: list[Any]) -> bool:
            axis = self._axis(group)
            size = (
                min(2 * axis.given, axis.largest)
                if axis.largest > axis.given
                else max(axis.given // 2, axis.smallest)
            )
            return accepts(self.inputs_at(self._given | dict.fromkeys(group, size)))

        groups, waiting = [], list(self._given)
        while waiting:
            first = waiting[0]
            group = [each for each in waiting if self._given[each] == self._given[first]]
            if len(group) == 1 or may_move([first]):
                group = [first]
            for other in group[1:]:
                if len(fewer := [each for each in group if each != other]) > 1 and may_move(fewer):
                    group = fewer
            groups.append(group)
            waiting = [each for each in waiting if each not in group]
        return groups

    def _shapes_at(self, point: Point) -> list[list[int]]:
        return [[_at(size, point) for size in shape] for shape in self._shapes.values()]

    def _axis(self, group: Sequence[Any]) -> _Axis:
        """The sizes to try: from at least 1, up to the maximum or else twice the given size."""
        given = self._given[group[0]]
        if not all(each in self._ranges for each in group):
            return _Axis(given, given, given)
        ranges = [self._ranges[each] for each in group]
        largest = min((int(each.upper) for each in ranges if each.upper.is_Integer), default=2 * given)
        return _Axis(max(1, *(int(each.lower) for each in ranges)), given, largest)

    def _points(self, groups: list[list[Any]]) -> Iterator[Point]:
        """All axes at each end; each alone at its largest; all at odd sizes that differ; each at 1 or 0."""
        axes = {tuple(group): self._axis(group) for group in groups}
        smallest, largest = ({group: axis[end] for group, axis in axes.items()} for end in (0, -1))
        chosen = [
            smallest,
            largest,
            *({**smallest, group: largest[group]} for group in axes if len(axes) > 1),
        ]
        if len(axes) > 1 or not any(axis.given % 2 or axis.largest % 2 for axis in axes.values()):
            odd: dict[Any, int] = {}
            chosen.append(odd)
            for group, axis in axes.items():
                odd[group] = min(axis.odd_sizes(), key=lambda size: size in odd.values())
        for sizes in chosen:
            yield self._capped({symbol: size for group, size in sizes.items() for symbol in group})
        if self._has_skipped:  # one axis that cannot move must not pin the others
            for group in axes:
                yield self._capped(self._given | dict.fromkeys(group, largest[group]))
        for group in (each for each in axes if all(symbol in self._ranges for symbol in each)):
            ranges = [self._ranges[each] for each in group]
            if self._may_be_empty and all(each.lower <= 0 for each in ranges):
                yield self._given | dict.fromkeys(group, 0)
            elif all(each.lower == 2 for each in ranges) and self._named.isdisjoint(group):
                yield self._given | dict.fromkeys(group, 1)  # `Dim.DYNAMIC` starts at 2, and its engine at 1
            if self.are_shipped and not any(each.upper.is_Integer for each in ranges):
                yield self._at_the_assumed_maximum(group)

    def _at_the_assumed_maximum(self, group: Sequence[Any]) -> Point:
        most = min(assumed_maximum(self._range(each)[0], self._given[each]) for each in group)
        name, axis = next(
            (name, axis)
            for name, shape in self.declared.items()
            for axis, size in enumerate(shape)
            if group[0] in getattr(size, "free_symbols", ())
        )
        largest = _at(self.declared[name][axis], self._given | dict.fromkeys(group, most))
        self.limits.append(f"axis {axis} of {name} has no max, so the engines take up to {largest:,}")
        return self._capped(self._given | dict.fromkeys(group, most))

    def _largest_tensor(self, point: Point) -> int:
        return max((_at(count, point) for count in self._byte_counts), default=0)

    def _capped(self, point: Point) -> Point:
        limit = max(MOST_BYTES, 4 * self._largest_tensor(self._given))
        if self._largest_tensor(point) <= limit:
            return point

        def at(cap: int) -> Point:
            return {
                symbol: min(size, max(cap, self._given.get(symbol, size))) for symbol, size in point.items()
            }

        caps = range(min(max(point.values()), limit) + 1)
        capped = at(bisect.bisect(caps, limit, key=lambda cap: self._largest_tensor(at(cap))) - 1)
        asked, checked = (text.shapes(self._shapes_at(each)) for each in (point, capped))
        self.notes.append(
            f"the shapes {asked} were capped at {checked}, so that no tensor takes over {limit >> 20} MiB"
        )
        return capped


def _dynamic_byte_counts(program: ExportedProgram) -> set[Any]:
    """The bytes of each tensor that grows with a dynamic size, and of each attention's scores."""
    counts: list[Any] = []
    for node in program.graph.nodes:
        values = (each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
        counts += [math.prod(each.shape) * each.itemsize for each in values]
        if layer_kind(node) == "attention":
            query, key, _ = map(value_of, factors(node))
            counts.append(math.prod(query.shape[:-1]) * key.shape[-2] * 4)
    return {formula(each) for each in counts if isinstance(each, torch.SymInt)}
