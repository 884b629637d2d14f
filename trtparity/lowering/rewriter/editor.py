"""Inserts and replaces nodes, and keeps their fake values and marks up to date."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule, Node, map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import _disable_current_modes
from typing_extensions import Self

from trtparity.graph.constants import Constants
from trtparity.graph.marks import EQUALS, ORIGIN, REPAIRS, REWRITTEN
from trtparity.graph.sizes import fake_mode_of

_INHERITED = (ORIGIN, REPAIRS, "stack_trace")


class GraphEditor:
    """A context: on exit, it drops the nodes that nothing uses. The caller recompiles the module."""

    def __init__(self, gm: GraphModule) -> None:
        self.gm = gm
        self._modes = ExitStack()
        self._numbers = itertools.count()
        self.fake_mode = fake_mode_of(gm.graph.nodes) or FakeTensorMode()

    def __enter__(self) -> Self:
        for mode in (unset_fake_temporarily(), _disable_current_modes(), torch.no_grad()):
            self._modes.enter_context(mode)
        self.constants = Constants.of(self.gm)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._modes.close()
        if failure is None:
            self.gm.graph.eliminate_dead_code()
            self._free_unused_constants()

    def _free_unused_constants(self) -> None:
        """Those that folding or a pass has made, and a later pass has replaced. They may be whole weights."""
        used = {node.target for node in self.gm.graph.find_nodes(op="get_attr")}
        for name, _ in list(self.gm.named_parameters(recurse=False, remove_duplicate=False)):
            if name.startswith("_frozen_param") and name not in used:
                delattr(self.gm, name)

    def nodes(self, *targets: Any) -> list[Node]:
        return [node for node in self.gm.graph.nodes if node.target in targets]

    def call(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Inserts one node exactly as given, neither folded nor decomposed."""
        with self.gm.graph.inserting_before(before):
            return self.add(before, target, args, kwargs)

    def replay(self, before: Node, start: Node, views: list[Node]) -> Node:
        """Inserts the same views on another tensor."""
        for view in views:
            start = self.call(before, view.target, start, *view.args[1:], **view.kwargs)
        return start

    @contextmanager
    def collecting(self, before: Node) -> Iterator[list[Node]]:
        """Yields a list which, after the block, holds the nodes that it inserted before that node."""
        added: list[Node] = []
        node = before.prev
        yield added
        while (node := node.next) is not before:
            added.append(node)

    def replace(self, node: Node, result: Any) -> None:
        """`result` is a node, or a sequence of them for an op with several outputs."""
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
            if result.meta.get(REWRITTEN) and EQUALS in node.meta:
                result.meta.setdefault(EQUALS, node.meta[EQUALS])
        else:
            for user in list(node.users):
                index: Any = user.args[1]
                self.replace(user, result[index])
        self.gm.graph.erase_node(node)

    def add(self, origin: Node, target: Any, args: Any, kwargs: Any) -> Node:
        value = self._fake_result(target, args, kwargs)
        short_name = target.__name__.split(".")[0].strip("_")
        node = self.gm.graph.create_node("call_function", target, args, kwargs, f"{origin.name}_{short_name}")
        return self._adopt(node, origin, value)

    def infer_value(self, node: Node) -> None:
        """Gives a node the fake value that follows from those of its inputs."""
        if node.op == "get_attr":
            self.fake_value(node)
        else:
            _note_value(node, self._fake_result(node.target, node.args, node.kwargs))

    def _fake_result(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_arg((args, kwargs), self.fake_value)
        with self.fake_mode, enable_python_dispatcher():  # C++ kernels take no dynamic sizes
            return target(*args, **kwargs)

    def add_constant(self, origin: Node, tensor: torch.Tensor) -> Node:
        # Torch-TensorRT frees attributes with this prefix once they are in an engine.
        names = (f"_frozen_param_trtparity{number}" for number in self._numbers)
        name = next(each for each in names if not hasattr(self.gm, each))
        self.gm.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        node = self.gm.graph.get_attr(name)
        return self._adopt(node, origin, self.fake_mode.from_tensor(tensor, static_shapes=True))

    def _adopt(self, node: Node, origin: Node, value: Any) -> Node:
        node.meta.update({key: origin.meta[key] for key in _INHERITED if key in origin.meta})
        node.meta[REWRITTEN] = True
        _note_value(node, value)
        self.constants.classify(node)
        return node

    def fake_value(self, node: Node) -> Any:
        """A constant gets one in the graph's fake mode, if Torch-TensorRT's passes left it without."""
        value = node.meta.get("val")
        if node.op == "get_attr" and not self.fake_mode.is_our_fake(value):
            value = node.meta["val"] = self.fake_mode.from_tensor(
                self.constants.value(node), static_shapes=True
            )
        return value


def _note_value(node: Node, value: Any) -> None:
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):  # some of Torch-TensorRT's validators read only this
        node.meta["tensor_meta"] = _extract_tensor_metadata(value, include_contiguity=False)


def lacks_value(node: Node) -> bool:
    return node.op == "call_function" and "val" not in node.meta and bool(node.users)


def infer_values(graph: GraphEditor) -> None:
    """Torch-TensorRT computes the values of the nodes that its passes add only after the last pass."""
    for node in filter(lacks_value, graph.gm.graph.nodes):
        if all("val" in each.meta or graph.constants.is_known(each) for each in node.all_input_nodes):
            try:
                graph.infer_value(node)
            except (RuntimeError, TypeError, IndexError):
                continue  # Torch-TensorRT's passes for complex numbers leave stale values on the inputs
