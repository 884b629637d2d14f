"""Weights that no kernel reads narrow. The engine stores them as floats, or each call expands them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.constants import Constants
from trtparity.graph.layers import factors, is_convolution, is_transposed_convolution, layer_kind
from trtparity.graph.marks import EQUALS, READS_NARROW, RECIPE, WEIGHT
from trtparity.graph.nodes import is_stored, value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.activations.convolutions import FASTER_AS_FLOATS, dequantize_behind
from trtparity.lowering.quantization.canonical import Dequantize
from trtparity.lowering.quantization.weights.plain_linear import restore_linear
from trtparity.lowering.quantization.weights.weight_kernels import has_weight_kernel, may_rebuild
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import is_ours
from trtparity.quant import DEQUANTIZE
from trtparity.quant.blocks import varying_axes

MOST_ADDED_BYTES = 2 * 10**9
"""What `prefer="auto"` lets an engine grow by, so that each call does less work."""
_LOGGER = logging.getLogger("trtparity")
_NO_CONVOLUTION = (
    "This TensorRT has no INT8 convolution, so TensorRT-RTX 1.7, which has one, or the float model is faster."
)
_INSTALL = (
    "To install 1.7: pip install --no-deps --upgrade "
    "tensorrt-{rtx,rtx-cu13,rtx-cu13-libs,rtx-cu13-bindings}==1.7.1.116"
)


class Weight(NamedTuple):
    handling: Literal["narrow", "expanded", "floats"]
    """Its kernel reads it narrow; or each call expands it first; or the engine stores it as floats."""
    format: str
    stored_bytes: int
    float_bytes: int
    obstacle: str
    """Why no kernel would read it narrow."""
    prefer: str
    codes: str
    """The name of its codes, which several layers may share."""


def may_grow_by(graph: Lowering, added_bytes: int) -> bool:
    """Whether the engine may store wider weights, to spare each call their expansion."""
    prefer = graph.options.prefer
    return prefer == "speed" or (prefer == "auto" and added_bytes <= MOST_ADDED_BYTES)


def store_expanded_weights_as_floats(graph: Lowering) -> None:
    expanded = [each for each in _weights(graph) if each[2].handling == "expanded" and not is_ours(each[0])]
    growth = {operand: weight.float_bytes - weight.stored_bytes for _, operand, weight in expanded}
    if not may_grow_by(graph, sum(growth.values())):
        return
    floats: dict[Node, Node] = {}
    for layer, operand, weight in expanded:
        if operand not in floats:
            with graph.gm.graph.inserting_before(operand):
                floats[operand] = graph.add_constant(operand, graph.constants.value(operand).contiguous())
            floats[operand].meta.update({key: operand.meta[key] for key in operand.meta.keys() & {EQUALS}})
        layer.replace_input_with(operand, floats[operand])
        restored = restore_linear(graph, layer) if may_rebuild(graph, layer) else layer
        restored.meta[WEIGHT] = weight._replace(handling="floats")


def warn_of_expanded_weights(graph: Lowering) -> None:
    for layer, _, weight in _weights(graph):
        layer.meta[WEIGHT] = weight
    weights = [node.meta[WEIGHT] for node in graph.gm.graph.nodes if WEIGHT in node.meta]
    if message := warning(weights):
        _LOGGER.warning(message)


def warning(weights: Sequence[Weight]) -> str:
    """What the compile logs and the report repeats; empty if there is nothing to say."""
    sentences = []
    if expanded := [each for each in weights if each.handling == "expanded"]:
        stored, floats, obstacle = _totals(expanded)
        moved = stored + 2 * floats
        is_too_large = expanded[0].prefer == "auto" and floats - stored > MOST_ADDED_BYTES
        sentences += [
            f"{len(expanded)} narrow weight(s) are expanded to floats on every call: {obstacle}.",
            f"That moves {_size(moved)}, {moved / floats:.1f} times as much as float weights.",
        ]
        if is_too_large or expanded[0].prefer == "size":
            sentences.append(
                f'Pass prefer="speed" to store them as floats, for {_size(floats - stored)} more.'
            )
    if widened := list(
        {x.codes: x for x in weights if x.handling == "floats" and x.prefer == "auto"}.values()
    ):
        stored, floats, obstacle = _totals(widened)
        sentences += [
            f"{len(widened)} narrow weight(s) are stored as floats, and save no work: {obstacle}.",
            f'With prefer="size" they take {_size(floats - stored)} less, and each call expands them.',
        ]
    if any(each.handling != "narrow" and each.obstacle == fusion.NO_INT8_KERNEL for each in weights):
        sentences.append(_NO_CONVOLUTION)
    message = " ".join(sentences)
    return f"{message} {_INSTALL}" if "RTX 1.7" in message else message


def _totals(weights: Sequence[Weight]) -> tuple[int, int, str]:
    """Their bytes when narrow and as floats, and the most common obstacles."""
    obstacle = "; ".join(reason for reason, _ in Counter(each.obstacle for each in weights).most_common(3))
    return sum(each.stored_bytes for each in weights), sum(each.float_bytes for each in weights), obstacle


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def _weights(graph: Lowering) -> Iterator[tuple[Node, Node, Weight]]:
    """Each layer in an engine that has a narrow weight, with that operand."""
    nodes, constants = list(graph.gm.graph.nodes), graph.constants
    behind = fusion.operands_behind(nodes, fusion.native_operands(constants, nodes))
    for layer in nodes:
        if layer_kind(layer) not in ("matmul", "convolution") or not graph.may_rewrite(layer):
            continue
        known = list(filter(constants.is_known, factors(layer)))
        if len(known) != 1 or not (sources := _dequantizes_behind(constants, known[0])):
            continue
        if not all(map(graph.may_rewrite, sources)):
            continue
        (operand,), op = known, Dequantize.of(sources[0].args)
        is_narrow = READS_NARROW in layer.meta or _has_kernel_for_both(layer, behind)
        value, share = value_of(operand), value_of(op.scale).nbytes / max(value_of(sources[0]).numel(), 1)
        stored = int(value.numel() * (op.format.bits / 8 + share))
        obstacle = _obstacle(graph, layer, op)
        if value.numel():
            handling: Literal["narrow", "expanded"] = "narrow" if is_narrow else "expanded"
            facts = op.format.name, stored, value.nbytes, obstacle, graph.options.prefer
            codes = behind_views(sources[0].args[0])[0]
            yield layer, operand, Weight(handling, *facts, str(codes.target if is_stored(codes) else codes))


def _dequantizes_behind(constants: Constants, operand: Node) -> list[Node]:
    found, waiting = dict[Node, None](), [operand]
    while waiting:
        if (node := waiting.pop()).target is DEQUANTIZE:
            found[node] = None
        elif not constants.is_foldable(node):
            waiting.extend(node.all_input_nodes)
    return sorted(found, key=lambda each: -value_of(each).numel())


def _has_kernel_for_both(layer: Node, behind: dict[Node, frozenset[fusion.Operand]]) -> bool:
    sides = [behind.get(each, frozenset()) for each in factors(layer)]
    kinds = {(each.element, each.block) for side in sides for each in side}
    if not all(sides) or len(kinds) > 1 or is_transposed_convolution(layer):
        return False
    ((element, block),) = kinds
    name = {("fp4", 16): "nvfp4", ("fp4", 32): "mxfp4", ("fp8", 32): "mxfp8"}.get((element, block))
    return not block or (name is not None and capabilities.has(f"{name}_kernel"))


def _obstacle(graph: Lowering, layer: Node, op: Dequantize) -> str:
    format, name = op.format, op.format.name.upper()
    if is_transposed_convolution(layer):
        return "no kernel of a transposed convolution reads quantized weights"
    if is_convolution(layer):
        if name == "INT8" and not capabilities.has("int8_convolution"):
            return fusion.NO_INT8_KERNEL
        recipe = dequantize_behind(factors(layer)[0]).meta.get(RECIPE)
        if recipe and recipe.reason == FASTER_AS_FLOATS:
            return FASTER_AS_FLOATS
        return "a convolution reads quantized weights only with activations of the same type"
    if not has_weight_kernel(format):
        is_plain_fp8 = name == "FP8" and len(varying_axes(value_of(op.scale).shape)) < 2
        later = " (TensorRT-RTX 1.7 has one)" if is_plain_fp8 else ""
        return f"this TensorRT has no kernel for {name} weights beside these activations{later}"
    if format.bits == 8 and len(varying_axes(value_of(op.scale).shape)) > 1:
        return f"no kernel reads {name} in blocks, only with a scale per channel"
    if graph.options.exact_rounding:
        return "exact_rounding keeps their last bit, which the kernel would not"
    if op.zero_point is not None:
        return "zero points need an fp32 kernel, which takes only 16-bit layers and is slower on many rows"
    return "no kernel takes their scales, their zero points or their layout"
