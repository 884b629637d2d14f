"""Keeps assertions through the steps before Torch-TensorRT's decompositions, which would lose them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity.graph.copying import copy_program

aten = torch.ops.aten

_ERASED = (aten._assert_scalar.default, aten._assert_async.default)


def _calls(gm: GraphModule, *targets: Any) -> list[Node]:
    graphs = (each.graph for each in gm.modules() if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.target in targets]


def _retarget(targets: Mapping[Node, Any]) -> None:
    for node, target in targets.items():
        node.target = target
    for module in filter(None, {node.graph.owning_module for node in targets}):
        module.recompile()


@contextmanager
def keeping_assertions(asserting: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """`asserting` replaces functions under `torch.compile`, where they never meet a decomposition."""
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:pre_export_lowering")
    backends = upstream("dynamo.backend.backends")
    stock_backend = upstream("dynamo.backend.backends:_pretraced_backend")

    def pre_export_lowering(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        if not _calls(program.graph_module, *_ERASED):
            return stock_lowering(program, *args, **kwargs)
        program = copy_program(program)
        targets = {node: node.target for node in _calls(program.graph_module, *_ERASED)}
        for node in targets:
            node.target = torch._assert_async  # which no pass looks for, and FX does not take for dead code
        program = stock_lowering(program, *args, **kwargs)
        _retarget(targets)
        return program

    def backend(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        _retarget({node: asserting[node.target] for node in _calls(gm, *asserting)})
        return stock_backend(gm, *args, **kwargs)

    with (
        replaced_throughout("torch_tensorrt", stock_lowering, pre_export_lowering),
        replaced(backends, "_pretraced_backend", backend),
    ):
        yield
