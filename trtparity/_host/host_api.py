"""Torch-TensorRT's converter registry, decompositions and lowering passes, used through their own API."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity._host.loading import attribute_of, unsupported_host, upstream
from trtparity.graph.sizes import shape_env_of

Pass = Callable[[GraphModule, Any], GraphModule]

_REGISTRY = "dynamo.conversion._ConverterRegistry"
_BODY = "trtparity_body"


def require_late_names() -> None:
    """Looks up what only a compile uses, so that a Torch-TensorRT without it fails in `enable`."""
    upstream(f"{_REGISTRY}:ConverterSupport.supports_dynamic_shapes")
    upstream(f"{_REGISTRY}:node_has_dynamic_shapes")
    upstream("dynamo.conversion._ConversionContext:ConversionContext.record_weight")
    upstream("dynamo.lowering._decompositions:get_decompositions")
    upstream("dynamo._settings:CompilationSettings.use_fp32_acc")


def stock_converters() -> dict[Any, list[Any]]:
    registry: dict[Any, list[Any]] = upstream(f"{_REGISTRY}:DYNAMO_ATEN_CONVERTERS")
    return registry


def validates(converter: Any, node: Node, settings: Any) -> bool:
    """A validator that compares a dynamic size must not narrow its range: the node may yet be replaced."""
    sizes = shape_env_of(node.all_input_nodes)
    try:
        with sizes.suppress_guards() if sizes else nullcontext():
            return bool(converter.capability_validator(node, settings))
    except IndexError:  # 2.11 reads the axis of a sort that names none
        return False


def accepts(node: Node, settings: Any) -> bool:
    """Whether a converter takes `node`."""
    return any(
        validates(each, node, settings) and takes_shapes(each, node, settings)
        for each in stock_converters().get(node.target, ())
    )


def package_of_converter(node: Node) -> str | None:
    """The package of the converter that gets `node` in this compile. None if no converter does."""
    found = upstream(f"{_REGISTRY}:DYNAMO_CONVERTERS").get(node)
    return str(getattr(found[0], "__module__", "")).partition(".")[0] if found else None


def has_stock_converter(node: Node, settings: Any) -> bool:
    """Whether the first converter that takes `node` is one of Torch-TensorRT's own."""
    converters = stock_converters().get(node.target, ())
    taking = (x for x in converters if validates(x, node, settings) and takes_shapes(x, node, settings))
    first = next((each.converter_implementation for each in taking), None)
    return str(getattr(first, "__module__", "")).partition(".")[0] == "torch_tensorrt"


def needs_output_allocator(node: Node, settings: Any) -> bool:
    """Whether the first converter that takes `node` asks for one."""
    converters = stock_converters().get(node.target, ())
    if not any(each.requires_output_allocator for each in converters):
        return False
    taking = (x for x in converters if validates(x, node, settings) and takes_shapes(x, node, settings))
    return bool(next((each.requires_output_allocator for each in taking), False))


def takes_shapes(converter: Any, node: Node, settings: Any) -> bool:
    takes_any = converter.supports_dynamic_shapes or settings.assume_dynamic_shape_support
    return takes_any or not upstream(f"{_REGISTRY}:node_has_dynamic_shapes")(node)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(upstream("dynamo.lowering._decompositions:get_decompositions")())


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """How Torch-TensorRT breaks up an op that it has no converter for."""
    return None if op in stock_converters() else _decompositions().get(op)


def converts_whole(op: Any) -> bool:
    return op in stock_converters() and op not in _decompositions()


def asked_to_run_in_torch(node: Node, settings: Any) -> bool:
    listed = settings.torch_executed_ops
    if listed and (node.target in listed or f"torch.ops.{node.target}" in listed):
        return True
    if not (modules := attribute_of(settings, "torch_executed_modules", since=(2, 15))):
        return False
    is_inside = upstream("dynamo.partitioning.common:node_in_torch_executed_module", since=(2, 15))
    return bool(is_inside(node, modules))


@contextmanager
def lowering_with(
    step: Pass, *, before: str = "", first: bool = False, in_bodies: bool = False
) -> Iterator[None]:
    """Adds a post-lowering pass: first, last, or `before` a pass of Torch-TensorRT's.

    The pass sees only the model's own graph. With `in_bodies`, it also sees those of branches and loops.
    """

    @functools.wraps(step)
    def run(gm: GraphModule, settings: Any) -> GraphModule:
        return step(gm, settings) if in_bodies or not is_body(gm) else gm

    manager = upstream("dynamo.lowering.passes._aten_lowering_pass:ATEN_POST_LOWERING_PASSES")
    names = [getattr(each, "__name__", "") for each in manager.passes]
    if before and before not in names:
        raise unsupported_host(f"lowering pass {before}")
    if before:
        manager.add_pass_with_index(run, names.index(before))
    else:
        manager.add_pass_with_index(run, 0 if first else None)
    try:
        yield
    finally:
        manager.remove_pass_with_index(manager.passes.index(run))


def lower_body(body: GraphModule, settings: Any) -> GraphModule:
    """Runs all post-lowering passes on the graph of a branch or a loop."""
    body.meta[_BODY] = True
    lower = upstream("dynamo.lowering.passes._aten_lowering_pass:post_lowering")
    return inspect.unwrap(lower)(body, settings)  # on 2.15, the wrapper would skip a branch


def is_body(gm: Any) -> bool:
    return _BODY in getattr(gm, "meta", ())


def finish_cleanup(gm: GraphModule) -> None:
    """From 2.15 on, Torch-TensorRT's passes leave their dead nodes in the graph until the last has run."""
    if flush := upstream("dynamo.lowering.passes.pass_utils:flush_deferred_graph_cleanup", since=(2, 15)):
        flush(gm)


def held_until_built(ctx: Any) -> list[torch.Tensor]:
    """The weights that the network borrows."""
    return [each for each in ctx.cpu_weights_reference_holder if isinstance(each, torch.Tensor)]


def hold_until_built(ctx: Any, tensor: torch.Tensor, refit_name: str | None) -> None:
    """TensorRT borrows a constant's memory. With a name, the constant also enters the refit map."""
    if refit_name is not None:
        ctx.record_weight(refit_name, tensor)
    else:
        ctx.cpu_weights_reference_holder.append(tensor)
