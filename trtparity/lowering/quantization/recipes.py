"""Decides for each quantize and dequantize how much of it TensorRT's own layer can do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.constants import Constants
from trtparity.graph.layers import is_convolution, is_transposed_convolution
from trtparity.graph.marks import LOSSY, NVFP4_ACTIVATION, RECIPE, WEIGHT, Lossy
from trtparity.graph.nodes import is_pointwise, upstream_of, value_of
from trtparity.graph.views import RESHAPES, users_behind_views
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.activations import convolutions
from trtparity.lowering.quantization.canonical import (
    Dequantize,
    Quantize,
    Recipe,
    is_power_of_two,
    is_sound,
    uniform_value,
)
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, FORMATS, HALVES, QUANTIZE, ROUND_TO_BLOCKS, Format
from trtparity.quant.blocks import blocked_axes, varying_axes

aten = torch.ops.aten

_USUAL_BLOCKS = {"int4": (64, 128), "int8": (64, 128), "fp4": (16,)}
_ZERO_POINT = "TensorRT's layer takes no zero point, so ordinary layers apply it"
_LAST_BIT = "its scale is not an fp32 factor"
_SLICED = "the builder cannot slice an FP8 weight behind a DQ; slice the weight before quantizing it"
_JOINED = "the builder cannot concatenate constants behind a DQ; join the weights before quantizing them"
_KEEP_EVERY_ELEMENT = {op.overloadpacket for op in (*RESHAPES, aten.permute.default, aten._to_copy.default)}


def _last_bits(args: Any, kwargs: Any, result: torch.Tensor) -> torch.Tensor:
    """The factor moves the product by up to fp32's `eps`, and its rounding may then fall one step further.

    That is at most twice the step that is seen in 16 bits, and four times in fp32.
    """
    limits = torch.finfo(torch.float32 if result.dtype == torch.float64 else result.dtype)
    return (limits.eps + torch.finfo(torch.float32).eps) * result.float().abs().clamp(min=limits.tiny)


ROUNDED_SCALE = Lossy("its scale is rounded to an fp32 factor", _last_bits, is_total=True)


def choose_recipes(graph: Lowering) -> None:
    constants, refittable = graph.constants, not graph.settings.immutable_weights
    exact_rounding = graph.options.exact_rounding
    recipes = {
        node: _recipe_for_dequantize(constants, node, refittable, exact_rounding)
        for node in graph.nodes(DEQUANTIZE)
    }

    in_blocks = fusion.native_operands(constants, graph.nodes(ROUND_TO_BLOCKS))

    def native_consumers() -> dict[Node, set[fusion.Consumer]]:
        native = {
            node: fusion.operand_of(constants, node, recipe.element)
            for node, recipe in recipes.items()
            if recipe.scaling == "layer"
        }
        fed = fusion.consumers(graph.gm.graph.nodes, {**in_blocks, **native})
        return {node: fed[node] for node in native}

    without_kernel = set()
    for node, fed in native_consumers().items():
        if reason := fusion.missing_kernel(fusion.operand_of(constants, node, recipes[node].element), fed):
            recipes[node] = replace(recipes[node], scaling="none", reason=reason, inexact=False)
            without_kernel.add(node)

    # Only rounding by addition fuses into a convolution. Like TensorRT's own Q, it may flip a near tie.
    fuses = graph.options.prefer != "size" and not exact_rounding
    if fuses := fuses and any(map(is_convolution, graph.gm.graph.nodes)):
        as_floats = convolutions.cheaper_as_floats(graph, native_consumers())
        for node in (each for each in recipes if each.args[0] in as_floats):
            reason = convolutions.FASTER_AS_FLOATS
            recipes[node] = replace(recipes[node], scaling="none", reason=reason, inexact=False)
            without_kernel.add(node)

    met_by = native_consumers()

    def is_fused(node: Node) -> bool:
        return bool(met_by.get(node)) and all(each.others and not each.transposed for each in met_by[node])

    for node, recipe in recipes.items():
        # A narrow kernel never forms the dequantized weight. Anywhere else its every bit counts.
        scaled = [user for user in node.users if user.target is DEQUANTIZE and user.args[1] is node]
        fused = all(map(is_fused, scaled or [node]))
        if constants.is_known(node.args[0]) and not fused:
            if recipe.inexact and recipe.scaling == "layer":
                recipe = replace(recipe, scaling="unit", reason=_LAST_BIT, inexact=False)
            is_fp8 = recipe.element == "fp8" and not recipe.in_halves
            recipe = replace(recipe, computed_scale=is_fp8 and capabilities.has("widens_fp8_weights"))
            if recipe.computed_scale and recipe.scaling == "layer" and _is_sliced_across_scales(node):
                recipe = replace(recipe, scaling="none", reason=_SLICED)
            # The builder plans the INT8 weight kernel even for a target that cannot run it.
            lacks_kernel = recipe.element == "int8" and not capabilities.has("int8_weight_kernel")
            recipe = replace(recipe, fenced=lacks_kernel or _has_blocks_that_move(node))
        if any(consumer.transposed and consumer.others for consumer in met_by.get(node, ())):
            # The builder has no narrow kernel for it, and some releases fail where they look for one.
            recipe = replace(recipe, fenced=constants.is_known(node.args[0]) and recipe.element == "int8")
        node.meta.update({RECIPE: recipe, LOSSY: ROUNDED_SCALE if recipe.inexact else None})

    convolves_floats = bool(without_kernel) or any(map(_has_a_weight_stored_as_floats, graph.gm.graph.nodes))
    for node in graph.nodes(QUANTIZE):
        recipe = _recipe_for_quantize(constants, node, without_kernel, exact_rounding)
        is_read_narrow = any(map(is_fused, users_behind_views(node)))
        is_in_the_way = not is_read_narrow or _follows_a_float_convolution(node)
        may_emulate = graph.options.prefer == "speed" or (convolves_floats and is_in_the_way)
        if fuses and may_emulate and recipe.element == "int8":
            reason = recipe.reason or "it rounds in the kernel of the convolution before it"
            recipe = replace(recipe, scaling="none", reason=reason, rounds_by_adding=True)
        node.meta[RECIPE] = recipe


def _follows_a_float_convolution(quantize: Node) -> bool:
    """Whether only pointwise ops lie between them, which the builder fuses into the convolution."""

    def fused_inputs(node: Node) -> list[Node]:
        return node.all_input_nodes if is_pointwise(node) or node.target is aten._to_copy.default else []

    return any(map(_has_a_weight_stored_as_floats, upstream_of(quantize.all_input_nodes[:1], fused_inputs)))


def _has_a_weight_stored_as_floats(node: Node) -> bool:
    is_plain = is_convolution(node) and not is_transposed_convolution(node)
    return is_plain and WEIGHT in node.meta and node.meta[WEIGHT].handling == "floats"


def _is_sliced_across_scales(node: Node) -> bool:
    """The builder crashes when it moves a computed scale per channel across a slice."""
    data, scale = value_of(node).shape, value_of(node.args[1]).shape
    per_channel = varying_axes(scale) and not blocked_axes(data, scale)
    return bool(per_channel and fusion.ops_ahead(node) - _KEEP_EVERY_ELEMENT)


def _has_blocks_that_move(node: Node) -> bool:
    """The builder loses the axis of the blocks when it moves a DQ across new axes and a transpose."""
    has_blocks = blocked_axes(value_of(node).shape, value_of(node.args[1]).shape)
    return bool(has_blocks) and {aten.unsqueeze, aten.permute} <= fusion.ops_ahead(node)


def _element(format: Format, *, can_pack: bool) -> Format:
    """The format that the codes have in the engine."""
    if format.wider and not (can_pack and format.tensorrt and capabilities.has(format.name)):
        return FORMATS[format.wider]
    return format


def _has_layer(element: Format) -> bool:
    return element.tensorrt is not None and (element.name != "fp8" or capabilities.has("fp8"))


def _scale_obstacle(constants: Constants, scale: Node) -> str | None:
    if not constants.is_known(scale):
        return (
            "its scale is computed at run time, and TensorRT's layer needs one that is known to be positive"
        )
    if not is_sound(constants.value(scale)):
        return "a scale is zero, negative, not finite or outside fp32's normal range"
    return None


def _activation_layout_obstacle(node: Node) -> str | None:
    data, scale = value_of(node).shape, value_of(node.args[1]).shape
    if blocked_axes(data, scale) or len(varying_axes(scale)) > 1:
        return "TensorRT's layer takes activations with one scale, or one per channel"
    if varying_axes(scale) and not capabilities.has("per_axis_activations"):
        return "this TensorRT takes activations only with one scale per tensor"
    return None


def _weight_layout_obstacle(
    constants: Constants, node: Node, element: Format, refittable: bool
) -> str | None:
    scale_node: Any = node.args[1]
    data, scale = value_of(node).shape, value_of(scale_node)
    blocked = blocked_axes(data, scale.shape)
    if not blocked and len(varying_axes(scale.shape)) <= 1:
        return None
    axis = blocked[0] if blocked else len(data) - 1
    rest_is_whole = all(scale.shape[other] == size for other, size in enumerate(data) if other != axis)
    as_matrix = len(data) == 2 or (axis == len(data) - 1 and constants.is_foldable(scale_node))
    if not rest_is_whole or not as_matrix or scale.shape[axis] == data[axis]:
        return "TensorRT's layer takes blocks along one axis of a matrix only"
    if not blocked:
        return None  # one scale per row
    block = data[axis] // scale.shape[axis]
    if takes_e8m0(scale, element, block, refittable):
        return None
    usual = block in _USUAL_BLOCKS.get(element.name, ()) or capabilities.has("any_block_size")
    if element.name == "fp8" or not usual or (element.name == "int8" and not capabilities.has("int8_blocks")):
        return f"this TensorRT has no layer for {element.name.upper()} in blocks of {block} with float scales"
    return None


def takes_e8m0(scale: Any, element: Format, block: int, refittable: bool) -> bool:
    """Whether a weight's E8M0 scales stay bytes. Torch-TensorRT cannot refit such constants."""
    is_e8m0 = scale.dtype == torch.float8_e8m0fnu
    return is_e8m0 and not element.is_integer and block == 32 and not refittable and capabilities.has("e8m0")


def _widenings(node: Node, element: str, refittable: bool) -> str:
    """Which of a weight's types the engine replaces with a wider one."""
    op, notes = Dequantize.of(node.args), []
    if element != op.format.name:
        notes.append(f"{op.format.name.upper()} codes are stored as {element.upper()}")
    data, scale = value_of(node).shape, value_of(op.scale)
    blocks = [data[axis] // scale.shape[axis] for axis in blocked_axes(data, scale.shape)]
    stays = len(blocks) == 1 and takes_e8m0(scale, op.format, blocks[0], refittable)
    if scale.dtype == torch.float8_e8m0fnu and not stays:
        notes.append("E8M0 scales are stored as FP32")
    return "; ".join(notes)


def _recipe_for_dequantize(
    constants: Constants, node: Node, refittable: bool, exact_rounding: bool
) -> Recipe:
    op, shape = Dequantize.of(node.args), value_of(node).shape
    is_weight = constants.is_foldable(op.codes)
    if NVFP4_ACTIVATION in node.meta:
        return Recipe("layer", "fp4")
    can_pack = is_weight and not refittable and len(shape) > 0 and shape[-1] % 2 == 0
    element = _element(op.format, can_pack=can_pack)
    zero_point = op.zero_point
    if (
        op.format.name == "uint8"
        and constants.is_foldable(zero_point)
        and uniform_value(constants.value(zero_point)) == 128
    ):
        element, zero_point = FORMATS["int8"], None
    in_halves = is_weight and not element.is_integer and not _has_layer(element)
    widened = _widenings(node, "fp16" if in_halves else element.name, refittable) if is_weight else ""

    def emulated(reason: str) -> Recipe:
        return Recipe("none", element.name, "; ".join(filter(None, (reason, widened))), in_halves=in_halves)

    if zero_point is not None:
        feeds_convolution = not is_weight and any(
            is_convolution(user) and not is_transposed_convolution(user) for user in users_behind_views(node)
        )
        if feeds_convolution and not capabilities.has("int8_convolution"):
            return emulated(fusion.no_convolution("INT8"))
        return emulated(_ZERO_POINT)
    if not _has_layer(element):
        return emulated(f"this TensorRT has no {element.name} quantization")
    layout = (
        _weight_layout_obstacle(constants, node, element, refittable)
        if is_weight
        else _activation_layout_obstacle(node)
    )
    if obstacle := _scale_obstacle(constants, op.scale) or layout:
        return emulated(obstacle)
    if is_weight and aten.cat in fusion.ops_ahead(node):
        return emulated(_JOINED)
    if value_of(op.scale).dtype != torch.float64 and not op.divide:
        return Recipe("layer", element.name, widened)
    if not constants.is_foldable(op.scale) or value_of(op.scale).dtype in HALVES:
        return emulated(_LAST_BIT)
    if is_power_of_two(constants.value(op.scale)):
        return Recipe("layer", element.name, widened)
    if exact_rounding or any(user.op == "output" for user in users_behind_views(node)):
        return Recipe("unit", element.name, _LAST_BIT)
    return Recipe("layer", element.name, widened, inexact=True)


def _recipe_for_quantize(
    constants: Constants, node: Node, without_kernel: set[Node], exact_rounding: bool
) -> Recipe:
    op = Quantize.of(node.args)
    element = _element(op.format, can_pack=False)
    users = users_behind_views(node)
    readers = [user.meta[RECIPE] for user in users if user.target is DEQUANTIZE]
    recipe = Recipe("none", element.name, exact_ties=exact_rounding)
    if not _has_layer(element):
        return replace(recipe, reason=f"this TensorRT has no {element.name} quantization")
    if users and all(user in without_kernel for user in users):
        return replace(recipe, reason=readers[0].reason)
    if reason := _rounding_obstacle(constants, node, op, exact_rounding):
        wanted = any(reader.scaling != "none" for reader in readers)
        return replace(recipe, scaling="unit" if wanted else "none", reason=reason)
    return replace(recipe, scaling="layer")


def _rounding_obstacle(constants: Constants, node: Node, op: Quantize, exact_rounding: bool) -> str | None:
    if op.zero_point is not None:
        return _ZERO_POINT
    if obstacle := _scale_obstacle(constants, op.scale) or _activation_layout_obstacle(node):
        return obstacle
    if not constants.is_foldable(op.scale):
        return "its scale is itself dequantized"
    scale = constants.value(op.scale)
    if op.rule.compute in HALVES or (op.rule.scaling == "reciprocal" and scale.dtype in HALVES):
        return "the model's quantize op computes in 16 bits"
    own_grid = op.format.is_integer or (op.rule.grid == "format" and op.format.name == "fp8")
    if op.rule.ties != "even" or not own_grid:
        return "the model's quantize op rounds differently from TensorRT"
    if exact_rounding and not is_power_of_two(scale):
        return "exact_rounding is on"
    return None
