"""Stand-ins for common ops that Torch-TensorRT has no converter for, and that are a few ops which it has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from trtparity.graph.nodes import argument, dtype_of, packet, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.registry import node_repair

aten = torch.ops.aten


@node_repair(
    *(aten.view_copy.default, aten.permute_copy, aten.t_copy, aten.transpose_copy, aten.expand_copy),
    *(aten.squeeze_copy, aten.unsqueeze_copy, aten.narrow_copy, aten.slice_copy, aten.select_copy),
    *(
        aten.split_copy,
        aten.split_with_sizes_copy,
        aten.unbind_copy,
        aten.diagonal_copy,
        aten.as_strided_copy,
    ),
    *(aten.alias_copy, aten.detach_copy),
    scope="unconverted",
)
def view_without_copying(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT converts the view, but not its copying form. In an engine the two are the same."""
    name = packet(node).__name__.removesuffix("_copy")
    return getattr(aten, "reshape" if name == "view" else name)(*args, **kwargs)


def _squeezes_unnamed_or_dynamic_axes(node: Node) -> bool:
    shape = value_of(node.args[0]).shape
    if has_free_unbacked_symbols(shape):  # only the data tell whether such an axis goes
        return False
    if node.target is aten.squeeze.default:
        return True
    return is_dynamic(*shape) and is_dynamic(*(shape[axis] for axis in tree_leaves(argument(node, "dim"))))


@node_repair(aten.squeeze.default, when=_squeezes_unnamed_or_dynamic_axes, scope="unconverted")
@node_repair(aten.squeeze.dim, aten.squeeze.dims, when=_squeezes_unnamed_or_dynamic_axes)
def squeeze_each_axis(node: Node, x: Tensor, dim: Any = None) -> Tensor:
    """Torch-TensorRT squeezes only static axes that are named."""
    named = range(x.dim()) if dim is None else tree_leaves(dim)
    static = [axis for axis in named if not is_dynamic(x.shape[axis])]
    return x.squeeze(static) if static else x


@node_repair(aten.all, scope="unconverted")
def all_as_not_any(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT converts only `any`."""
    return aten.any(x.logical_not(), *args, **kwargs).logical_not()


@node_repair(aten._log_softmax.default, scope="unconverted")
def log_softmax_from_the_maximum(node: Node, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Torch-TensorRT takes the log of a softmax, which is -inf once that underflows."""
    if statically_known_true(x.numel() == 0):
        return x
    shifted = x.float() - x.float().amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(dtype_of(node))


@node_repair(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, scope="unconverted")
def fill_with_zeros(node: Node, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT makes an empty tensor only of a static shape and without a device."""
    wanted = value_of(node)
    return torch.zeros(wanted.shape, dtype=wanted.dtype, device=wanted.device)


def _stays_on_its_device(node: Node) -> bool:
    return "dtype" not in node.kwargs and value_of(node).device == value_of(node.args[0]).device


@node_repair(aten._to_copy.default, when=_stays_on_its_device, scope="unconverted")
def copy_without_a_cast(node: Node, x: Tensor, /, **_: Any) -> Tensor:
    """Torch-TensorRT converts a copy only if it names a dtype."""
    return x


@node_repair(torch.ops.prims.convert_element_type.default, scope="unconverted")
def cast_by_copying(node: Node, x: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's decompositions leave this cast where they compute 16 bits in float32."""
    return x.to(dtype)


@node_repair(aten.cat.default, scope="unconverted")
def join_without_empty_vectors(node: Node, parts: list[Tensor], dim: int = 0) -> Tensor:
    """Eager skips an empty vector among tensors of another rank. A dynamic KV cache starts as one."""
    return torch.cat([each.to(dtype_of(node)) for each in parts if each.dim() == value_of(node).dim()], dim)


@node_repair(
    aten._trilinear.default,
    when=lambda node: list(node.args[3:7]) == [[1, 3], [0], [1, 2], [2, 3]],
    scope="unconverted",
)
def multiply_one_side_first(node: Node, left: Tensor, weight: Tensor, right: Tensor, /, *_: Any) -> Tensor:
    """Torch-TensorRT has no converter for `nn.Bilinear`."""
    products = left @ weight.transpose(0, 1).flatten(1)
    wide = torch.float32 if left.is_floating_point() else torch.int64
    return (products.unflatten(1, weight.shape[::2]).to(wide) * right.to(wide)[:, None]).sum(2).to(left.dtype)
