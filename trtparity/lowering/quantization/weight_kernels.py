"""Rebuilds each matmul of floats and a narrow weight in the form whose kernel reads the weight narrow."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import capabilities
from trtparity.graph.constants import Constants
from trtparity.graph.equal_nodes import first_equals
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.marks import CORRECTS_OFFSETS, LOSSY, ORIGIN, READS_NARROW, Lossy
from trtparity.graph.nodes import argument, value_of
from trtparity.graph.views import RESHAPES, TRANSPOSES
from trtparity.lowering.context import Lowering
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.canonical import recipe_of
from trtparity.lowering.quantization.kernel_form import KernelForm, joined, kernel_form
from trtparity.lowering.quantization.narrow_weight import NarrowWeight, narrow_weight
from trtparity.lowering.repairing import needs_repair
from trtparity.lowering.replacing import is_ours
from trtparity.quant import FORMATS, HALVES, Format

aten = torch.ops.aten


def _rounding_of_the_largest(args: Any, kwargs: Any, result: Tensor) -> Tensor:
    share = max(torch.finfo(result.dtype).eps, 32 * torch.finfo(torch.float32).eps)
    return share * result.float().abs().nan_to_num(0, 0).max()


_OFFSETS = Lossy("a second matmul takes out the weight's zero points", _rounding_of_the_largest)
_FUSED_SCALES = Lossy("its kernel rounds the weight's scales or their products unlike eager")


class _Layer(NamedTuple):
    node: Node
    x: Node
    operand: Node
    weight_first: bool


def reach_weight_kernels(graph: Lowering) -> None:
    nodes, constants = list(graph.gm.graph.nodes), graph.constants
    behind = fusion.operands_behind(nodes, fusion.native_operands(constants, nodes))
    layers = []
    for node in nodes:
        if layer_kind(node) != "matmul" or all(behind.get(each) for each in factors(node)):
            continue  # with a DQ behind both, another kernel reads both narrow
        first, second = factors(node)
        if not constants.is_known(first):
            layers.append(_Layer(node, first, _without_broadcast(node, second), weight_first=False))
        elif not constants.is_known(second):
            layers.append(_Layer(node, second, first, weight_first=True))
    layers = [
        each for each in layers if _has_narrow_weight(constants, each) and may_rebuild(graph, each.node)
    ]
    equal, by_input = first_equals(nodes if layers else (), constants), dict[Any, list[_Layer]]()
    for layer in layers:
        by_input.setdefault((equal[layer.x], layer.weight_first), []).append(layer)
    for sharing in by_input.values():
        _rebuild(graph, sharing)


def _has_narrow_weight(constants: Constants, layer: _Layer) -> bool:
    return constants.is_known(layer.operand) and not constants.is_foldable(layer.operand)


def may_rebuild(graph: Lowering, node: Node) -> bool:
    """A user's converter or repair for the op must still get its node."""
    is_empty = any(isinstance(size, int) and not size for size in value_of(node).shape)
    return graph.may_rewrite(node) and not (is_empty or is_ours(node) or needs_repair(node))


def _without_broadcast(layer: Node, weight: Any) -> Node:
    """A decomposed linear layer may repeat its matrix for `bmm`."""
    matrix = weight
    while value_of(matrix).dim() > 2 and matrix.target in (*RESHAPES, aten.expand.default):
        matrix = matrix.args[0]
    repeats = layer.target is aten.bmm.default or all(str(n) == "1" for n in value_of(weight).shape[:-2])
    is_same = str(value_of(matrix).shape) == str(value_of(weight).shape[-2:])
    return matrix if repeats and is_same else weight


def has_weight_kernel(element: Format) -> bool:
    name = element.name
    exists = name == "int8" or (name in ("int4", "fp8") and capabilities.has(name))
    return exists and capabilities.has(f"{name}_weight_kernel")


def _form_of(graph: Lowering, weight: NarrowWeight, dtype: torch.dtype) -> KernelForm | None:
    element = weight.format
    if element.name == "int4" and not (graph.settings.immutable_weights and capabilities.has("int4")):
        element = FORMATS["int8"]
    if dtype not in (*HALVES, torch.float32) or weight.codes.shape[-2] <= 2 or not has_weight_kernel(element):
        return None
    if any(torch.finfo(each).eps > torch.finfo(dtype).eps for each in weight.roundings):
        return None  # eager's weight has lost bits that the result's type would show
    form = kernel_form(weight, element, dtype)
    if form is None or (graph.options.exact_rounding and not (form.is_exact and form.dtype == dtype)):
        return None
    block = weight.codes.shape[-1] // form.scale.shape[-1]
    return form if element.bits == 8 or block in (64, 128) or capabilities.has("any_block_size") else None


def _rebuild(graph: Lowering, sharing: list[_Layer]) -> None:
    """Layers on one input become one. The builder would join them too, but often expands them to do so."""
    alike: dict[Any, list[tuple[_Layer, NarrowWeight, KernelForm]]] = {}
    for layer in sharing:
        node, weight = layer.node, narrow_weight(graph.constants, layer.operand)
        if weight is None or weight.codes.dim() < 2:
            continue
        if weight.codes.shape[:-2].numel() == 1:  # as `einsum` leaves it
            weight = weight.as_matrix()
        by_outputs = layer.weight_first or node.target is aten.linear.default
        weight = weight if by_outputs else weight.transposed(lambda each: each.mT)
        if (form := _form_of(graph, weight, value_of(node).dtype)) is None:
            continue
        if weight.codes.dim() == 2:
            alike.setdefault(form.layout() or node, []).append((layer, weight, form))
        elif form.is_even and not by_outputs and form.dtype == value_of(node).dtype:  # a batch of weights
            values = graph.emit(node, lambda w: w.mT, graph.emit(weight.source, form.dequantized))
            node.replace_input_with(layer.operand, values)
            node.meta[READS_NARROW] = [(node.name, node.meta.get(ORIGIN))]
    for members in alike.values():
        layers, weights, forms = zip(*members, strict=True)
        form, weight, first = joined(forms), weights[0], layers[0]
        is_kept = form.is_exact and form.is_even and form.scale is weight.scale
        is_kept = is_kept and _is_unshared(first.operand, weight.source)
        values = weight.source if is_kept else graph.emit(weight.source, form.dequantized)
        is_stored_transposed = is_kept and not weight.codes.is_contiguous()
        values = values if is_stored_transposed else graph.emit(first.node, torch.t, values)
        _multiply(graph, layers, [len(each.codes) for each in forms], form, values)


def _multiply(
    graph: Lowering, layers: Sequence[_Layer], widths: list[int], form: KernelForm, values: Node
) -> None:
    x = factors(layers[0].node)[layers[0].weight_first]  # an earlier layer may have replaced `layer.x`
    is_swapped = layers[0].weight_first and value_of(x).dim() > 1

    def product(x: Tensor, values: Tensor) -> Tensor:
        return form.product(x.mT if is_swapped else x, values)

    def result(node: Node, start: int, width: int, y: Tensor, x: Tensor, addend: Tensor | None) -> Tensor:
        like, y = value_of(node), y if len(layers) == 1 else y[:, start : start + width]
        y = y.reshape(*x.mT.shape[:-1], width).mT if is_swapped else y
        y = _scaled(y.reshape(like.shape), node.kwargs.get("alpha", 1))
        return (y if addend is None else y + _scaled(addend, node.kwargs.get("beta", 1))).to(like.dtype)

    with graph.collecting(layers[0].node) as added:
        y = graph.emit(layers[0].node, product, x, values)
    *corrections, matmul = filter(layer_kind, added)
    matmul.meta[READS_NARROW] = [(each.node.name, each.node.meta.get(ORIGIN)) for each in layers]
    for each in corrections:
        each.meta[CORRECTS_OFFSETS] = matmul.meta[READS_NARROW]
    for (node, *_), start, width in zip(layers, accumulate([0, *widths]), widths, strict=False):
        own = functools.partial(result, node, start, width)
        replacement = graph.emit(node, own, y, x, _addend(node))
        if corrections or not form.is_exact:
            replacement.meta[LOSSY] = _OFFSETS if corrections else _FUSED_SCALES
        graph.replace(node, replacement)
    matmul.name = layers[0].node.name


def _is_unshared(operand: Any, source: Node) -> bool:
    """Whether only transposes lead from a DQ layer to the matmul, and to nothing else."""
    while operand.target in TRANSPOSES and len(operand.users) == 1:
        operand = operand.args[0]
    parts = (source, *source.all_input_nodes)
    return (
        operand is source
        and value_of(source).dim() == 2
        and all(len(each.users) == 1 for each in parts)
        and recipe_of(source).scaling == "layer"
    )


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if factor == 1 else x * factor


def _addend(node: Node) -> Any:
    if node.target is aten.addmm.default:
        return node.args[0] if node.kwargs.get("beta", 1) else None
    return argument(node, "bias") if node.target is aten.linear.default else None
