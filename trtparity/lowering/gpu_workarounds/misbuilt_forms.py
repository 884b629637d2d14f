"""Single nodes that Torch-TensorRT 2.15 says the builder gets wrong. Earlier releases still emit them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import releases
from trtparity.graph.attention import ATTENTION
from trtparity.graph.nodes import argument, dtype_of, has_shape, is_number, is_stored, packet, value_of
from trtparity.graph.views import VIEWS, behind_views
from trtparity.lowering.repairs.attention import attention_as_matmuls
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import HALVES
from trtparity.registry import Stage, rule

aten = torch.ops.aten

_ANDS = (aten.logical_and, aten.bitwise_and)
_ORS = (aten.logical_or, aten.bitwise_or)


def _has_a_small_operand(node: Node) -> bool:
    """One that is 0-d, or a constant that is broadcast."""

    def is_small(x: Any) -> bool:
        if not dtype_of(x) or not value_of(x).dim():
            return True
        return is_stored(x) and not has_shape(x, value_of(node).shape)

    is_on_tensors = not any(map(is_number, node.all_input_nodes))
    return dtype_of(node) == torch.bool and is_on_tensors and any(map(is_small, node.args))


@rule(*_ANDS, *_ORS, stage=Stage.GPU_WORKAROUND, when=_has_a_small_operand, scope="converted")
def count_true_operands(node: Node, a: Any, b: Any) -> Tensor:
    """The builder folds `x & False` and `x | True` wrongly, and misreads a 0-d operand. It adds rightly."""
    needed = 2 if packet(node) in _ANDS else 1
    a, b = sorted((a, b), key=is_constant)
    if is_constant(b):
        b = torch.as_tensor(b).bool()
        is_idle = bool(b.all() if needed == 2 else not b.any())
        if is_idle and a.dtype == torch.bool and has_shape(node, a.shape):
            result: Tensor = a.clone()
            return result
    a, b = ((x if x.dtype == torch.bool else x != 0).int() for x in (a, b))
    return a + b > needed - 1  # `>=` would become an `or`


def _has_one_element(node: Node) -> bool:
    x = value_of(node)
    return x.dim() == 0 or statically_known_true(x.shape[argument(node, "dim")] == 1)


@rule(aten._softmax, stage=Stage.GPU_WORKAROUND, when=_has_one_element, scope="converted")
def softmax_of_one_element(node: Node, x: Tensor, /, *_: Any) -> Tensor:
    """The builder fuses such a softmax wrongly into a matmul. It is 1, or NaN unless `x` is finite."""
    return torch.where(x.abs() < torch.inf, 1.0, torch.nan).to(value_of(node).dtype)


def _has_a_constant_key(node: Node) -> bool:
    """The builder folds the key's transpose into the constant, and its 16-bit kernel is then wrong."""
    key: Any = node.args[1]
    while key.target in (*VIEWS, aten._to_copy.default) and len(key.all_input_nodes) == 1:
        key = key.args[0]
    return dtype_of(node) in HALVES and is_stored(key)


def _crashes_on_widened_operands(node: Node) -> bool:
    """From 11.4 on, the builder takes such a cast into the layer, and then has no kernel for it."""
    if dtype_of(node) != torch.float32 or not releases.has_tensorrt(standard=(11, 4)):
        return False
    sources = (behind_views(each)[0] for each in node.args[:3])
    return any(x.target is aten._to_copy.default and dtype_of(x.args[0]) in HALVES for x in sources)


def _is_misbuilt(node: Node) -> bool:
    is_inference = not argument(node, "dropout_p")
    return is_inference and (_has_a_constant_key(node) or _crashes_on_widened_operands(node))


@rule(ATTENTION, stage=Stage.GPU_WORKAROUND, when=_is_misbuilt, scope="converted")
def attend_without_the_layer(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    return attention_as_matmuls(node, *args, **kwargs)
