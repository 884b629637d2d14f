"""Turns ordinary PyTorch code into nodes.

The code sees constants as real tensors, so what it computes from them is folded on the spot. All else
is a fake tensor, and each op on one becomes a node.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtparity._host import host_api
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.lowering.rewriter.size_formulas import in_integers
from trtparity.lowering.rewriter.size_guards import SizeGuard
from trtparity.quant import DEQUANTIZE
from trtparity.registry import Refusal


def is_constant(value: Any) -> bool:
    """In a frontend or a repair: whether the value is known at compile time, and so may be inspected."""
    return not isinstance(value, FakeTensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _storages_of(value: Any) -> set[StorageWeakRef]:
    tensors = (each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor))
    return {StorageWeakRef(each.untyped_storage()) for each in tensors if each.layout == torch.strided}


class Recorder(TorchDispatchMode):
    """Turns the ops that a function calls into nodes in front of `origin`."""

    def __init__(self, graph: GraphEditor, origin: Node) -> None:
        super().__init__()
        self._graph, self._origin = graph, origin
        self._nodes: dict[int, tuple[Any, Node]] = {}  # holds each value, so that its id is not reused
        self._storages: set[StorageWeakRef] = set()  # of the constants shown, which may be the model's own

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = map_arg(args, self.show), map_arg(kwargs, self.show)
        with self._graph.gm.graph.inserting_before(self._origin):
            with self:
                result = function(*args, **kwargs)
            return pytree.tree_map(self.node_for, result)

    def show(self, node: Node) -> Any:
        """The value that the code gets for a node: a real tensor for a constant, else a fake one."""
        constants = self._graph.constants
        if constants.is_foldable(node):
            value = constants.value(node)
            self._storages |= _storages_of(value)
            return self._note(value, node) if node.op == "get_attr" else value
        value = self._graph.fake_value(node)
        if isinstance(value, FakeTensor) and id(value) in self._nodes:  # two nodes may share one
            with self._graph.fake_mode:
                value = value.detach()
        return self._note(value, node)

    def _note(self, value: Any, node: Node) -> Any:
        self._nodes[id(value)] = value, node
        return value

    def node_for(self, value: Any) -> Any:
        """The reverse of `show`. It adds nodes for new constants and sizes."""
        if isinstance(value, torch.SymInt):
            return self.size_node(value.node.expr)
        if isinstance(value, torch.SymFloat):  # the dispatcher hands over another object than was shown
            shown = (each for each, _ in self._nodes.values() if isinstance(each, torch.SymFloat))
            value = next((each for each in shown if each.node.expr == value.node.expr), value)
        if not isinstance(value, torch.Tensor) and is_constant(value):
            return value
        if id(value) not in self._nodes:
            if not is_constant(value):
                raise Refusal("an argument is a number computed at run time; pass it as a tensor")
            self._note(value, self._graph.add_constant(self._origin, value))
        return self._nodes[id(value)][1]

    def size_node(self, size: sympy.Expr) -> Any:
        """Computes the formula from the inputs' sizes, and from those of the values shown so far."""
        if size.is_Integer:
            return int(size)
        inputs = self._graph.gm.graph.find_nodes(op="placeholder") if size.is_Symbol else ()
        for value, node in [*self._nodes.values(), *((each.meta.get("val"), each) for each in inputs)]:
            if isinstance(value, torch.SymInt) and value.node.expr == size:
                return node
            for axis, each in enumerate(getattr(value, "shape", ())):
                if isinstance(each, torch.SymInt) and each.node.expr == size:
                    return self._add(torch.ops.aten.sym_size.int, (node, axis))
        if type(size).__name__ == "Max":  # Torch-TensorRT converts only the minimum of sizes
            negated = (self.size_node(-each) for each in size.args)
            return self._add(
                operator.mul, (functools.reduce(lambda *pair: self._add(torch.sym_min, pair), negated), -1)
            )
        if type(size).__name__ in ("Mod", "PythonMod"):  # Torch-TensorRT's has the dividend's sign
            above, below = map(self.size_node, size.args)
            multiple = self._add(operator.mul, (self._add(operator.floordiv, (above, below)), below))
            return self._add(operator.sub, (above, multiple))
        if size.is_Pow and size.exp.is_Integer and size.exp > 1:  # as the elements of a square matrix
            return self._add(operator.mul, (self.size_node(size.base), self.size_node(size / size.base)))
        combine = {
            "Add": operator.add,
            "Mul": operator.mul,
            "FloorDiv": operator.floordiv,
            "Min": torch.sym_min,
        }
        if type(size).__name__.endswith("ToInt") and (whole := in_integers(size)) != size:
            return self.size_node(whole)
        operation = combine.get(type(size).__name__)
        if operation is None:
            raise Refusal(f"cannot compute the dynamic size {size}; make that axis static")
        return functools.reduce(lambda a, b: self._add(operation, (a, b)), map(self.size_node, size.args))

    def _add(self, target: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> Node:
        return self._graph.add(self._origin, target, tuple(args), kwargs or {})

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Torch-TensorRT has decomposed the model already, and converts only what that leaves."""
        decompose = op.decompose if op._can_decompose() else host_api.decomposition_of(op)
        if decompose is None or op._schema.is_mutable:
            return NotImplemented
        with self:
            return decompose(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op is not DEQUANTIZE and not is_random and all(map(is_constant, leaves)):
            if op._schema.is_mutable and self._storages & _storages_of(kwargs.get("out", args[:1])):
                raise RuntimeError(f"{op} would write to a constant of the model; clone it first")
            return op(*args, **kwargs)
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return self._note(op(*args), self.node_for(args[0]))
        if (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        if op is torch.ops.aten._local_scalar_dense.default:
            raise Refusal("its replacement reads the value of a run-time tensor; use torch.where instead")
        if op._schema.is_mutable:
            raise Refusal(
                f"its replacement calls {op} on a run-time tensor; use only ops that return new tensors"
            )
        if op is torch.ops.aten.view.default:  # left in PyTorch, it may meet other strides than here
            op = torch.ops.aten.reshape.default
        node = self._add(op, *pytree.tree_map(self.node_for, (args, kwargs)))
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            return self._note(value, node)
        return type(value)(
            self._note(each, self._add(operator.getitem, (node, i))) for i, each in enumerate(value)
        )


class RepairRecorder(Recorder):
    """Keeps whole the ops that Torch-TensorRT converts whole, such as `linear` and attention.

    It also keeps the code from assuming anything about a dynamic size.
    """

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._guard, fixed = SizeGuard(self._graph.fake_mode.shape_env), self._fixed_sizes()

        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._guard.watching():
                return function(*args, **kwargs)

        with torch._C._AutoDispatchBelowAutograd():  # autograd would decompose them
            result = super().record(guarded, args, kwargs)
        if self._fixed_sizes() - fixed:
            raise ValueError("it fixes a dynamic size to the example's value; use x.shape, not a number")
        return result

    def _fixed_sizes(self) -> set[Any]:
        shape_env = self._graph.fake_mode.shape_env
        replacements = {} if shape_env is None else shape_env.replacements
        return {size for size, value in replacements.items() if value.is_number}

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_whole = op is self._origin.target or host_api.converts_whole(op)
        return NotImplemented if is_whole else super()._decomposed(op, args, kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._guard.lifted():
            return super().__torch_dispatch__(op, types, args, kwargs)
