"""Lets `torch_tensorrt.compile` take any example input, also nested, strided or a Python number."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.hidden_state import Changes
from trtparity._host.assumptions.model import note_model
from trtparity._host.call import input_ranges
from trtparity._host.call.signature import outputs_of
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity.graph.exporting import export_with_assignments
from trtparity.graph.nodes import dtype_of, is_number, packet

aten = torch.ops.aten


@contextmanager
def patch() -> Iterator[None]:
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
            return stock_trace(mod, inputs, arg_inputs=arg_inputs)  # which raises the right error
        # The compiled module's parameters have the order of these keywords.
        named, order = kwarg_inputs or {}, inspect.signature(mod.forward).parameters
        named = {**{name: named[name] for name in order if name in named}, **named}
        leaves, nesting = pytree.tree_flatten(prepare_inputs((tuple(inputs or arg_inputs or ()), named)))
        specs = {str(index): each for index, each in enumerate(leaves) if isinstance(each, host().Input)}

        def export(mod: Any, _: Any, kwargs: Any, dynamic_shapes: Any, **options: Any) -> ExportedProgram:
            """Gets the flat examples, on their device and with their dynamic axes."""
            ranged = {key: specs[key] for key in filter(dynamic_shapes.get, specs)}
            usual = {key: input_ranges.traceable(kwargs[key], dynamic_shapes[key]) for key in ranged}

            def at_the_usual_sizes() -> ExportedProgram:
                return traced(mod, kwargs | usual, dynamic_shapes, options)

            def at_the_largest_sizes() -> ExportedProgram:
                largest = {
                    key: x.example_tensor("max_shape").to(kwargs[key].device) for key, x in ranged.items()
                }
                return traced(mod, kwargs | largest, dynamic_shapes, options)

            if not ranged:
                return at_the_usual_sizes()
            program = input_ranges.least_frozen(at_the_usual_sizes, at_the_largest_sizes)
            input_ranges.note_ranges(program, leaves)
            return program

        def traced(mod: Any, kwargs: Any, dynamic_shapes: Any, options: Any) -> ExportedProgram:
            shapes = ShapesCollection()
            for key in filter(dynamic_shapes.get, specs):
                shapes[kwargs[key]] = input_ranges.dims_for(dynamic_shapes[key], specs[key])
            examples = [kwargs.get(str(index), each) for index, each in enumerate(leaves)]
            numbers = {
                int(key): vars(spec)["number"] for key, spec in specs.items() if "number" in vars(spec)
            }

            def with_values(values: dict[int, Any]) -> ExportedProgram:
                args, named = nesting.unflatten(
                    [values.get(index, each) for index, each in enumerate(examples)]
                )
                return export_with_assignments(mod, args, named, dynamic_shapes=shapes or None, **options)

            may_split = not settings.get("require_full_compilation")
            # An engine is for inference, and a model may have a path for that.
            with torch.no_grad(), (changes := Changes()).noted_in(mod):
                program = _with_variable_numbers(with_values, numbers, examples, may_split)
            note_model(program, mod, changes=changes)
            return program

        with replaced(upstream("dynamo._tracer"), "export", export):
            return stock_trace(mod, arg_inputs=[torch.empty(0)], kwarg_inputs=specs, **settings)

    with (
        replaced_throughout("torch_tensorrt", stock_prepare, prepare_inputs),
        replaced_throughout("torch_tensorrt", stock_trace, trace),
        replaced(upstream("_compile"), "dynamo_trace", trace),
    ):
        yield


def _with_variable_numbers(
    export: Callable[[dict[int, Any]], ExportedProgram],
    numbers: dict[int, Any],
    examples: list[Any],
    may_split: bool,
) -> ExportedProgram:
    """Torch-TensorRT traces a number as a tensor. Keep it variable if the traced ops do not change."""
    frozen, flags = export(numbers), {at: x for at, x in numbers.items() if isinstance(x, bool)}
    if flags == numbers:
        return frozen
    with suppress(Exception):
        variable = export(flags)
        floats = {at: examples[at].double() for at, x in numbers.items() if isinstance(x, float)}
        # Python computes `now - start` in float64, and so must the program. TensorRT has no float64.
        computed = (each for each in _from_numbers(variable, numbers) if each.op == "call_function")
        if any(dtype_of(each) == torch.float32 for each in computed):
            variable = export(flags | floats) if may_split else frozen
        reads_none_back = not any(map(is_number, _from_numbers(variable, numbers)))
        if reads_none_back and _traced_ops(variable, numbers) == _traced_ops(frozen, numbers):
            return variable
    return frozen


def _from_numbers(program: ExportedProgram, numbers: Iterable[int]) -> set[Node]:
    """The placeholders of the `numbers`, and the nodes that depend on nothing else."""
    inputs = program.graph.find_nodes(op="placeholder")[-program.call_spec.in_spec.num_leaves :]
    found = {inputs[index] for index in numbers}
    for node in program.graph.nodes:
        if node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _traced_ops(program: ExportedProgram, numbers: Iterable[int]) -> list[Any]:
    """The program's ops on tensors, in a form that is the same whether `numbers` were traced as tensors."""
    from_numbers, places, steps = _from_numbers(program, numbers), dict[Node, int](), list[Any]()
    for node in (each for each in program.graph.nodes if each not in from_numbers):
        read = [places[each] for each in node.all_input_nodes if each not in from_numbers]
        op = node.op == "call_function" and packet(node)
        # With a number, `k - x` is an `rsub`, and `k / x` a product with the reciprocal.
        places[node] = read[0] if op is aten.reciprocal else len(steps)
        if op is not aten.reciprocal:
            steps.append(({aten.rsub: aten.sub, aten.div: aten.mul}.get(op, op), read, dtype_of(node)))
    return [*steps, *map(dtype_of, outputs_of(program.graph))]
