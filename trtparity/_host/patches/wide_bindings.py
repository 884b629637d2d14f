"""Passes a tensor into or out of an engine as float16 where its own type cannot cross that edge.

Torch-TensorRT's C++ runtime binds no UINT8 or FP8 tensor, and fails on the engine's first call.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host import capabilities
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced, replaced_throughout

CARRIER = torch.float16
"""It holds every value of these types."""
_NARROW = (torch.uint8, torch.float8_e4m3fn)
_CARRIED = "trtparity_carried"
"""In a partition's `meta`: the types that cross its edge as `CARRIER`."""

Convert = Callable[[Any, Any, torch.dtype], Any]
"""Takes the conversion context, a tensor of the network and a dtype."""

_state = SimpleNamespace(own_runtime=False)


def for_tensorrts_own_runtime() -> Any:
    """A context for engines that Torch-TensorRT will not run."""
    return replaced(_state, "own_runtime", True)


def _has_cpp_runtime(settings: Any) -> bool:
    is_chosen = not getattr(settings, "use_python_runtime", False)
    return is_chosen and bool(host().ENABLED_FEATURES.torch_tensorrt_runtime)


def binds(network: Any, settings: Any) -> bool:
    """Whether Torch-TensorRT's runtime takes the network's inputs and outputs."""
    inputs = map(network.get_input, range(network.num_inputs))
    tensors = [*inputs, *map(network.get_output, range(network.num_outputs))]
    return not _has_cpp_runtime(settings) or all(each.dtype.name not in ("UINT8", "FP8") for each in tensors)


def _dtype(node: Any) -> Any:
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, Node) else None


def _edges(gm: GraphModule) -> tuple[list[Node], list[Any]]:
    return gm.graph.find_nodes(op="placeholder"), pytree.tree_leaves(gm.graph.output_node().args)


def _carried(gm: GraphModule, settings: Any) -> set[torch.dtype]:
    dtypes = {_dtype(node) for nodes in _edges(gm) for node in nodes}.intersection(_NARROW)
    if _has_cpp_runtime(settings) and not _state.own_runtime:
        return dtypes
    return {each for each in dtypes if each.is_floating_point and not capabilities.has("fp8")}


@contextmanager
def carrying_narrow_bindings(enter: Convert, leave: Convert) -> Iterator[None]:
    """`enter` makes an input of that dtype from its carrier, and `leave` gives an output that dtype."""
    with _in_networks(enter, leave), _around_engines():
        yield


@contextmanager
def _in_networks(enter: Convert, leave: Convert) -> Iterator[None]:
    """Not as nodes: a refit lowers the graph anew, and must find the same one."""
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_input, stock_output = interpreter.placeholder, interpreter.output

    def convert(self: Any, function: Convert, node: Node, x: Any, dtype: torch.dtype) -> Any:
        self.ctx.current_node = node
        with unset_fake_temporarily():
            return function(self.ctx, x, dtype)

    def placeholder(self: Any, target: str, args: Any, kwargs: Any) -> Any:
        x, node = stock_input(self, target, args, kwargs), self._cur_node
        is_carried = _dtype(node) in self.module.meta.get(_CARRIED, ())
        return convert(self, enter, node, x, _dtype(node)) if is_carried else x

    def output(self: Any, target: str, args: Any, kwargs: Any) -> Any:
        results = list(args[0]) if isinstance(args[0], tuple | list) else [args[0]]
        for index, node in enumerate(_edges(self.module)[1]):
            if (dtype := _dtype(node)) in _NARROW:
                if dtype in self.module.meta.get(_CARRIED, ()):
                    dtype, self.output_dtypes[index] = CARRIER, host().dtype._from(CARRIER)
                results[index] = convert(self, leave, node, results[index], dtype)
        return stock_output(self, target, (tuple(results),), kwargs)

    with replaced(interpreter, "placeholder", placeholder), replaced(interpreter, "output", output):
        yield


def _around_engines() -> Any:
    compiler, stock_compile = upstream("dynamo._compiler"), upstream("dynamo._compiler:compile_module")

    def compile_module(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        convert, casts = compiler.convert_module, dict[str, list[list[Any]]]()

        def convert_module(source: GraphModule, inputs: Sequence[Any], settings: Any, **more: Any) -> Any:
            source.meta[_CARRIED] = carried = _carried(source, settings)
            if not carried:
                return convert(source, inputs, settings=settings, **more)
            ins, _ = casts[more["name"]] = [
                [node.meta["val"] if _dtype(node) in carried else None for node in nodes]
                for nodes in _edges(source)
            ]
            inputs = [each if own is None else _widened(each) for each, own in zip(inputs, ins, strict=True)]
            module = convert(source, inputs, settings=settings, **more)
            _adjust(module, source, carried)
            return module

        # Without a partitioner, 2.15 returns the bare engine, and no graph to hold the casts.
        is_narrow = any(_dtype(node) in _NARROW for nodes in _edges(gm) for node in nodes)
        may_be_bare = is_narrow and upstream(
            "dynamo._compiler:_placeholders_are_engine_bindings", since=(2, 15)
        )
        with (
            replaced(compiler, "convert_module", convert_module),
            replaced(compiler, may_be_bare.__name__, lambda _: False) if may_be_bare else nullcontext(),
        ):
            module = stock_compile(gm, *args, **kwargs)
        for name, (ins, outs) in casts.items():
            _add_casts(module.graph.find_nodes(op="call_module", target=name)[0], ins, outs)
            module.recompile()
        return module

    return replaced_throughout("torch_tensorrt", stock_compile, compile_module)


def _widened(spec: Any) -> Any:
    spec = copy.copy(spec)
    spec.dtype = host().dtype._from(CARRIER)
    return spec


def _adjust(engine: Any, source: GraphModule, carried: set[torch.dtype]) -> None:
    written = {name for name, _ in getattr(engine, "aliased_io", {}).values()}
    for node in _edges(source)[0]:
        if node.target in written and _dtype(node) in carried:
            raise RuntimeError(
                f"the engine would update {node.name} in place, but takes no {_dtype(node)} input here; "
                "keep that tensor in float16"
            )
    # Saving traces the engine with the types noted here.
    for facts in (getattr(engine, "symbolic_shape_expressions", None) or {}).values():
        for each in facts:
            if isinstance(each, dict) and each["dtype"] in carried:
                each["dtype"] = CARRIER


def _add_casts(call: Node, ins: list[Any], outs: list[Any]) -> None:
    """The lists hold the fake value of each binding that is carried, and None for the others."""
    graph, cast = call.graph, torch.ops.aten._to_copy.default
    for index, own in enumerate(ins):
        if own is not None:
            with graph.inserting_before(call):
                wide = graph.call_function(cast, (call.args[index],), {"dtype": CARRIER})
            wide.meta["val"] = own.to(CARRIER)
            call.update_arg(index, wide)
    results: dict[Node, Any] = {user: user.args[1] for user in call.users} if len(outs) > 1 else {call: 0}
    for result, place in results.items():
        if (own := outs[place]) is not None:
            users = list(result.users)
            with graph.inserting_after(result):
                narrow = graph.call_function(cast, (result,), {"dtype": own.dtype})
            for user in users:
                user.replace_input_with(result, narrow)
            narrow.meta["val"] = own
            if result is not call:
                result.meta = {"val": own.to(CARRIER)}
    if "val" in call.meta:
        values, structure = pytree.tree_flatten(call.meta["val"])
        values = [each if own is None else own.to(CARRIER) for each, own in zip(values, outs, strict=True)]
        call.meta["val"] = pytree.tree_unflatten(values, structure)
