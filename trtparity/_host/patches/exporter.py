"""Declares numbers and writes to Torch-TensorRT's exporter (`retrace=False`), which knows only tensors."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.call.bindings import insert_call
from trtparity._host.call.signature import layout_of, outputs_of
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced

_SIZES = {torch.SymInt: SymIntArgument, torch.SymFloat: SymFloatArgument, torch.SymBool: SymBoolArgument}
_WRITES = {
    InputKind.USER_INPUT: "USER_INPUT_MUTATION",
    InputKind.BUFFER: "BUFFER_MUTATION",
    InputKind.PARAMETER: "PARAMETER_MUTATION",
}


def _argument(given: Any) -> Any:
    name, value = (given.name, given.meta.get("val")) if isinstance(given, Node) else ("", given)
    if isinstance(value, int | float | str | None):
        return ConstantArgument(name, value)
    return _SIZES.get(type(value), TensorArgument)(name)


def patch() -> AbstractContextManager[None]:
    exporter = upstream("dynamo._exporter")
    stock_create = upstream("dynamo._exporter:create_trt_exp_program")

    def create(gm: GraphModule, **options: Any) -> Any:
        # An engine's own writes are declared below with all others, so these outputs would repeat them.
        results = [x for x in outputs_of(gm.graph) if "_kv_mutation_target" not in getattr(x, "meta", ())]
        output = gm.graph.output_node()
        output.args = (tuple(each for each in results if isinstance(each, Node)),)

        def declared(**parts: Any) -> ExportedProgram:
            lifted = iter(outputs_of(gm.graph))
            _declare(
                gm, parts["graph_signature"], [next(lifted) if isinstance(x, Node) else x for x in results]
            )
            layout = layout_of(gm.graph)
            parts["module_call_graph"][0].signature.forward_arg_names = layout and layout.orig_args
            parts["range_constraints"] = _ranges(gm) | parts["range_constraints"]
            return ExportedProgram(**parts)

        with replaced(exporter, "ExportedProgram", declared):
            return stock_create(gm, **options)

    return replaced(exporter, "create_trt_exp_program", create)


def _ranges(gm: GraphModule) -> dict[Any, Any]:
    """The exporter lists only the ranges of the inputs' sizes. A file needs data-dependent ones too."""
    values = pytree.tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    sizes = (size for each in values for size in getattr(each, "shape", [each]) if type(size) in _SIZES)
    return {x: each.node.shape_env.var_to_range[x] for each in sizes for x in each.node.expr.free_symbols}


def _declare(gm: GraphModule, signature: Any, results: list[Any]) -> None:
    """Turns each write into an output, as an exported program has it."""
    graph = gm.graph
    inputs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    for node, spec in inputs.items():
        if spec.kind is InputKind.USER_INPUT:
            spec.arg = _argument(node)
    values, specs = {}, []
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, values[write.args[0]] = write.args
        graph.erase_node(write)
        spec = inputs[target]
        name = target.name if spec.kind is InputKind.USER_INPUT else spec.target
        specs.append(OutputSpec(OutputKind[_WRITES[spec.kind]], _argument(values[target]), name))
    for index, result in enumerate(results):
        if isinstance(result, Node) and result in values.values():  # or the result would alias the state
            with graph.inserting_before(graph.output_node()):
                results[index] = insert_call(torch.ops.aten.clone.default, result, result.meta["val"])
    results = [values.get(each, each) if isinstance(each, Node) else each for each in results]
    graph.output_node().args = ((*values.values(), *results),)
    signature.output_specs = [
        *specs,
        *(OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in results),
    ]
    gm.recompile()
