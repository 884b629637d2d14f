"""How many elements a planned kernel's tensors have at the given input sizes.

The plan leaves each dynamic size open. It also renames, reshapes and transposes the network's tensors, but
keeps their static sizes, so by those each is matched with a tensor of the layers that the kernel computes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trtparity._host.builder.kernel_plan import Operand, PlannedKernel
from trtparity._host.builder.layers import inputs_of, layer_type

Shape = Sequence[int]

_PADDED = 3
"""The distance of a tensor that the builder pads, to align it."""


class _Sized(NamedTuple):
    declared: Shape
    """A dynamic size is -1."""
    actual: Shape
    bits: float


class KernelSizes:
    """Call `elements` for an engine's kernels in their order: a later one reuses earlier answers."""

    def __init__(self, layers: Sequence[Any], shapes: Mapping[str, Shape]) -> None:
        self._layers, self._shapes = layers, shapes
        self._users = Counter(each.name for layer in layers for each in inputs_of(layer))
        self._seen: dict[tuple[str, int], int] = {}
        self._all = self._sized(each for layer in layers for each in (*inputs_of(layer), *_outputs(layer)))

    def elements(self, kernel: PlannedKernel) -> list[int | None]:
        """The element counts of its inputs, constants and outputs; None where no network tensor fits."""
        own = [self._layers[index] for index in kernel.layers]
        read = [each for layer in own for each in inputs_of(layer)]
        written = [each for layer in own for each in _outputs(layer)]
        made, uses = {each.name for each in written}, Counter(each.name for each in read)
        entering = self._sized(each for each in read if each.name not in made)
        leaving = self._sized(each for each in written if not 0 < self._users[each.name] == uses[each.name])
        inner, added = self._sized([*read, *written]), list(self._of_the_builder(kernel))
        entering, leaving = [*entering, *added], [*leaving, *added]
        counts = [self._count(each, entering, inner) for each in (*kernel.inputs, *kernel.constants)]
        given = zip(kernel.inputs, counts, strict=False)
        inner += [
            _Sized(each.shape, [count], each.bits) for each, count in given if count and -1 in each.shape
        ]
        return [*counts, *(self._count(each, leaving, inner) for each in kernel.outputs)]

    def _count(self, operand: Operand, at_the_edge: list[_Sized], inner: list[_Sized]) -> int | None:
        if -1 not in operand.shape:
            return math.prod(operand.shape)
        key = operand.name, math.prod(_static(operand.shape).elements())  # a slice keeps its tensor's name
        for candidates in ([*at_the_edge, *inner], self._all):
            if key in self._seen:
                break
            ranked = [
                (distance >= _PADDED, each not in at_the_edge, distance, each.bits != operand.bits, -count)
                for each in candidates
                for distance, count in _fits(operand.shape, each)
            ]
            if ranked:
                self._seen[key] = -min(ranked)[-1]
        return self._seen.get(key)

    def _sized(self, tensors: Iterable[Any]) -> list[_Sized]:
        known = (each for each in tensors if each.name in self._shapes)
        sized = (
            _Sized(_declared(each), self._shapes[each.name], 8 * (each.dtype.itemsize or 1)) for each in known
        )
        return [each for each in sized if -1 in each.declared]

    def _of_the_builder(self, kernel: PlannedKernel) -> Iterator[_Sized]:
        """Tensors that no network has: of merged matmuls, and the scores of an attention that is split up."""
        layers = [self._layers[index] for index in kernel.layers]
        products = self._sized(each.get_output(0) for each in layers if layer_type(each) == "MATRIX_MULTIPLY")
        if len(products) > 1:
            (declared, actual, bits), width = products[0], sum(each.actual[-1] for each in products)
            yield _Sized([*declared[:-1], width], [*actual[:-1], width], bits)
            yield _Sized([len(products), *declared], [len(products), *actual], bits)
        for index in (each for each in kernel.layers if layer_type(self._layers[each]) == "ATTENTION_OUTPUT"):
            layer = self._layers[index - 1]  # an attention is an input layer, and then an output layer
            for query in self._sized([layer.get_input(0)]):
                key, heads = layer.get_input(1), query.declared[:-2]
                rows = [-1 if -1 in heads else math.prod(heads), query.declared[-2]]
                yield _Sized(rows, query.actual[:-1], query.bits)
                if key.name in self._shapes:
                    scores = [*query.actual[:-1], self._shapes[key.name][-2]]
                    yield _Sized([*rows, *_declared(key)[-2:-1]], scores, query.bits)


def _outputs(layer: Any) -> list[Any]:
    return list(map(layer.get_output, range(layer.num_outputs)))


def _declared(tensor: Any) -> Shape:
    try:
        return tuple(tensor.shape)
    except (RuntimeError, ValueError):  # TensorRT gives no shape where a scan's result is a size
        return ()


def _static(shape: Shape) -> Counter[int]:
    return Counter(size for size in shape if size not in (1, -1))


def _fits(planned: Shape, tensor: _Sized) -> Iterator[tuple[int, int]]:
    """How far the tensor is from the planned one, and the count that follows; nothing if it cannot be it."""
    ours, theirs, count = _static(planned), _static(tensor.declared), math.prod(tensor.actual)
    our_product, their_product = math.prod(ours.elements()), math.prod(theirs.elements())
    if ours and ours <= theirs:
        yield 0, count
    elif ours == theirs:
        yield int(planned.count(-1) != tensor.declared.count(-1)), count
    elif not our_product or their_product % our_product == 0:
        yield 2, count
    elif our_product > their_product > 0 and ours.total() == theirs.total():
        yield _PADDED, count // their_product * our_product
    elif planned[-1] > 0 and -1 in planned and tuple(planned[:-1]) == tuple(tensor.declared[:-1]):
        yield _PADDED + 1, math.prod(tensor.actual[:-1]) * planned[-1]  # as a scatter's coordinates
