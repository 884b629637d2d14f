"""Finds the node whose decomposition by Torch-TensorRT computes something else than the op itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtparity._host.engines import compiling
from trtparity.checking.running.calls import cpu_copy
from trtparity.checking.verdict.compare import TOLERANCES, compare_form, distance, precision_of
from trtparity.graph.borrowing import borrowed
from trtparity.graph.copying import copy_program
from trtparity.graph.running import evaluate, run_module


class _Comparing(TorchDispatchMode):
    """Runs each op both ways. A mode also sees the ops inside a composite one, such as `log_softmax`."""

    def __init__(self, decompositions: dict[Any, Any]) -> None:
        super().__init__()
        self.differs, self._decompositions = False, decompositions

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wanted = op(*args, **(kwargs or {}))
        if (
            (decompose := self._decompositions.get(op))
            and not op._schema.is_mutable
            and torch.is_tensor(_first(wanted))
        ):
            with suppress(Exception):  # one that declines these arguments
                got, own = _first(decompose(*args, **(kwargs or {}))), _first(wanted)
                is_close = distance(got, own) <= TOLERANCES.get(precision_of(own) or own.dtype, 0)
                self.differs |= torch.is_tensor(got) and bool(
                    compare_form("", got, own, False) or not is_close
                )
        return wanted


def _first(result: Any) -> Any:
    return next(iter(pytree.tree_leaves(result)), None)


def wrongly_decomposed(program: ExportedProgram, inputs: Sequence[Any]) -> Node | None:
    found: list[Node] = []

    def compute(node: Node, args: Any, kwargs: Any) -> Any:
        if found or not isinstance(node.target, torch._ops.OpOverload):
            return evaluate(module, node, args, kwargs)
        with _Comparing(decompositions) as comparing:
            value = evaluate(module, node, args, kwargs)
        if comparing.differs:
            found.append(node)
        return value

    with suppress(Exception):  # this only explains a difference that the report has already
        module = copy_program(program).run_decompositions({}).module()
        decompositions = compiling.own_decompositions()
        with borrowed([module]), torch.no_grad():
            run_module(module, list(map(cpu_copy, inputs)), compute)
        return found[0] if found else None
    return None
