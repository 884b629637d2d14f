"""What crosses an engine's edge in another form: uint8, FP8, complex numbers, sizes, and updated caches.

Torch-TensorRT's C++ runtime binds no UINT8 or FP8 tensor, and fails on the engine's first call.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.model import model_of
from trtparity._host.builder import capabilities
from trtparity._host.loading import attribute_of, host
from trtparity._host.patching import replaced
from trtparity.graph.marks import CARRIED, WRITTEN_BACK
from trtparity.graph.nodes import dtype_of, is_number, maker_of
from trtparity.graph.sizes import formula, number_range

aten = torch.ops.aten

CARRIER = torch.float16
"""The type in which a `NARROW` tensor enters or leaves an engine. It holds each of their values."""
NARROW = (torch.uint8, torch.float8_e4m3fn)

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


def _inputs_and_outputs(gm: GraphModule) -> tuple[list[Node], list[Any]]:
    return gm.graph.find_nodes(op="placeholder"), pytree.tree_leaves(gm.graph.output_node().args)


def _carried(gm: GraphModule, settings: Any) -> set[torch.dtype]:
    dtypes = set(NARROW).intersection(dtype_of(node) for nodes in _inputs_and_outputs(gm) for node in nodes)
    if _has_cpp_runtime(settings) and not _state.own_runtime:
        return dtypes
    return {each for each in dtypes if each.is_floating_point and not capabilities.has("fp8")}


class EngineBindings:
    """Gives the engines of one compile the inputs and outputs that the runtime takes."""

    def __init__(self) -> None:
        self._changes: dict[str, tuple[list[int], list[Any], list[Any]]] = {}

    def prepare(self, name: str, source: GraphModule, specs: Sequence[Any], settings: Any) -> list[Any]:
        """Before `source` becomes the engine `name`. Returns the `Input`s to build that engine with."""
        order = _put_caches_first(source)
        source.meta[CARRIED] = carried = _carried(source, settings)
        ins, outs = (
            [node.meta["val"] if dtype_of(node) in carried else None for node in nodes]
            for nodes in _inputs_and_outputs(source)
        )
        self._changes[name] = order, ins, outs
        specs = list(map(_with_its_whole_range, specs, _inputs_and_outputs(source)[0]))
        return [spec if own is None else _widened(spec) for spec, own in zip(specs, ins, strict=True)]

    def adapt_calls(self, module: GraphModule) -> None:
        """After the compile: casts and reorders around the call of each engine."""
        for name, (order, ins, outs) in self._changes.items():
            (node,) = module.graph.find_nodes(op="call_module", target=name)
            if order != sorted(order):
                for result in list(node.users):
                    result.update_arg(1, order.index(result.args[1]))
                node.meta["val"] = [node.meta["val"][index] for index in order]
            if any(each is not None for each in (*ins, *outs)):
                _add_casts(node, ins, outs)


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


def adapt_output(output: Node, lowered: Node, is_pairs: bool, is_from_an_engine: bool) -> Node:
    """Turns an output back into what the model returns: a Python number, or a complex tensor."""
    value: Any = lowered.meta.get("val")
    if is_from_an_engine and is_number(lowered):
        return insert_call(aten._local_scalar_dense.default, output, value)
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


def note_carriers(engine: Any, source: GraphModule) -> None:
    """Updates the dtypes that Torch-TensorRT traces the engine with when it is saved."""
    if not (carried := source.meta.get(CARRIED)):
        return
    for facts in (attribute_of(engine, "symbolic_shape_expressions", since=(2, 11)) or {}).values():
        for each in facts:
            if isinstance(each, dict) and each["dtype"] in carried:
                each["dtype"] = CARRIER


def _add_casts(engine: Node, ins: list[Any], outs: list[Any]) -> None:
    """The lists hold the fake value of each binding that is carried, and None for the others."""
    graph, cast = engine.graph, aten._to_copy.default
    for index, own in enumerate(ins):
        if own is not None:
            with graph.inserting_before(engine):
                wide = graph.call_function(cast, (engine.args[index],), {"dtype": CARRIER})
            wide.meta["val"] = own.to(CARRIER)
            engine.update_arg(index, wide)
    results: dict[Node, Any] = {user: user.args[1] for user in engine.users} if len(outs) > 1 else {engine: 0}
    for result, place in results.items():
        if (own := outs[place]) is not None:
            users = list(result.users)
            with graph.inserting_after(result):
                narrow = graph.call_function(cast, (result,), {"dtype": own.dtype})
            for user in users:
                user.replace_input_with(result, narrow)
            narrow.meta["val"] = own
            if result is not engine:
                result.meta = {"val": own.to(CARRIER)}
    if "val" in engine.meta:
        values, structure = pytree.tree_flatten(engine.meta["val"])
        values = [each if own is None else own.to(CARRIER) for each, own in zip(values, outs, strict=True)]
        engine.meta["val"] = pytree.tree_unflatten(values, structure)
