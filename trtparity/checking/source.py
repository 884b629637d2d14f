"""The model's own graph, as it was before any frontend or pass, so that eager can compute each node."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from trtparity.checking.compare import TOLERANCES
from trtparity.graph.marks import EQUALS, ORIGIN

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARY_FRAME = re.compile(r"[/\\](torch|torchao|modelopt|trtparity)[/\\](?!tests|examples|benchmarks)|^<")


class Origin(NamedTuple):
    name: str
    op: str
    module: str
    line: str


class _Use:
    """Stands for a node in the arguments of another, whatever later passes do to the graph."""

    def __init__(self, name: str) -> None:
        self.name = name


def _as_use(argument: Any) -> Any:
    return _Use(argument.name) if isinstance(argument, Node) else argument


class Step(NamedTuple):
    name: str
    kind: str
    target: Any
    arguments: Any
    inputs: list[str]


def op_name(target: Any) -> str:
    return str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))


def _origin(node: Node) -> Origin:
    stack = node.meta.get("nn_module_stack", {}).values()
    modules = [each for each in stack if not each[0].startswith("_empty_nn_module_stack")]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not _LIBRARY_FRAME.search(frame[0])] or [
        f for f in frames if f[0][0] != "<"
    ]
    return Origin(
        node.name, op_name(node.target), modules[-1][0] if modules else "", ":".join(own[-1]) if own else ""
    )


def _coarsest(dtypes: Collection[torch.dtype | None]) -> torch.dtype | None:
    return max(filter(None, dtypes), key=TOLERANCES.__getitem__, default=None)


def _float_dtype(node: Node) -> torch.dtype | None:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    dtype = value.dtype.to_real() if isinstance(value, torch.Tensor) else None
    return dtype if dtype in TOLERANCES else None


class Source:
    """Marks each node of `gm` with its origin, and keeps what it takes to run them later."""

    def __init__(self, gm: GraphModule, state: Callable[[str], torch.Tensor]) -> None:
        self.steps: dict[str, Step] = {}
        self.origins: dict[str, Origin] = {}
        self.precision: dict[str, torch.dtype | None] = {}
        """The coarsest float type on the way to a node."""
        self.own_precision: dict[str, torch.dtype | None] = {}
        """The coarsest among a node and its inputs."""
        self.constant: set[str] = set()
        for node in gm.graph.nodes:
            name, inputs, target = node.name, node.all_input_nodes, node.target
            kind = node.op
            if kind in ("get_attr", "call_module"):
                target = operator.attrgetter(target)(gm)
            elif "_lifted_buffer" in node.meta:  # the host turns buffers that the model writes into inputs
                kind, target = "state", state(node.meta["_lifted_buffer"])
            arguments = map_aggregate((node.args, node.kwargs), _as_use)
            self.steps[name] = Step(name, kind, target, arguments, [each.name for each in inputs])
            if node.op != "placeholder" and all(each.name in self.constant for each in inputs):
                self.constant.add(name)
            own = _float_dtype(node)
            earlier = () if name in self.constant else (self.precision[each.name] for each in inputs)
            self.precision[name] = own and _coarsest([own, *earlier])
            self.own_precision[name] = own and _coarsest([own, *map(_float_dtype, inputs)])
            if kind == "call_function":
                parent = inputs[0].meta.get(ORIGIN) if target is operator.getitem else None
                self.origins[name] = node.meta[ORIGIN] = parent or _origin(node)
                node.meta[EQUALS] = name
        outputs = list(self.steps.values())[-1].arguments[0][0]
        self.outputs: list[str | None] = [getattr(each, "name", None) for each in outputs]
        self._last_use = {used: step.name for step in self.steps.values() for used in step.inputs}

    @torch.no_grad()
    def run(
        self, inputs: Sequence[Any], nudge: Callable[[str, Any], Any] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Each node's name and eager value, in order; the last is the list of outputs."""
        values: dict[str, Any] = {}
        remaining = iter(inputs)
        for step in self.steps.values():
            args, kwargs = map_aggregate(
                step.arguments, lambda a: values[a.name] if isinstance(a, _Use) else a
            )
            if step.kind == "placeholder":
                value = next(remaining)
            elif step.kind == "state":
                value = step.target.clone()
            elif step.kind in ("get_attr", "output"):
                value = step.target if step.kind == "get_attr" else args[0]
            elif step.kind == "call_method":
                value = getattr(args[0], step.target)(*args[1:], **kwargs)
            else:
                value = step.target(*args, **kwargs)
            values[step.name] = nudge(step.name, value) if nudge else value
            yield step.name, values[step.name]
            for used in step.inputs:
                if self._last_use[used] == step.name:
                    del values[used]


class EagerValues:
    """Runs eager only as far as asked, and keeps a wanted value only until it is taken."""

    def __init__(self, source: Source, inputs: Sequence[Any], wanted: Collection[str]) -> None:
        self._results, self._wanted = source.run(inputs), set(wanted)
        self._waiting: dict[str, Any] = {}

    def take(self, name: str) -> Any:
        """None if the value was not wanted, or was taken before."""
        while name in self._wanted:
            computed, value = next(self._results)
            if computed in self._wanted:
                self._wanted.remove(computed)
                self._waiting[computed] = value
        return self._waiting.pop(name, None)
