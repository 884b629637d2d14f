"""Rebuilds each matmul of floats and a narrow weight in the form whose kernel reads the weight narrow.

`kernel_form.py` lists the conditions on the weight. On the layer, they are:

1. The user has registered no converter or repair for its node.
2. Its `alpha` cannot bring back a product that left fp16's range. Otherwise the matmul is in fp32.
3. `alpha` and `beta` scale in fp32, and a `beta` of 0 leaves the addend unread.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity._host.engines import profiles
from trtparity.graph.constants import Constants
from trtparity.graph.cost import estimated_time
from trtparity.graph.equal_nodes import first_equals
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.marks import CORRECTS_OFFSETS, LOSSY, ORIGIN, READS_NARROW, Lossy
from trtparity.graph.nodes import argument, value_of
from trtparity.graph.sizes import usual_count
from trtparity.graph.views import RESHAPES, TRANSPOSES
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.canonical import recipe_of
from trtparity.lowering.quantization.weights.kernel_form import KernelForm, adds_up_to, joined, kernel_form
from trtparity.lowering.quantization.weights.narrow_weight import NarrowWeight, narrow_weight
from trtparity.lowering.repairs.matmul import addmm_in_float32
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import is_ours, needs_repair
from trtparity.quant import DEQUANTIZE, FORMATS, HALVES, Format

aten = torch.ops.aten

_FEW_ROWS = 8
"""Up to here a layer waits for its weight, and can do without tensor cores."""

# Neither has a bound: the result is held to its type's tolerance, and the weight not to its last bit.
_OFFSETS = Lossy("a second matmul takes out the weight's zero points")
_FUSED_SCALES = Lossy("its kernel rounds the weight's scales or their products unlike eager")


class _Layer(NamedTuple):
    node: Node
    x: Node
    operand: Node
    weight_first: bool

    @property
    def has_outputs_first(self) -> bool:
        """Whether the operand is a weight of outputs by inputs."""
        return self.weight_first or self.node.target is aten.linear.default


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
        each
        for each in layers
        if _has_narrow_weight(constants, each) and may_rebuild(graph, each.node, addmm_in_float32)
    ]
    if not layers:
        return
    equal, by_input = first_equals(nodes, constants), dict[Any, list[_Layer]]()
    for layer in layers:
        by_input.setdefault((equal[layer.x], layer.weight_first), []).append(layer)
    for sharing in by_input.values():
        _rebuild(graph, sharing)


def _has_narrow_weight(constants: Constants, layer: _Layer) -> bool:
    return constants.is_known(layer.operand) and not constants.is_foldable(layer.operand)


def may_rebuild(graph: Lowering, node: Node, replaced_repair: Any = None) -> bool:
    """A converter or a repair for the op must still get its node, unless the pass does that repair itself."""
    is_empty = any(isinstance(size, int) and not size for size in value_of(node).shape)
    return graph.may_rewrite(node) and not (
        is_empty or is_ours(node) or needs_repair(node, unless=replaced_repair)
    )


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


def _form_of(graph: Lowering, layer: _Layer, weight: NarrowWeight) -> KernelForm | None:
    element, dtype = weight.format, value_of(layer.node).dtype
    if element.name == "int4" and not (graph.settings.immutable_weights and capabilities.has("int4")):
        element = FORMATS["int8"]
    if dtype not in (*HALVES, torch.float32) or weight.codes.shape[-2] <= 2 or not has_weight_kernel(element):
        return None
    alpha = layer.node.kwargs.get("alpha", 1)
    keeps_the_range = dtype != torch.float16 or (isinstance(alpha, int | float) and 1 <= abs(alpha) <= 2)
    form = kernel_form(weight, element, dtype, in_float32=not keeps_the_range)
    if form is None or (graph.options.exact_rounding and not (form.is_exact and form.dtype == dtype)):
        return None
    if form.dtype != dtype and graph.options.prefer != "size" and _is_slower_in_float32(layer, weight):
        return None
    if weight.has_offsets and not adds_up_to(weight, _as_matrix(layer, graph.constants.value(layer.operand))):
        return None
    block = weight.codes.shape[-1] // form.scale.shape[-1]
    return form if element.bits == 8 or block in (64, 128) or capabilities.has("any_block_size") else None


def _is_slower_in_float32(layer: _Layer, weight: NarrowWeight) -> bool:
    """Than the float layer, at the example's rows. Of several profiles, one is mostly for a single token."""
    result, rows = value_of(layer.node), usual_count(layer.node) / weight.codes.shape[-2]
    if len(profiles.CURRENT.get()) > 1:
        return False
    narrow = estimated_time(weight.format.bits / 8, rows, "float32")
    return narrow > estimated_time(result.itemsize, rows, str(result.dtype).removeprefix("torch."))


def _rebuild(graph: Lowering, sharing: list[_Layer]) -> None:
    """Layers on one input become one. The builder would join them too, but often expands them to do so."""
    alike: dict[Any, list[tuple[_Layer, NarrowWeight, KernelForm]]] = {}
    for layer in sharing:
        node, weight = layer.node, narrow_weight(graph.constants, layer.operand)
        if weight is None or weight.codes.dim() < 2:
            continue
        if weight.codes.shape[:-2].numel() == 1:  # as `einsum` leaves it
            weight = weight.as_matrix()
        by_outputs = layer.has_outputs_first
        weight = weight if by_outputs else weight.transposed(lambda each: each.mT)
        if weight.has_offsets and weight.codes.dim() == 2 and _has_few_rows(layer, len(weight.codes)):
            _sum_products(graph, layer, weight)
            continue
        if (form := _form_of(graph, layer, weight)) is None:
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


def _as_matrix(layer: _Layer, operand: Tensor) -> Tensor:
    """The weight as outputs by inputs."""
    matrix = operand if operand.dim() == 2 else operand.reshape(operand.shape[-2:])
    return matrix if layer.has_outputs_first else matrix.t()


def _input(layer: _Layer) -> Node:
    """An earlier layer may have replaced `layer.x`."""
    return factors(layer.node)[1 if layer.weight_first else 0]


def _as_rows(layer: _Layer, x: Tensor) -> Tensor:
    return x.mT if layer.weight_first and x.dim() > 1 else x


def _has_few_rows(layer: _Layer, outputs: int) -> bool:
    result = value_of(layer.node)
    is_few = isinstance(result.numel(), int) and result.numel() <= _FEW_ROWS * outputs
    return is_few and result.dtype in (*HALVES, torch.float32)


def _sum_products(graph: Lowering, layer: _Layer, weight: NarrowWeight) -> None:
    """No matmul takes a zero point, but the builder fuses a whole dequantize into a sum of products.

    That kernel reads the codes once and forms eager's own weights, so nothing cancels in it. It takes in no
    transpose or gather, so the codes are laid out anew, unless that would change a weight.
    """
    eager = _as_matrix(layer, graph.constants.value(layer.operand))
    op, order = weight.with_zero_points(eager.dtype), weight.order
    is_same = order is None or order.shape == (1, eager.shape[1])
    is_same = is_same and torch.equal(DEQUANTIZE(*op.args()), eager if order is None else eager[:, order[0]])

    def product(x: Tensor, operand: Tensor) -> Tensor:
        rows = _as_rows(layer, x).reshape(-1, 1, eager.shape[1])
        rows = rows.index_select(2, order[0].int()) if is_same and order is not None else rows
        values = operand if is_same else _as_matrix(layer, operand)
        return (rows.float() * values.float()).sum(2)

    operand = graph.emit(weight.source, lambda: DEQUANTIZE(*op.args())) if is_same else layer.operand
    with graph.collecting(layer.node) as added:
        y = graph.emit(layer.node, product, _input(layer), operand)
    (products,) = (each for each in added if each.target is aten.mul.Tensor)
    _replace(graph, [layer], [len(eager)], products, y, None)


def _multiply(
    graph: Lowering, layers: Sequence[_Layer], widths: list[int], form: KernelForm, values: Node
) -> None:
    def product(x: Tensor, values: Tensor) -> Tensor:
        return form.product(_as_rows(layers[0], x), values)

    with graph.collecting(layers[0].node) as added:
        y = graph.emit(layers[0].node, product, _input(layers[0]), values)
    *corrections, matmul = filter(layer_kind, added)
    loss = _OFFSETS if corrections else None if form.is_exact else _FUSED_SCALES
    _replace(graph, layers, widths, matmul, y, loss)
    for each in corrections:
        each.meta[CORRECTS_OFFSETS] = matmul.meta[READS_NARROW]
        graph.settings.disable_tf32 = True  # TF32 would round what the two matmuls must cancel


def _replace(
    graph: Lowering, layers: Sequence[_Layer], widths: list[int], reader: Node, y: Node, loss: Lossy | None
) -> None:
    """`y` is a matrix with the products of all the layers, and `reader` the node that multiplies."""

    def result(layer: _Layer, start: int, width: int, y: Tensor, x: Tensor, addend: Tensor | None) -> Tensor:
        like, y = value_of(layer.node), y if len(layers) == 1 else y[:, start : start + width]
        y = y.reshape(*x.mT.shape[:-1], width).mT if layer.weight_first and x.dim() > 1 else y
        alpha, beta = (layer.node.kwargs.get(name, 1) for name in ("alpha", "beta"))
        y = _scaled(y.reshape(like.shape), alpha)
        return (y if addend is None else y + _scaled(addend, beta)).to(like.dtype)

    x = _input(layers[0])
    reader.meta[READS_NARROW] = [(each.node.name, each.node.meta.get(ORIGIN)) for each in layers]
    for layer, start, width in zip(layers, accumulate([0, *widths]), widths, strict=False):
        own = functools.partial(result, layer, start, width)
        replacement = graph.emit(layer.node, own, y, x, _addend(layer.node))
        if loss:
            replacement.meta[LOSSY] = loss
        graph.replace(layer.node, replacement)
    reader.name = layers[0].node.name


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
    return x if factor == 1 else x.float() * factor


def _addend(node: Node) -> Any:
    if node.target is aten.addmm.default:
        return node.args[0] if node.kwargs.get("beta", 1) else None
    return argument(node, "bias") if node.target is aten.linear.default else None
