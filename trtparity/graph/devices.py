"""Shows a graph as if it were on the CPU, wherever its model is."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trtparity.graph.calls import graph_modules
from trtparity.graph.marks import ON_CUDA

CPU = torch.device("cpu")


def gpu_of(gm: GraphModule) -> torch.device | None:
    """The first device other than the CPU that a node's value is on."""
    values = (each for node in gm.graph.nodes for each in pytree.tree_leaves(node.meta.get("val")))
    return next((each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda), None)


def _fake_on(value: Any, device: torch.device) -> Any:
    if not isinstance(value, FakeTensor) or value.fake_device == device:
        return value
    with value.fake_mode:
        twin: Any = value.detach()  # a copy would lose the strides and the offset
    twin.fake_device = device
    return twin


def _set_device_arguments(node: Node, device: torch.device) -> None:
    def moved(each: Any) -> Any:
        return device if isinstance(each, torch.device) else each

    if any(isinstance(each, torch.device) for each in (*node.args, *node.kwargs.values())):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)


def _move(node: Node, device: torch.device) -> None:
    _set_device_arguments(node, device)
    if "val" in node.meta:
        node.meta["val"] = pytree.tree_map(lambda each: _fake_on(each, device), node.meta["val"])


def _store_on(gm: torch.nn.Module, path: str, device: torch.device) -> None:
    """As a new tensor, since `Module.to` would also move the caller's parameter."""
    owner, _, name = path.rpartition(".")
    module = operator.attrgetter(owner)(gm) if owner else gm
    if isinstance(value := getattr(module, name), torch.Tensor) and value.device != device:
        moved = value.detach().to(device)
        is_parameter = isinstance(value, torch.nn.Parameter)
        setattr(module, name, torch.nn.Parameter(moved, requires_grad=False) if is_parameter else moved)


def store_where_traced(gm: GraphModule) -> None:
    """Moves back the tensors that the graph itself reads, after `offload_module_to_cpu` has taken them."""
    for node in gm.graph.find_nodes(op="get_attr"):
        device = getattr(node.meta.get("val"), "device", CPU)
        if device != CPU and (device.type != "cuda" or torch.cuda.is_available()):
            _store_on(gm, str(node.target), device)


def move_to_cpu(gm: GraphModule) -> None:
    """For good, with its tensors and the bodies of its branches and loops."""
    for each in graph_modules(gm):
        read = [str(node.target) for node in each.graph.find_nodes(op="get_attr")]
        for path in [*read, *dict(each.named_parameters(remove_duplicate=False))]:
            _store_on(each, path, CPU)
        for node in each.graph.nodes:
            _move(node, CPU)
        each.recompile()


@contextmanager
def as_if_on_the_cpu(gm: GraphModule, *, offloaded: bool = False) -> Iterator[None]:
    """Inside, every node's value is on the CPU. Afterwards, the nodes that were added are on the GPU.

    So are the constants that were added, unless the module is being `offloaded` to the CPU.
    """
    if (gpu := gpu_of(gm)) is None:
        yield
        return
    before = {}
    for node in gm.graph.nodes:
        devices = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, torch.device)]
        value = node.meta.get("val")
        if getattr(value, "is_cuda", False):
            node.meta[ON_CUDA] = True
        _move(node, CPU)
        before[node] = next(iter(devices), gpu), value, node.meta.get("val")
    yield
    for node in gm.graph.nodes:
        device, value, shown = before.get(node, (gpu, None, None))
        if value is not None and node.meta["val"] is shown:
            _set_device_arguments(node, device)
            node.meta["val"] = value
        else:
            _move(node, device)
        if node not in before and node.op == "get_attr" and torch.cuda.is_available() and not offloaded:
            _store_on(gm, str(node.target), gpu)
    gm.recompile()
