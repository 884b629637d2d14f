"""Finds out why Torch-TensorRT's converter declined a node, by asking again with one thing changed."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from trtparity._host.validators import validate
from trtparity.graph.nodes import dtype_name, dtype_of, packet, schema, value_of
from trtparity.graph.sizes import example_of, is_dynamic

_COMMON_DTYPES = (torch.float32, torch.int64, torch.bool)
_OMITTED = object()


def why_declined(node: Node, settings: Any) -> str:
    converter = f"Torch-TensorRT's `{getattr(packet(node), '__name__', node.target)}` converter"
    willing, logged = validate(node, settings)
    if willing:  # then the converter supports no dynamic shapes at all
        names = [name for name, value in _arguments(node).items() if _is_dynamic(value)]
        shown = " or ".join(map(_plain, names)) or "result"
        return f"{converter} takes no dynamic {shown}; export that axis as static"
    for objection, variant, other_settings in _variants(node, settings):
        with contextlib.suppress(Exception):  # a variant need not be a valid node
            if validate(variant, other_settings)[0]:
                return f"{converter} {objection}"
    if logged:
        return f"{converter} declines the node: {logged[-1]}"
    given = ", ".join(f"{_plain(name)}={_shown(value)}" for name, value in _arguments(node).items())
    return f"{converter} declines {given}"


def _arguments(node: Node) -> dict[str, Any]:
    names = [each.name for each in schema(node).arguments] if schema(node) else ["a", "b"]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _plain(name: str) -> str:
    return "input" if name == "self" else name


def _nodes_in(argument: Any) -> list[Node]:
    return [each for each in pytree.tree_leaves(argument) if isinstance(each, Node)]


def _is_dynamic(argument: Any) -> bool:
    values = (each.meta.get("val") for each in _nodes_in(argument))
    return any(isinstance(size, torch.SymInt) for each in values for size in getattr(each, "shape", [each]))


def _shown(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_shown, argument))}]"
    if dtype := dtype_of(argument):
        return f"{dtype_name(dtype)}{list(value_of(argument).shape)}"
    return dtype_name(argument)


def _variants(node: Node, settings: Any) -> Iterator[tuple[str, Node, Any]]:
    """Each differs from the node or the settings in one respect, and comes with its description."""
    arguments = _arguments(node)
    for name, value in arguments.items():
        if _is_dynamic(value):
            static = _changed(node, {name: map_arg(value, _stand_in)})
            yield f"takes no dynamic {_plain(name)}; export that axis as static", static, settings
    if isinstance(node.meta.get("val"), tuple | list):
        yield (
            "gives only the op's first result, and the model uses another",
            _changed(node, {}, only_first_result=True),
            settings,
        )
    for name, value in reversed(arguments.items()):
        if not _nodes_in(value):
            for other in _alternatives(value):
                yield f"does not take {name}={_shown(value)}", _changed(node, {name: other}), settings
    tensors = {name: value for name, value in arguments.items() if any(map(dtype_of, _nodes_in(value)))}
    for chosen in (*({name: value} for name, value in tensors.items()), tensors):
        given = dict.fromkeys(dtype_name(dtype_of(each)) for each in _nodes_in(chosen))
        objection = f"takes no {' or '.join(given)} {' or '.join(map(_plain, chosen))}"
        for dtype in _COMMON_DTYPES:
            changes = {name: _in_dtype(value, dtype) for name, value in chosen.items()}
            yield objection, _changed(node, changes), settings
    for field in dataclasses.fields(settings):
        if isinstance(field.default, bool) and (setting := getattr(settings, field.name)) != field.default:
            other_settings = copy.copy(settings)
            setattr(other_settings, field.name, field.default)
            yield f"does not take this node with {field.name}={setting}", node, other_settings


def _alternatives(value: Any) -> list[Any]:
    if isinstance(value, torch.dtype):
        return [torch.float32]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, list):
        return [_OMITTED, 1, [1] * len(value)]
    return [_OMITTED, 1]


def _in_dtype(argument: Any, dtype: torch.dtype) -> Any:
    return map_arg(argument, lambda each: _stand_in(each, dtype))


def _stand_in(source: Node, dtype: torch.dtype | None = None) -> Any:
    """A static input like `source`, which belongs to no graph of the model's."""

    def static(size: Any) -> Any:
        return example_of(size) or 2 if is_dynamic(size) else size

    if not dtype_of(source):
        return static(source.meta.get("val"))
    value = value_of(source)
    value = torch.empty([*map(static, value.shape)], dtype=dtype or value.dtype, device="meta")
    node = Graph().placeholder(source.name)
    node.meta.update(val=value, tensor_meta=_extract_tensor_metadata(value))
    return node


def _changed(node: Node, changes: dict[str, Any], only_first_result: bool = False) -> Node:
    """A copy in a graph of its own, so that the model's nodes get no new user."""
    graph = Graph()

    def copied(source: Node) -> Node:
        twin = graph.placeholder(source.name)
        twin.meta = source.meta
        return twin

    arguments = map_arg(list({**_arguments(node), **changes}.values()), copied)
    args = itertools.takewhile(lambda each: each is not _OMITTED, arguments[: len(node.args)])
    named = zip(node.kwargs, arguments[len(node.args) :], strict=True)
    target: Any = node.target
    twin = graph.call_function(
        target, tuple(args), {key: each for key, each in named if each is not _OMITTED}
    )
    twin.meta = node.meta
    used = [user.args[1] for user in node.users if user.target is operator.getitem]
    if only_first_result:
        used = [0]
    for index in used:
        graph.call_function(operator.getitem, (twin, index))
    return twin
