"""What crosses an engine's edge in another form: uint8, FP8, complex numbers, sizes, and updated caches.

Torch-TensorRT's C++ runtime binds no UINT8 or FP8 tensor, and its module gives a number another rank than
the engine wants. Both fail on the engine's first call.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.model import model_of
from trtparity._host.builder import capabilities
from trtparity._host.loading import attribute_of, host, upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import is_before
from trtparity.graph.marks import CARRIED, WRITTEN_BACK
from trtparity.graph.nodes import dtype_of, is_number, maker_of
from trtparity.graph.sizes import example_of, fake_mode_of, formula, is_dynamic, least_size, number_range

aten = torch.ops.aten

CARRIER = torch.float16
"""The type in which a `NARROW` tensor enters or leaves an engine. It holds each of their values."""
NARROW = (torch.uint8, torch.float8_e4m3fn)
_DTYPES_OF_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}

_state = SimpleNamespace(own_runtime=False)


def for_tensorrts_own_runtime() -> Any:
    """A context for engines that Torch-TensorRT will not run."""
    return replaced(_state, "own_runtime", True)


def is_for_tensorrts_own_runtime() -> bool:
    return bool(_state.own_runtime)


def _has_cpp_runtime(settings: Any) -> bool:
    is_chosen = not attribute_of(settings, "use_python_runtime", before=(2, 13))
    return is_chosen and bool(host().ENABLED_FEATURES.torch_tensorrt_runtime)


def binds(network: Any, settings: Any) -> bool:
    """Whether Torch-TensorRT's runtime takes the network's inputs and outputs."""
    inputs = map(network.get_input, range(network.num_inputs))
    tensors = [*inputs, *map(network.get_output, range(network.num_outputs))]
    return not _has_cpp_runtime(settings) or all(each.dtype.name not in ("UINT8", "FP8") for each in tensors)


def leaves_shapes_untested(settings: Any) -> bool:
    """Whether the runtime would go on after TensorRT has refused an input's shape."""
    return is_before(2, 15) and not _has_cpp_runtime(settings)


def may_be_empty(node: Any) -> bool:
    """At the sizes that an engine's profile starts from. A size that depends on data is not asked about."""

    def may_be_zero(size: Any) -> bool:
        if not is_dynamic(size):
            return bool(size == 0)
        at_least_two = model_of(size.node.shape_env).at_least_two
        return example_of(size) is not None and least_size(size, 1, at_least_two) == 0

    return bool(dtype_of(node)) and any(map(may_be_zero, node.meta["val"].shape))


def would_lose_outputs(gm: GraphModule) -> bool:
    """The runtime gives an empty output no address. TensorRT then runs nothing, and the runtime goes on."""
    outputs = _inputs_and_outputs(gm)[1]
    return len(outputs) > 1 and any(map(may_be_empty, outputs)) and not _state.own_runtime


def _inputs_and_outputs(gm: GraphModule) -> tuple[list[Node], list[Any]]:
    return gm.graph.find_nodes(op="placeholder"), pytree.tree_leaves(gm.graph.output_node().args)


def _carried(gm: GraphModule, settings: Any) -> set[torch.dtype]:
    dtypes = set(NARROW).intersection(dtype_of(node) for nodes in _inputs_and_outputs(gm) for node in nodes)
    if _has_cpp_runtime(settings) and not _state.own_runtime:
        return dtypes
    return {each for each in dtypes if each.is_floating_point and not capabilities.has("fp8")}


class _Changes(NamedTuple):
    """For one engine. Each list has a fake value for a binding that needs the change, and else None."""

    order: list[int]
    carried_inputs: list[Any]
    carried_outputs: list[Any]
    tensors_of_numbers: list[Any]
    numbers_returned: list[Any]


class EngineBindings:
    """Gives the engines of one compile the inputs and outputs that the runtime takes."""

    def __init__(self) -> None:
        self._changes: dict[str, _Changes] = {}

    def prepare(self, name: str, source: GraphModule, specs: Sequence[Any], settings: Any) -> list[Any]:
        """Before `source` becomes the engine `name`. Returns the `Input`s to build that engine with."""
        order = _put_caches_first(source)
        inputs, outputs = _inputs_and_outputs(source)
        source.meta[CARRIED] = carried = _carried(source, settings)
        ins, outs = (
            [node.meta["val"] if dtype_of(node) in carried else None for node in nodes]
            for nodes in (inputs, outputs)
        )
        device = upstream("dynamo.utils:to_torch_device")(settings.device)
        with fake_mode_of(source.graph.nodes) or nullcontext():
            tensors = [
                _binding_like(spec, device) if is_number(node) else None
                for node, spec in zip(inputs, specs, strict=True)
            ]
            numbers = [_number_and_its_tensor(node, device) if is_number(node) else None for node in outputs]
        self._changes[name] = _Changes(order, ins, outs, tensors, numbers)
        specs = list(map(_with_its_whole_range, specs, inputs))
        return [spec if own is None else _widened(spec) for spec, own in zip(specs, ins, strict=True)]

    def adapt_calls(self, module: GraphModule) -> None:
        """After the compile: casts and reorders around the call of each engine."""
        for name, changes in self._changes.items():
            (node,) = module.graph.find_nodes(op="call_module", target=name)
            if changes.order != sorted(changes.order):
                for result in list(node.users):
                    result.update_arg(1, changes.order.index(result.args[1]))
                node.meta["val"] = [node.meta["val"][index] for index in changes.order]
            _adapt_inputs(node, changes)
            _adapt_outputs(node, changes)


def _binding_like(spec: Any, device: torch.device) -> torch.Tensor:
    shape = [len(spec.shape["opt_shape"])] if spec.is_shape_tensor else spec.shape
    return torch.empty(shape, dtype=spec.dtype.to(torch.dtype), device=device)


def _number_and_its_tensor(node: Node, device: torch.device) -> tuple[Any, torch.Tensor]:
    number = node.meta["val"]
    return number, torch.empty((), dtype=_DTYPES_OF_NUMBERS[type(number)], device=device)


def _put_caches_first(source: GraphModule) -> list[int]:
    """The runtime drops the last outputs of an engine if they lie in its inputs. Returns the new order."""
    outputs = _inputs_and_outputs(source)[1]
    order = sorted(range(len(outputs)), key=lambda index: WRITTEN_BACK not in outputs[index].meta)
    if order != sorted(order):
        source.graph.output_node().args = (tuple(outputs[index] for index in order),)
        source.recompile()
    return order


def is_engine(node: Node) -> bool:
    module: Any = node.graph.owning_module
    return node.op == "call_module" and not isinstance(module.get_submodule(node.target), GraphModule)


def is_from_an_engine(node: Any) -> bool:
    return is_engine(maker_of(node))


def insert_call(op: Any, x: Node, value: Any, *args: Any, **kwargs: Any) -> Node:
    """Inserts a call of `op` on `x`. The exporters need `value`, the fake value of its result."""
    node = x.graph.call_function(op, (x, *args), kwargs)
    node.meta["val"] = value
    return node


def adapt_input(given: Node, value: Any) -> Node:
    """Makes an input take the model's `value`. Returns what the graph reads: real pairs if it is complex."""
    wanted: Any = given.meta.get("val")
    if given.op == "placeholder":
        given.meta["val"] = value
    if not torch.is_tensor(value) or not value.is_complex() or wanted.is_complex():
        return given
    users = list(given.users)
    resolved = insert_call(aten.resolve_conj.default, given, value)
    pairs = insert_call(aten.view_as_real.default, resolved, torch.view_as_real(value))
    if value.dtype.to_real() != wanted.dtype:
        pairs = insert_call(aten._to_copy.default, pairs, wanted, dtype=wanted.dtype)
    for user in users:
        user.replace_input_with(given, pairs)
    return pairs


def adapt_output(output: Node, lowered: Node, is_pairs: bool) -> Node:
    """Turns real pairs back into the complex tensor that the model returns."""
    value: Any = lowered.meta.get("val")
    if is_pairs:
        pairs = insert_call(aten.contiguous.default, output, value)
        return insert_call(
            aten.view_as_complex.default,
            pairs,
            value if value.is_complex() else torch.view_as_complex(value.contiguous()),
        )
    return output


def _widened(spec: Any) -> Any:
    spec = copy.copy(spec)
    spec.dtype = host().dtype._from(CARRIER)
    return spec


def _with_its_whole_range(spec: Any, placeholder: Node) -> Any:
    """Torch-TensorRT gives an integer the range of an axis, though a computed one may be 0 or less."""
    number = placeholder.meta.get("val")
    if not isinstance(number, torch.SymInt) or formula(number).is_Symbol or getattr(spec, "profiles", None):
        return spec
    bounds = number_range(number, model_of(number.node.shape_env).at_least_two)
    spec = copy.copy(spec)
    spec.shape = dict(spec.shape)
    for end, bound, farther in (("min_shape", bounds.lower, min), ("max_shape", bounds.upper, max)):
        if abs(bound) < 2**62:
            spec.shape[end] = (farther(int(bound), *spec.shape[end]),)
    return spec


def _adapt_inputs(engine: Node, changes: _Changes) -> None:
    for index, (own, tensor) in enumerate(
        zip(changes.carried_inputs, changes.tensors_of_numbers, strict=True)
    ):
        with engine.graph.inserting_before(engine):
            given: Any = engine.args[index]
            if own is not None:
                given = insert_call(aten._to_copy.default, given, own.to(CARRIER), dtype=CARRIER)
            elif tensor is not None:
                form = {"dtype": tensor.dtype, "device": tensor.device}
                given = engine.graph.call_function(aten.full.default, (list(tensor.shape), given), form)
                given.meta["val"] = tensor
        engine.update_arg(index, given)


def _adapt_outputs(engine: Node, changes: _Changes) -> None:
    carried, numbers = changes.carried_outputs, changes.numbers_returned
    if all(each is None for each in (*carried, *numbers)):
        return
    results: dict[Node, Any] = {x: x.args[1] for x in engine.users} if len(carried) > 1 else {engine: 0}
    values, structure = pytree.tree_flatten(engine.meta["val"])
    for result, place in results.items():
        users = list(result.users)
        with engine.graph.inserting_after(result):
            if (own := carried[place]) is not None:
                values[place] = own.to(CARRIER)
                adapted = insert_call(aten._to_copy.default, result, own, dtype=own.dtype)
            elif numbers[place] is not None:
                number, values[place] = numbers[place]
                adapted = insert_call(aten._local_scalar_dense.default, result, number)
            else:
                continue
        for user in users:
            user.replace_input_with(result, adapted)
        if result is not engine:
            result.meta = {"val": values[place]}
    engine.meta["val"] = pytree.tree_unflatten(values, structure)
