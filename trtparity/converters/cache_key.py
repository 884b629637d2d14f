"""Tells engines apart where Torch-TensorRT does not: in its engine cache, and in a refit."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from trtparity import registry
from trtparity._host.builder import capabilities, targets
from trtparity._version import __version__
from trtparity.graph.marks import RECIPE, REPAIRS
from trtparity.quant import DEQUANTIZE, QUANTIZE


def describe(gm: GraphModule, options: object) -> str:
    """Names all that shapes our layers. Weights stay out, since Torch-TensorRT refits them on a cache hit."""
    layout, numbers = _layout(gm)
    lines = [
        f"trtparity {__version__} {options} {targets.current()} {capabilities.has('cumulative')}",
        layout,
    ]
    repairs = {each.number: each.function for each in registry.rules_at(registry.Stage.REPAIR)}
    for node in gm.graph.nodes:
        # What a repair computes from numbers is a constant, and the layout holds no constant's value.
        lines += [
            _identity(repairs[each.number]) for each in node.meta.get(REPAIRS, ()) if each.number in repairs
        ]
        converters = [_identity(each.function) for each in registry.converters.get(node.target, [])]
        lines.append(f"{numbers.get(node)} {converters} {_ranges(gm, node)}")
    return "\n".join(lines)


def refit_stamp(ctx: Any) -> str:
    """Goes into our layers' names. A refit pairs constants by name, and checks neither sizes nor layers."""
    if not hasattr(ctx, "trtparity_stamp"):
        layout, _ = _layout(ctx.current_node.graph.owning_module)
        ctx.trtparity_stamp = hashlib.sha256(layout.encode()).hexdigest()[:12]
    return str(ctx.trtparity_stamp)


def _layout(gm: GraphModule) -> tuple[str, dict[Node, int]]:
    """The graph without its names, devices and constants' values; and the numbers that stand for nodes."""
    numbers: dict[Node, int] = {}

    def show(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return None if isinstance(argument, torch.device) else argument
        value = _constant(gm, argument)
        kind = f"{value.dtype}{tuple(value.shape)}" if isinstance(value, torch.Tensor) else ""
        body = _layout(value)[0] if isinstance(value, GraphModule) else ""
        return f"%{numbers.setdefault(argument, len(numbers))}{kind}{body}"

    lines = [
        f"{node.target} {map_aggregate((node.args, node.kwargs), show)} {show(node)} {node.meta.get(RECIPE)}"
        for node in gm.graph.nodes
        if node.op in ("call_function", "output")
    ]
    return "\n".join(lines), numbers


def _constant(gm: GraphModule, argument: Any) -> Any:
    is_constant = isinstance(argument, Node) and argument.op == "get_attr"
    return operator.attrgetter(argument.target)(gm) if is_constant else None


def _identity(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return repr(function)
    literals = [each for each in code.co_consts if not hasattr(each, "co_code")]
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    name = f"{function.__module__}.{function.__qualname__}"
    return f"{name} {code.co_code.hex()} {code.co_names} {literals} {captured}"


def _ranges(gm: GraphModule, node: Node) -> str:
    if node.target not in (QUANTIZE, DEQUANTIZE):
        return ""
    digest = hashlib.sha256()
    for parameter in node.args[1:3]:
        if (value := _constant(gm, parameter)) is not None:
            with unset_fake_temporarily():
                digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
