"""Writes the compiled module's `forward`.

The guards are not nodes: an exported program has its own, and Torch-TensorRT's exporters take no others.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph import _format_target, _PyTreeCodeGen
from torch.utils import _pytree as pytree

from trtparity._host.call.bindings import is_engine
from trtparity._host.call.guards import GUARDS
from trtparity._host.call.parameters import Parameters, source_of_forward
from trtparity._host.call.signature import Place, Signature
from trtparity.graph.parameters import Parameter
from trtparity.graph.sizes import least_size, size_range

_AS_EXPORTED = "forward_as_exported"


class GuardedForward(_PyTreeCodeGen):
    """Adds lines before and after FX flattens the arguments. In `after`, `{0}` is the first flat argument."""

    def __init__(self, layout: Any, before: list[str], after: list[str], parameters: Parameters) -> None:
        """`parameters` is empty where they are just the exported arguments."""
        super().__init__(layout)
        self._before, self._after, self._parameters = before, after, parameters

    def additional_globals(self) -> list[tuple[str, Any]]:
        return list(GUARDS.items())

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        flat = [each.partition(":")[0].strip() for each in free_vars]
        head, _, flattening = super().gen_fn_def(free_vars, *args, **kwargs).partition("\n")
        after = (line.format(*flat) for line in self._after)
        if self._parameters:
            outer = source_of_forward(self._parameters, self.pytree_info.orig_args, _AS_EXPORTED)
            head = f"{outer}\n\n{head.replace('forward', _AS_EXPORTED, 1)}"
        return "\n    ".join([head, *self._before, flattening.strip(), *after])


def _call(guard: str, details: Sequence[Any], places: Iterable[Place]) -> str:
    literals = (repr(each).replace("{", "{{").replace("}", "}}") for each in details)
    values = (f"{{{each}}}" if isinstance(each, int) else _format_target("self", each) for each in places)
    return f"{guard}({', '.join([*literals, *values])})"


def _ranges(value: torch.Tensor) -> tuple[tuple[int, int | None], ...]:
    return tuple((least_size(size, 0), size_range(size)[1]) for size in value.shape)


def _is_left_to_engines(argument: Node, value: torch.Tensor) -> bool:
    """An engine tests its own inputs. It also takes a number for a 0-d tensor, which other nodes do not."""
    readers = list(map(is_engine, argument.users))
    return any(readers) and (value.dim() > 0 or all(readers))


def set_forward(module: GraphModule, signature: Signature, inputs: Mapping[Place, Node]) -> None:
    """With the model's parameters and nesting, and only the guards that its call needs."""
    module.graph.set_codegen(_forward_of(signature, inputs))
    vars(module)["validate_inputs"] = False  # a module that export made has a test of its own


def _forward_of(signature: Signature, inputs: Mapping[Place, Node]) -> _PyTreeCodeGen:
    layout, before, after = signature.layout, [], []
    args, kwargs = layout.in_spec.unflatten(range(len(signature.arguments)))
    names: dict[Place, str] = {}
    may_be_none = {each.name for each in signature.parameters if each.default == "None"}
    for parameter, nested in zip(layout.orig_args, (*args, *kwargs.values()), strict=True):
        leaves = pytree.tree_leaves_with_path(nested)
        names |= {index: parameter + pytree.keystr(path) for path, index in leaves}
        if not isinstance(nested, int):
            before.append(f"require_leaves({parameter!r}, {len(leaves)}, {parameter})")
            if signature.needs_dict_order or isinstance(nested, OrderedDict):
                paths = [pytree.keystr(path) for path, _ in leaves]
                before.append(f"require_order({parameter!r}, {paths!r}, {parameter})")
    tensors: dict[Place, str] = {name: f"self.{name}" for name in signature.state}
    for index, value in enumerate(signature.arguments):
        if isinstance(value, int | float | str | None):
            after.append(_call("require_frozen", [names[index], value], [index]))
        elif isinstance(value, torch.Tensor):
            tensors[index] = names[index]
            if (read := signature.merged.get(index)) is not None:
                after.append(_call("require_equal", [names[index], names[read]], [index, read]))
            elif names[index] in may_be_none or not _is_left_to_engines(inputs[index], value):
                guard = _call("require_shape", [names[index], str(value.dtype), _ranges(value)], [index])
                after.append(f"{{{index}}} = {guard}")
    if signature.conditions:
        flat = range(len(signature.arguments))
        after.append(_call("require_sizes", [(*signature.conditions,), (*map(names.get, flat),)], flat))
    if signature.written and len(tensors) > max(1, len(signature.state)):
        written = tuple(tensors[place] for place in signature.written)
        after.append(_call("require_apart", [written, (*tensors.values(),)], tensors))
    is_as_exported = list(signature.parameters) == list(map(Parameter, layout.orig_args))
    parameters = () if is_as_exported else signature.parameters
    if before or after or parameters:
        return GuardedForward(layout, before, after, parameters)
    return _PyTreeCodeGen(layout)
