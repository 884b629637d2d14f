"""Loops and conditionals, each as one step of the block around it."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .bindings import optional_dims
from .graph import Node, Region
from .steps import Block, Tap, TapInLoops, Values, failure, unknown

Scheduler = Callable[[list[str], list[Node]], Block]


class ConditionalStep:
    """Runs only the branch that the condition selects."""

    def __init__(self, region: Region, schedule: Scheduler, assertions: list[Node]) -> None:
        exits = region.layers("CONDITIONAL_OUTPUT")
        if assertions:
            raise unknown(assertions[0], "an assertion inside a conditional belongs to neither branch")
        if not (conditions := region.layers("CONDITION")):
            raise failure(exits[0], "its conditional has no condition")
        self.condition = conditions[0].operands[0]
        self.if_true, self.if_false = (schedule([node.operands[i] for node in exits], []) for i in (0, 1))
        self.needs = [self.condition, *self.if_true.needs, *self.if_false.needs]
        self.yields = [node.outputs[0] for node in exits]

    def run(self, values: Values, tap: Tap | None) -> Sequence[Tensor]:
        branch = self.if_true if values[self.condition] else self.if_false
        return branch.run({name: values[name] for name in branch.needs}, tap)


class LoopStep:
    def __init__(self, region: Region, schedule: Scheduler, assertions: list[Node]) -> None:
        self.iterators = region.layers("ITERATOR")
        self.recurrences = region.layers("RECURRENCE")
        self.exits = region.layers("LOOP_OUTPUT")
        self.stacked = [node for node in self.exits if node.layer.kind.name != "LAST_VALUE"]
        limits = {node.layer.kind.name: node.operands[0] for node in region.layers("TRIP_LIMIT")}
        self._check_structure(region, bool(limits))

        self.count = limits.get("COUNT")
        self.condition = schedule([limits["WHILE"]], []) if "WHILE" in limits else None
        carried = [node.operands[1] for node in self.recurrences]
        self.body = schedule([*carried, *(node.operands[0] for node in self.stacked)], assertions)

        entries = [*self.iterators, *self.recurrences]
        used = [
            *([self.count] if self.count else []),
            *(self.condition.needs if self.condition else []),
            *self.body.needs,
            *(node.operands[0] for node in entries),
            *(name for node in self.stacked for name in node.operands[1:]),
        ]
        own = {node.outputs[0] for node in entries}
        self.needs = [name for name in used if name not in own]
        self.yields = [node.outputs[0] for node in self.exits]

    def _check_structure(self, region: Region, has_limit: bool) -> None:
        if not has_limit:
            raise failure(self.exits[0], "its loop has no trip limit")
        for node in self.recurrences:
            if len(node.operands) != 2:
                raise failure(node, "the value for the next trip, input 1, is not set")
        states = {node.outputs[0] for node in self.recurrences}
        for node in self.exits:
            if node.layer.kind.name not in ("LAST_VALUE", "CONCATENATE", "REVERSE"):
                raise unknown(node, f"{node.layer.kind} is not implemented")
            if node.layer.kind.name == "LAST_VALUE" and node.operands[0] not in states:
                raise failure(node, "a last value must come from a recurrence of the same loop")

    def run(self, values: Values, tap: Tap | None) -> Sequence[Tensor]:
        local = {name: values[name] for name in self.needs}
        states = [node.outputs[0] for node in self.recurrences]
        local.update((node.outputs[0], local[node.operands[0]]) for node in self.recurrences)
        sequences = [(node, node.outputs[0], _sequence(node, local)) for node in self.iterators]
        history: list[list[Tensor]] = [[] for _ in self.stacked]
        tap = tap if isinstance(tap, TapInLoops) else None

        for trip in range(int(local[self.count])) if self.count else itertools.count():
            if tap is not None:
                local.update({name: tap(name, local[name]) for name in states})
            exhausted = None
            for node, name, sequence in sequences:
                if trip < sequence.shape[0]:
                    local[name] = sequence[trip]
                else:  # only an error if the condition lets this trip happen
                    exhausted, local[name] = node, sequence.new_zeros(sequence.shape[1:])
            if self.condition is not None and not self.condition.run(local, tap)[0]:
                break
            if exhausted is not None:
                raise failure(exhausted, f"the loop runs past the end of its {trip} elements")
            results = self.body.run(local, tap)
            local.update(zip(states, results, strict=False))
            for slices, value in zip(history, results[len(states) :], strict=False):
                slices.append(value)

        stacks = {
            node: _stack(node, slices, slices[0] if slices else self._blank_slice(node, local), local)
            for node, slices in zip(self.stacked, history, strict=True)
        }
        return [stacks[node] if node in stacks else local[node.operands[0]] for node in self.exits]

    def _blank_slice(self, node: Node, local: Values) -> Tensor:
        """A tensor like those that `node` would have stacked, had the loop run at all."""
        shape = optional_dims(node.layer.get_input(0), "shape")
        if shape is not None and -1 not in shape:
            return torch.zeros(shape, dtype=node.dtypes[0])
        # Only a trial trip can tell a dynamic shape.
        trial = dict(local)
        for iterator in self.iterators:
            sequence = _sequence(iterator, local)
            trial[iterator.outputs[0]] = sequence.new_zeros(sequence.shape[1:])
        return self.body.run(trial)[len(self.recurrences) + self.stacked.index(node)]


def _sequence(iterator: Node, values: Values) -> Tensor:
    """What an iterator walks through, along the first axis."""
    tensor, axis = values[iterator.operands[0]], iterator.layer.axis
    if not 0 <= axis < tensor.ndim:
        raise failure(iterator, f"a tensor of rank {tensor.ndim} has no axis {axis}")
    sequence = tensor.movedim(axis, 0)
    return sequence.flip(0) if iterator.layer.reverse else sequence


def _stack(node: Node, slices: list[Tensor], like: Tensor, values: Values) -> Tensor:
    trips = len(slices)
    length = int(values[node.operands[1]]) if len(node.operands) > 1 else trips
    if length < trips:
        raise failure(node, f"{trips} trips do not fit in a length of {length}")
    if node.layer.kind.name == "REVERSE":
        if length != trips:
            raise unknown(node, "a reversed output that is longer than the loop is not implemented")
        slices = slices[::-1]
    # TensorRT leaves the elements after the last trip unspecified.
    slices = slices + [torch.zeros_like(like)] * (length - trips)
    try:
        stacked = torch.stack(slices) if slices else like.new_empty((0, *like.shape))
        return stacked.movedim(0, node.layer.axis)
    except (IndexError, RuntimeError) as error:
        raise failure(node, str(error)) from error
