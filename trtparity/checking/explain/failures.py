"""Turns the errors of an export, a compile or a run into findings that name their place in the model."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trtparity import plugin
from trtparity.checking.explain import outcomes
from trtparity.checking.explain.decompositions import wrongly_decomposed
from trtparity.checking.explain.export_advice import way_out_of_export
from trtparity.checking.inputs.subject import first_line
from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled, NodeError
from trtparity.checking.running.source import origin_in_model, users_line
from trtparity.graph.marks import ORIGIN, Conversion
from trtparity.reference import EvaluationError
from trtparity.report import Failure, NodeReport, Report


def of_export(error: Exception, eager: Call) -> Failure:
    line = users_line("".join(traceback.format_tb(error.__traceback__)))
    plain = (torch.Tensor, int, float, str, type(None))
    if kinds := [type(each).__name__ for each in eager.outputs if not isinstance(each, plain)]:
        way_out = (
            "pass use_cache=False, or wrap the model so that it takes and returns the cache's tensors"
            if "Cache" in kinds[0]
            else "return its tensors, or register it with torch.export.register_dataclass"
        )
        return Failure(
            "export", f"the model returns a {kinds[0]}, which torch.export cannot flatten; {way_out}"
        )
    causes = re.findall(r"^ *- (.*)", str(error), re.MULTILINE)  # as it lists the violated constraints
    # The way out comes first, since the printed report cuts a long message.
    sentences = [way_out_of_export(error), f"torch.export raised {first_line(error)}", *causes[:1]]
    return Failure("export", " ".join(sentences).strip(), line=line)


def of_exported_graph(
    report: Report, program: ExportedProgram, inputs: Sequence[Any], is_autocast: bool
) -> Failure:
    """Run eagerly, the graph that reached the converters already differs from the model."""
    node = wrongly_decomposed(program, inputs)
    if node is None and is_autocast:
        return Failure(
            "compile",
            "with the casts that enable_autocast adds, eager itself differs from the model, as where small "
            "values underflow in float16; pass autocast_low_precision_type=torch.bfloat16, or keep such "
            "steps in float32 with autocast_excluded_nodes",
        )
    if node is None:
        return Failure(
            "export",
            "run eagerly, the exported and decomposed graph already differs from the model, so no converter "
            "is at fault; compare torch.export's result with the model",
        )
    return of_decomposition(report, node)


def of_decomposition(report: Report, node: Node) -> Failure:
    name, op, module, line = origin_in_model(node)
    reason = f"the decomposition of {op} differs from eager; write that step with other ops"
    report.first_divergence = NodeReport(name, op, "failed", reason, "", module, line)
    return Failure("export", reason, name, line=line)


def of_compile(report: Report, program: ExportedProgram, error: Exception) -> Failure:
    if isinstance(node := getattr(error, "node", None), Node):  # a frontend or a check
        report.nodes.append(row := outcomes.describe(node, Conversion("failed", str(error))))
        return Failure("convert", str(error), node.name, line=row.line)
    message = f"Torch-TensorRT raised {first_line(error)}"
    if not all(isinstance(value, str) for value in program.graph_signature.user_outputs):
        message += "; Torch-TensorRT compiles only models whose outputs are all tensors"
    # PyTorch adds the node to an error that it meets while it runs a graph, as it does to decompose one.
    names = re.findall(r"While executing %(\w+)", str(error))
    node = next((each for each in program.graph.nodes if each.name in names), None)
    if node is None:
        return Failure("compile", message)
    return Failure("compile", message, node.name, line=origin_in_model(node).line)


def of_partitions(compiled: Compiled) -> Iterator[Failure]:
    plugin_on = plugin.current_options() is not None
    for partition in (each for each in compiled.partitions if each.error is not None):
        node = partition.failed_node
        node = node if node is not None and node.op == "call_function" else None
        is_ours = plugin_on and any(map(outcomes.has_our_converter, [node] if node else partition.nodes))
        blame = (
            ""
            if is_ours or isinstance(partition.error, MemoryError)
            else "Torch-TensorRT's own conversion is at fault: "
        )
        failure = Failure(
            "build" if partition.converted else "convert", f"{blame}{partition.error}", "", partition.name
        )
        yield replace(failure, node=node.name, line=outcomes.origin_of(node).line) if node else failure


def of_run(report: Report, compiled: Compiled, error: Exception, shapes: str) -> Failure:
    node, partition = (error.node, "") if isinstance(error, NodeError) else (None, "")
    if isinstance(error, EvaluationError):
        for each in compiled.partitions:
            if node := each.node_named_in(str(error)):
                partition = each.name
                break
    cause = error.__cause__ if isinstance(error, NodeError) and error.__cause__ else error
    failure = Failure("run", f"with inputs of shapes {shapes}: {first_line(cause)}", "", partition)
    if node is None:
        return failure
    report.nodes = [
        replace(each, outcome="failed", reason=str(cause)) if each.name == node.name else each
        for each in report.nodes
    ]
    return replace(failure, node=node.name, line=node.meta[ORIGIN].line if ORIGIN in node.meta else "")
