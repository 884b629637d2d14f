"""Torch-TensorRT takes only contiguous tensors and numbers as examples, and traces no nested ones."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host.call.signature import outputs_of
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity.graph.nodes import dtype_of, packet


@contextmanager
def taking_any_example() -> Iterator[None]:
    stock_prepare, stock_trace = upstream("dynamo.utils:prepare_inputs"), upstream("dynamo._tracer:trace")

    def as_input(example: Any) -> Any:
        if not isinstance(example, torch.Tensor | int | float):
            return example
        spec = stock_prepare(example, disable_memory_format_check=True)
        if not isinstance(example, torch.Tensor):
            vars(spec)["number"] = example
        return spec

    def prepare_inputs(inputs: Any, disable_memory_format_check: bool = False) -> Any:
        return pytree.tree_map(as_input, inputs)

    def trace(
        mod: Any, inputs: Any = None, *, arg_inputs: Any = None, kwarg_inputs: Any = None, **settings: Any
    ) -> Any:
        if (inputs is None) == (arg_inputs is None):
            return stock_trace(mod, inputs, arg_inputs=arg_inputs)  # which says so
        # The compiled module's parameters have the order of these keywords.
        named, order = kwarg_inputs or {}, inspect.signature(mod.forward).parameters
        named = {**{name: named[name] for name in order if name in named}, **named}
        leaves, nesting = pytree.tree_flatten(prepare_inputs((tuple(inputs or arg_inputs or ()), named)))
        specs = {str(index): each for index, each in enumerate(leaves) if isinstance(each, host().Input)}

        def export(mod: Any, _: Any, kwargs: Any, dynamic_shapes: Any, **options: Any) -> ExportedProgram:
            """Gets the flat examples, on their device and with their dynamic axes."""
            shapes = ShapesCollection()
            for key in filter(dynamic_shapes.get, specs):
                shapes[kwargs[key]] = dynamic_shapes[key]
            examples = [kwargs.get(str(index), each) for index, each in enumerate(leaves)]
            numbers = {
                int(key): vars(spec)["number"] for key, spec in specs.items() if "number" in vars(spec)
            }

            def with_frozen(frozen: dict[int, Any]) -> ExportedProgram:
                args, named = nesting.unflatten(
                    [frozen.get(index, each) for index, each in enumerate(examples)]
                )
                return torch.export.export(mod, args, named, dynamic_shapes=shapes or None, **options)

            program, flags = with_frozen(numbers), {at: x for at, x in numbers.items() if isinstance(x, bool)}
            # Torch-TensorRT passes a number as a tensor, so it may change. That stays, if the steps do.
            with suppress(Exception):
                if flags != numbers and _steps(variable := with_frozen(flags), numbers) == _steps(
                    program, numbers
                ):
                    return variable
            return program

        with replaced(upstream("dynamo._tracer"), "export", export):
            return stock_trace(mod, arg_inputs=[torch.empty(0)], kwarg_inputs=specs, **settings)

    with (
        replaced_throughout("torch_tensorrt", stock_prepare, prepare_inputs),
        replaced_throughout("torch_tensorrt", stock_trace, trace),
        replaced(upstream("_compile"), "dynamo_trace", trace),
    ):
        yield


def _steps(program: ExportedProgram, numbers: Iterable[int]) -> list[Any]:
    """What the program does to tensors, whether those arguments are numbers or tensors."""
    inputs = program.graph.find_nodes(op="placeholder")[-program.call_spec.in_spec.num_leaves :]
    from_numbers, steps = {inputs[index] for index in numbers}, dict[Node, Any]()
    for node in program.graph.nodes:
        read = [steps[each][0] for each in node.all_input_nodes if each not in from_numbers]
        if node in from_numbers or (node.all_input_nodes and not read):
            from_numbers.add(node)
        else:
            steps[node] = len(steps), node.op == "call_function" and packet(node), read, dtype_of(node)
    return [*steps.values(), *map(dtype_of, outputs_of(program.graph))]
