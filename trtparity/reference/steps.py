"""What a schedule is made of: steps, and blocks that run them in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .errors import EvaluationError, UnknownLayerError
from .graph import Node
from .registry import FUNCTIONS

Tap = Callable[[str, Tensor], Tensor]
Values = dict[str, Tensor]


@dataclass
class TapInLoops:
    """A tap that also sees each trip of a loop: first its recurrences, and then its layers."""

    tap: Tap

    def __call__(self, name: str, value: Tensor) -> Tensor:
        return self.tap(name, value)


class Step(Protocol):
    """A layer, a whole loop or a whole conditional."""

    needs: list[str]
    yields: list[str]

    def run(self, values: Values, tap: Tap | None) -> Sequence[Tensor]: ...


def failure(node: Node, problem: str) -> EvaluationError:
    return EvaluationError(node.layer.name, node.type_name, problem)


def unknown(node: Node, problem: str) -> UnknownLayerError:
    return UnknownLayerError(node.layer.name, node.type_name, problem)


class LayerStep:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.needs = node.operands
        self.yields = node.outputs

    def run(self, values: Values, tap: Tap | None) -> Sequence[Tensor]:
        node = self.node
        function = FUNCTIONS.get(node.type_name)
        if function is None:
            raise unknown(node, f'unknown type of layer; teach it with @reference.layer("{node.type_name}")')
        if None in node.dtypes:
            raise unknown(node, "the data type of its output is not implemented")
        try:
            inputs = [None if name is None else values[name] for name in node.inputs]
            if node.sums_exactly:  # the layer widens the larger factor to match
                smaller = min(node.operands[:2], key=lambda name: values[name].numel())
                inputs[node.inputs.index(smaller)] = values[smaller].double()
            result = function(node.layer, *inputs)
            results = (result,) if isinstance(result, Tensor) else result
            if len(results) != len(node.dtypes):
                raise ValueError(f"its function gave {len(results)} tensors for {len(node.dtypes)} outputs")
            return [
                value if value.dtype is dtype else value.to(dtype)
                for value, dtype in zip(results, node.dtypes, strict=False)
            ]
        except NotImplementedError as error:
            raise unknown(node, str(error)) from error
        except Exception as error:
            raise failure(node, str(error) or type(error).__name__) from error


class Block:
    """Steps in an order that computes `targets`. `needs` are the tensors that it takes from outside."""

    def __init__(self, steps: list[Step], targets: list[str]) -> None:
        self.targets = targets
        produced = {name for step in steps for name in step.yields}
        used = [*(name for step in steps for name in step.needs), *targets]
        self.needs = [name for name in dict.fromkeys(used) if name not in produced]

        needed_later = {*targets, *self.needs}
        self._plan: list[tuple[Step, set[str]]] = []
        for step in reversed(steps):
            expiring = {*step.needs, *step.yields} - needed_later
            needed_later |= expiring
            self._plan.append((step, expiring))
        self._plan.reverse()

    def run(self, values: Values, tap: Tap | None = None) -> list[Tensor]:
        """Works in `values`, and drops from it each tensor of its own after the last use."""
        for step, expiring in self._plan:
            values.update(zip(step.yields, step.run(values, tap), strict=False))
            if tap is not None:
                for name in step.yields:
                    values[name] = _tapped(tap, name, values[name])
            for name in expiring:
                del values[name]
        return [values[name] for name in self.targets]


def _tapped(tap: Tap, name: str, value: Tensor) -> Tensor:
    replacement = tap(name, value)
    if not isinstance(replacement, Tensor):
        raise TypeError(f'tap must return a tensor for "{name}", not {type(replacement).__name__}')
    return replacement
