"""Runs the model beside the graph that is to be compiled, at sizes that export did not trace."""

from __future__ import annotations

import functools
import logging
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtparity._host.assumptions.arguments import Arguments
from trtparity._host.assumptions.made_up_inputs import FILLS, Fill, SoughtValues, inputs_at
from trtparity._host.assumptions.model import model_of
from trtparity.graph.constants import written_nodes
from trtparity.graph.node_shapes import NodeShapes
from trtparity.graph.nodes import dtype_of, packet
from trtparity.graph.running import evaluate, run_module
from trtparity.graph.sizes import Point, shape_at

aten = torch.ops.aten

State = dict[str, torch.Tensor]
Outcome = Literal["agrees", "differs", "fails", "unknown"]
"""Of the graph against the model. It is unknown if no inputs were found on which the two can be compared."""

_CALLS_FOR_STATE = 5
_VIEWS_OR_COPIES = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)


class Results(NamedTuple):
    values: list[Any]
    """The outputs, and the arguments after each call."""
    state: State


def _state_of(module: torch.nn.Module) -> State:
    return dict(module.named_buffers()) | dict(module.named_parameters())


class Evidence:
    """`gm` is the decomposed graph of the program. Without the model, the program stands for it."""

    def __init__(self, program: ExportedProgram, gm: GraphModule, arguments: Arguments) -> None:
        self._program, self.gm, self._arguments = program, gm, arguments
        self.model = model_of(arguments.shape_env)
        self.answers = self.model.answers(arguments.shape_env, arguments.example, with_choices=False)
        """What the model's own code found of the sizes while it was traced."""
        self.small_answers = self.model.answers(arguments.shape_env, arguments.example, with_choices=True)
        """With those that matter only at sizes 0 and 1."""
        self._written = {node.target for node in written_nodes(gm.graph.nodes) if node.op == "get_attr"}
        self._known: dict[Any, bool] = {}

    @functools.cached_property
    def _shapes(self) -> list[NodeShapes]:
        return [NodeShapes(each, self._arguments.example) for each in (self._program.graph_module, self.gm)]

    def keeps_shapes(self, point: Point) -> bool:
        """Whether each op has there the shape that export gave it."""
        return not any(any(each.mismatches(point)) for each in self._shapes)

    @functools.cached_property
    def writes_to_what_may_be_a_view(self) -> bool:
        """As `x.T.contiguous().add_(1)` does. That is a copy in general, and `x` itself for one row."""
        return any(packet(each) in _VIEWS_OR_COPIES for each in written_nodes(self._program.graph.nodes))

    def can_run(self, point: Point) -> bool:
        """Whether each op of the graph has there at least the elements that export gave it."""
        return self._shapes[1].keep_their_elements(point)

    def differs_on_sought_values(self, point: Point) -> bool:
        """Two paths may differ only in what they do with one value, such as a padding token."""
        sought = SoughtValues()
        with sought:
            self._results(point, FILLS[0])
        return self.compare(point, fills=sought.fills(self._arguments)) == "differs"

    def compare(
        self, point: Point, *, thoroughly: bool = True, fills: Sequence[Fill | None] = (None, *FILLS)
    ) -> Outcome:
        """If not `thoroughly`, it ends with the first inputs on which the two agree."""
        outcome: Outcome = "unknown"
        for fill in fills:
            wanted, got = self._results(point, fill)
            if self._are_alike(wanted, got, fill):
                outcome = "agrees"
                if not thoroughly:
                    break
            elif (wanted or got) and self._agrees_at_the_example(fill):
                return "differs" if got else "fails"
        return outcome

    def _agrees_at_the_example(self, fill: Fill | None) -> bool:
        """If not, these inputs are invalid or the two always differ, and the size is not the cause."""
        if fill not in self._known:
            self._known[fill] = self._are_alike(*self._results(self._arguments.example, fill), fill)
        return self._known[fill]

    def shows_hidden_state(self) -> bool:
        """Whether what the model changed in its trace sets it apart from the graph within a few calls."""
        changes, example = self.model.changes, self._arguments.example
        if not changes.names or not self.model.lend:
            return False
        for fill in FILLS:
            wanted, got = self._results(example, fill, calls=1)
            # If even the first call differs, the cause may be another, such as a random op.
            if wanted and got and (changes.sets_data or self._are_alike(wanted, got, fill)):
                wanted, got = self._results(example, fill, calls=_CALLS_FOR_STATE)
                return bool(wanted and got) and not self._are_alike(wanted, got, fill)
        return False

    def _results(
        self, point: Point, fill: Fill | None, calls: int = 0
    ) -> tuple[Results | None, Results | None]:
        """The model's and the graph's. A second call shows whether they read their state alike."""
        seeds = range(calls or (2 if self._written else 1))
        inputs = [inputs_at(self._program, self._arguments, point, fill, seed) for seed in seeds]
        if inputs[0] is None:
            return None, None
        graph = _Graph(self.gm, point, self._written)
        got = _called(graph, graph.state, inputs, self.gm.graph.find_nodes(op="placeholder"))
        if not self.model.lend:
            graph = _Graph(self._exported, None, self._written)
            return _called(graph, graph.state, inputs, self._arguments.nodes), got
        writes_parameters = not self._written.isdisjoint(self._program.graph_signature.parameters)
        with self.model.lend(writes_parameters or self.model.changes.sets_data) as model:

            def call(*flat: Any) -> Any:
                args, kwargs = self._program.call_spec.in_spec.unflatten(flat)
                return model(*args, **kwargs)

            return _called(call, lambda: _state_of(model), inputs, self._arguments.nodes), got

    @functools.cached_property
    def _exported(self) -> Any:
        return self._program.module()

    def _are_alike(self, wanted: Results | None, got: Results | None, fill: Fill | None) -> bool:
        if wanted is None or got is None or len(wanted.values) != len(got.values):
            return False
        names = wanted.state.keys() & {*self._program.graph_signature.buffers, *self._written}
        states = ((wanted.state[name], got.state[name]) for name in names & got.state.keys())
        tolerance = max(self._tolerance, 0.05) if fill and fill.deviation > 1 else self._tolerance
        pairs = [*zip(wanted.values, got.values, strict=True), *states]
        return all(_is_close(*each, tolerance) for each in pairs)

    @functools.cached_property
    def _tolerance(self) -> float:
        dtypes = {dtype_of(node) for node in self.gm.graph.nodes} & {torch.float16, torch.bfloat16}
        return max([1e-4, *(4 * torch.finfo(each).eps for each in dtypes if each)])


def _is_close(wanted: Any, got: Any, tolerance: float) -> bool:
    """Another branch may round otherwise: by the tolerance overall, and by 8 times that in one value."""
    if not torch.is_tensor(wanted) or not torch.is_tensor(got):
        return not torch.is_tensor(wanted) and not torch.is_tensor(got) and repr(wanted) == repr(got)
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return False
    if hasattr(wanted, "__tensor_flatten__"):  # a quantized weight, which nothing writes
        return True
    if torch.equal(wanted, got := got.to(wanted.device)):
        return True
    if not wanted.is_floating_point() and not wanted.is_complex():
        return False
    wanted, got = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (wanted, got))
    scale = float(wanted[wanted.isfinite()].abs().square().mean().sqrt().nan_to_num())
    error = float((got - wanted)[wanted.isfinite()].abs().square().mean().sqrt().nan_to_num())
    widest = 8 * tolerance
    return error <= tolerance * scale and torch.allclose(got, wanted, widest, widest * scale, True)


def _called(
    function: Callable[..., Any], state: Callable[[], State], calls: list[Any], nodes: list[Node]
) -> Results | None:
    """None if it raises. `calls` holds the inputs of each call, and `nodes` tell their devices."""
    devices = [getattr(node.meta.get("val"), "device", None) for node in nodes]
    gpus = {each for each in devices if each and each.type == "cuda"}
    values: list[Any] = []
    with (
        suppress(Exception),
        _quietly(),
        torch.no_grad(),
        torch.random.fork_rng(list(gpus)),
        _TryingIndicesOnTheCpu() if gpus else nullcontext(),
    ):
        for inputs in calls:
            pairs = zip(inputs, devices, strict=False)
            given = [x.to(device, copy=True) if torch.is_tensor(x) else x for x, device in pairs]
            leaves = pytree.tree_leaves((function(*given), given))
            values += [x.to("cpu", copy=True) if torch.is_tensor(x) else x for x in leaves]
        return Results(values, state())
    return None


class _Graph:
    """Runs without export's guards. With a `point`, each result takes export's shape, as in an engine."""

    def __init__(self, gm: GraphModule, point: Point | None, written: Collection[Any]) -> None:
        self._gm, self._point = gm, point
        # The state is the model's own tensors, which may have several names.
        tensors = (operator.attrgetter(name)(gm) for name in written)
        self._copies = {id(each): each.clone() for each in tensors}

    def state(self) -> State:
        return {name: self._copies.get(id(each), each) for name, each in _state_of(self._gm).items()}

    def __call__(self, *inputs: Any) -> Any:
        return run_module(self._gm, inputs, self._compute)

    def _compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.op == "call_module" and not node.users:
            return None
        if node.target is aten.view.default:  # export chose it for the example's strides
            return torch.reshape(*args)
        result, exported = evaluate(self._gm, node, args, kwargs), node.meta.get("val")
        if node.op == "get_attr":
            return self._copies.get(id(result), result)
        if self._point is None or not torch.is_tensor(result) or not torch.is_tensor(exported):
            return result
        return result if result.dim() == exported.dim() else result.reshape(shape_at(exported, self._point))


class _TryingIndicesOnTheCpu(TorchDispatchMode):
    """A made-up index that is out of range raises on the CPU. On CUDA it would end the process's context."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = {each.name for each in func._schema.arguments}
        if names & {"index", "indices", "target"} or func.overloadpacket is aten._assert_async:
            given, named = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs or {}))
            with suppress(NotImplementedError):
                func(*given, **named)
        return func(*args, **(kwargs or {}))


@contextmanager
def _quietly() -> Iterator[None]:
    """A model may complain of made-up inputs, which are not the user's."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
