"""Every pass and every stage of rules, in the order that they run.

`Stage.DECOMPOSITION` comes before them all: Torch-TensorRT runs those rules from its own table.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from trtparity import progress
from trtparity._host import host_api
from trtparity.graph.bodies import ROLES
from trtparity.graph.cache_ops import WRITE_CACHE
from trtparity.graph.marks import WEIGHT
from trtparity.graph.nodes import dtype_of
from trtparity.graph.unsupported_dtypes import has_unsupported_dtype
from trtparity.lowering.assertions.flags import may_raise, returns_flags, state_assertions, trim_flags
from trtparity.lowering.assertions.indices import clamp_write_indices, writes_to_indices
from trtparity.lowering.gpu_workarounds.head_splits import may_be_fused_wrongly, split_heads_before_the_swap
from trtparity.lowering.gpu_workarounds.twin_scans import mark_twin_scans
from trtparity.lowering.normalize.aliases import ALIAS, drop_aliases
from trtparity.lowering.normalize.complex_parts import compute_on_real_parts, is_complex
from trtparity.lowering.normalize.control_flow import lower_bodies
from trtparity.lowering.normalize.uint8_views import cast_before_views, is_a_cast_of_uint8
from trtparity.lowering.normalize.user_scans import expand_user_scans, is_user_scan
from trtparity.lowering.performance.decoding.cache_writes import WRITES, update_caches_in_place
from trtparity.lowering.performance.decoding.repeated_heads import ATTENTION, group_repeated_heads
from trtparity.lowering.performance.decoding.single_query import SOFTMAX, attend_to_caches
from trtparity.lowering.performance.joined_matmuls import is_built_for_several_profiles, join_matmuls
from trtparity.lowering.performance.long_chains import end_kernels_at_long_chains, may_walk_a_chain
from trtparity.lowering.performance.tanh_epilogues import TANH, flatten_tanh_epilogues
from trtparity.lowering.performance.tied_tables import EMBEDDING, share_tied_tables
from trtparity.lowering.placement.bit_arithmetic import hold_back_bit_arithmetic, reinterprets_bits
from trtparity.lowering.placement.data_dependent_sizes import (
    has_a_data_dependent_size,
    hold_back_data_dependent_sizes,
)
from trtparity.lowering.placement.dtypes import (
    hold_back_bf16_on_old_gpus,
    hold_back_unsupported_dtypes,
    touches_bf16,
)
from trtparity.lowering.placement.output_allocators import hold_back_output_allocators
from trtparity.lowering.placement.self_test.holding_back import hold_back_wrong_conversions, needs_a_trial
from trtparity.lowering.placement.sizes import (
    compute_sizes_beside_their_users,
    hold_back_readers_of_size_comparisons,
    takes_a_computed_number,
)
from trtparity.lowering.placement.turing import hold_back_what_turing_cannot_run, multiplies
from trtparity.lowering.quantization.activations.attention import choose_fp8_attention
from trtparity.lowering.quantization.activations.block_activations import lower_block_activations
from trtparity.lowering.quantization.activations.convolutions import warn_of_int8_convolutions
from trtparity.lowering.quantization.activations.zero_points import move_zero_points_after_layers
from trtparity.lowering.quantization.patterns.decoded_weights import may_hold_codes, recognise_decoded_weights
from trtparity.lowering.quantization.patterns.fp8_casts import is_cast_to_fp8, recognise_fp8_casts
from trtparity.lowering.quantization.patterns.idle_observers import (
    FUSED_OBSERVER,
    drop_frozen_observer_writes,
)
from trtparity.lowering.quantization.patterns.int_mm_casts import join_int_mm_and_cast
from trtparity.lowering.quantization.patterns.mx4_bytes import read_mx4_bytes_as_stored
from trtparity.lowering.quantization.recipes import choose_recipes
from trtparity.lowering.quantization.recoding import recode
from trtparity.lowering.quantization.weights.channel_scales import move_channel_scales_after_layers
from trtparity.lowering.quantization.weights.expansion import (
    store_expanded_weights_as_floats,
    warn_of_expanded_weights,
)
from trtparity.lowering.quantization.weights.per_channel import recode_mx_per_channel
from trtparity.lowering.quantization.weights.weight_kernels import reach_weight_kernels
from trtparity.lowering.quantization.weights.weight_layout import dequantize_whole_matrices
from trtparity.lowering.repairs.scatter.slices import has_dynamic_bounds
from trtparity.lowering.repairs.strided_views import addresses_memory, resolve_strides
from trtparity.lowering.rewriter.context import Lowering, Options
from trtparity.lowering.rewriter.driver import apply_rules, has_rule
from trtparity.lowering.rewriter.editor import infer_values, lacks_value
from trtparity.lowering.sizes.arithmetic import (
    divide_in_place_of_remainders,
    is_a_remainder,
    is_an_unconverted_size,
    recompute_sizes,
    round_numbers_once,
    takes_a_rounded_number,
)
from trtparity.lowering.sizes.read_numbers import READ, keep_numbers_in_tensors
from trtparity.quant import DEQUANTIZE, DEQUANTIZE_MX4, QUANTIZE, ROUND_TO_BLOCKS, format_named
from trtparity.registry import Stage

aten = torch.ops.aten


class Hook(enum.Enum):
    """Where in Torch-TensorRT's compile a pass runs. All come after the decompositions, on a copy."""

    FIRST = enum.auto()
    """Before Torch-TensorRT's lowering passes, while the graph still has the model's writes."""
    BEFORE_FOLDING = enum.auto()
    """Among those passes, before constant folding would turn narrow weights into floats."""
    LAST = enum.auto()
    """After all those passes, right before partitioning."""


class Pass(NamedTuple):
    hook: Hook
    run: Callable[[Lowering], None]
    needed_for: Callable[[Node], bool]
    """A cheap test. Without such a node in the graph, the pass is skipped."""
    in_bodies: bool = True
    """Whether it also runs on the graphs of branches and loops, which have no signature."""
    then_repair: bool = False
    """For a pass after the repairs: the nodes that it adds are repaired too."""


def _rules(stage: Stage, hook: Hook, *, then_repair: bool = False) -> Pass:
    apply, applies = functools.partial(apply_rules, stage), functools.partial(has_rule, stage)
    return Pass(hook, apply, applies, then_repair=then_repair)


def _repair_dynamic_slice_writes(graph: Lowering) -> None:
    apply_rules(Stage.REPAIR, graph, only=has_dynamic_bounds)


def _calls(*ops: Any) -> Callable[[Node], bool]:
    return lambda node: node.target in ops


def _is_quantized(node: Node) -> bool:
    is_codes = node.op == "get_attr" and dtype_of(node) == torch.int8
    return is_codes or node.target in (QUANTIZE, DEQUANTIZE, ROUND_TO_BLOCKS)


def _has_narrow_weight(node: Node) -> bool:
    return node.target is DEQUANTIZE or WEIGHT in node.meta


PASSES = [
    # So that no other pass has to look behind one.
    Pass(Hook.FIRST, drop_aliases, _calls(ALIAS)),
    # While each tensor has the strides that these ops were traced on.
    Pass(Hook.FIRST, resolve_strides, addresses_memory),
    # The boundary makes inputs of the buffers that are written, and an input is no constant.
    Pass(Hook.FIRST, drop_frozen_observer_writes, _calls(FUSED_OBSERVER)),
    # While each index is the model's own. The boundary then makes an output of each assertion.
    Pass(Hook.FIRST, state_assertions, may_raise),
    # Again for the bodies of branches and loops, whose passes start here.
    Pass(Hook.BEFORE_FOLDING, resolve_strides, addresses_memory),
    # First, so that every pass sees the ops of the scan's combine function.
    Pass(Hook.BEFORE_FOLDING, expand_user_scans, is_user_scan),
    # Before folding, which then takes what depends only on sizes that prove static.
    Pass(Hook.BEFORE_FOLDING, divide_in_place_of_remainders, is_a_remainder),
    # Before Torch-TensorRT takes the bias of an attention kernel for a causal mask.
    _rules(Stage.NORMALIZATION, Hook.BEFORE_FOLDING),
    # Before Torch-TensorRT's own rewriter of complex numbers, which fails on dynamic sizes.
    Pass(Hook.BEFORE_FOLDING, compute_on_real_parts, is_complex),
    # The next two passes take nodes out of such arithmetic, and would hide what it is.
    Pass(Hook.BEFORE_FOLDING, hold_back_bit_arithmetic, reinterprets_bits),
    Pass(Hook.BEFORE_FOLDING, recognise_decoded_weights, may_hold_codes),
    Pass(Hook.BEFORE_FOLDING, recognise_fp8_casts, is_cast_to_fp8),
    # These two prepare the nodes that a frontend then replaces.
    Pass(Hook.BEFORE_FOLDING, read_mx4_bytes_as_stored, _calls(DEQUANTIZE_MX4)),
    Pass(Hook.BEFORE_FOLDING, join_int_mm_and_cast, _calls(aten._int_mm.default)),
    # From here on, no pass knows which library a node came from.
    _rules(Stage.FRONTEND, Hook.BEFORE_FOLDING),
    # Folding would give a transposed table a copy of its own.
    Pass(Hook.BEFORE_FOLDING, share_tied_tables, _calls(EMBEDDING)),
    # Before the next pass makes scatters of such writes. The repairs keep all others out of their inputs.
    Pass(Hook.BEFORE_FOLDING, update_caches_in_place, _calls(*WRITES), in_bodies=False),
    Pass(Hook.BEFORE_FOLDING, group_repeated_heads, _calls(ATTENTION)),
    # After those two, so that the attention reads the cache's own tensor.
    Pass(Hook.BEFORE_FOLDING, attend_to_caches, _calls(ATTENTION, SOFTMAX)),
    # Torch-TensorRT's last pass turns such writes into scatters, and gets some wrong.
    Pass(Hook.BEFORE_FOLDING, _repair_dynamic_slice_writes, has_dynamic_bounds),
    # Torch-TensorRT's pass for complex numbers traces the graph again, which adds more.
    Pass(Hook.LAST, drop_aliases, _calls(ALIAS)),
    # After folding, so that what a body captures is a constant if it can be.
    Pass(Hook.LAST, lower_bodies, _calls(*ROLES)),
    # The passes below read a weight's blocks from its DQ, so that must have the matrix's shape.
    Pass(Hook.LAST, dequantize_whole_matrices, _is_quantized),
    # The next pass must see the weights that block activations will really meet.
    Pass(Hook.LAST, recode_mx_per_channel, _is_quantized),
    # Its emulations hold quantize and dequantize nodes, which the next pass recodes.
    Pass(Hook.LAST, lower_block_activations, _is_quantized),
    # It removes the zero points that fit into the codes, so that only real ones are moved.
    Pass(Hook.LAST, recode, _is_quantized),
    Pass(Hook.LAST, move_zero_points_after_layers, _is_quantized),
    # The next three passes need to know which activations reach a DQ layer.
    Pass(Hook.LAST, choose_recipes, _is_quantized),
    Pass(Hook.LAST, reach_weight_kernels, _is_quantized),
    Pass(Hook.LAST, move_channel_scales_after_layers, _is_quantized),
    # Only the weights that found no kernel above are left to store.
    Pass(Hook.LAST, store_expanded_weights_as_floats, _is_quantized),
    Pass(Hook.LAST, join_matmuls, is_built_for_several_profiles),
    # A repair needs the node's shape and dtype.
    Pass(Hook.LAST, infer_values, lacks_value),
    # Before the repairs, which put casts between the steps of an attention.
    Pass(Hook.LAST, split_heads_before_the_swap, may_be_fused_wrongly),
    # Before the repairs, whose constants get the rank of these steps.
    Pass(Hook.LAST, flatten_tanh_epilogues, _calls(TANH)),
    # Before the repairs, which make tensors of such numbers.
    Pass(Hook.LAST, round_numbers_once, takes_a_rounded_number),
    # After the passes that rewrite, so that the nodes which they added are repaired too.
    _rules(Stage.REPAIR, Hook.LAST),
    # After the repairs, which make scatters of other writes.
    Pass(Hook.LAST, clamp_write_indices, writes_to_indices, then_repair=True),
    # For the nodes that a frontend or a repair has made or left.
    _rules(Stage.LATE_DECOMPOSITION, Hook.LAST),
    # After the repairs, which cast the operands of arithmetic.
    Pass(Hook.LAST, cast_before_views, is_a_cast_of_uint8, then_repair=True),
    # After the repairs, which turn an index that was read from a tensor into arithmetic.
    Pass(Hook.LAST, keep_numbers_in_tensors, _calls(READ), then_repair=True),
    # After the repairs, which divide and clamp too.
    _rules(Stage.GPU_WORKAROUND, Hook.LAST, then_repair=True),
    # After the repairs and the workarounds, which make most such chains.
    Pass(Hook.LAST, end_kernels_at_long_chains, may_walk_a_chain, then_repair=True),
    # After the repairs, which leave some sizes unused.
    Pass(Hook.LAST, recompute_sizes, is_an_unconverted_size),
    # Again, since a recipe depends on a node's neighbours, and those are final now.
    Pass(Hook.LAST, choose_recipes, _is_quantized),
    # These four only mark nodes, by the final graph and its recipes.
    Pass(Hook.LAST, choose_fp8_attention, _is_quantized),
    Pass(Hook.LAST, warn_of_expanded_weights, _has_narrow_weight),
    Pass(Hook.LAST, warn_of_int8_convolutions, _is_quantized),
    Pass(Hook.LAST, mark_twin_scans, _calls(aten.cumsum.default)),
    # After the last pass that adds nodes. These six ask the converters, whose checks read the recipes.
    Pass(Hook.LAST, hold_back_bf16_on_old_gpus, touches_bf16),
    Pass(Hook.LAST, hold_back_what_turing_cannot_run, multiplies),
    Pass(Hook.LAST, hold_back_output_allocators, _calls(WRITE_CACHE)),
    Pass(Hook.LAST, hold_back_data_dependent_sizes, has_a_data_dependent_size),
    Pass(Hook.LAST, hold_back_unsupported_dtypes, has_unsupported_dtype),
    Pass(Hook.LAST, hold_back_readers_of_size_comparisons, takes_a_computed_number),
    # On the nodes that are left for an engine, in their final form.
    Pass(Hook.LAST, hold_back_wrong_conversions, needs_a_trial),
    # By now it is known which nodes stay in PyTorch.
    Pass(Hook.LAST, trim_flags, returns_flags, in_bodies=False),
    Pass(Hook.LAST, compute_sizes_beside_their_users, takes_a_computed_number),
]


def run(hook: Hook, options: Options, gm: GraphModule, settings: Any) -> GraphModule:
    changed = False
    for number, each in enumerate(PASSES, 1):
        is_due = each.hook is hook and (each.in_bodies or not host_api.is_body(gm))
        if is_due and any(map(each.needed_for, gm.graph.nodes)):
            with progress.part(f"pass {number} of {len(PASSES)}"), Lowering(gm, options, settings) as graph:
                _run_pass(each, graph)
            changed = True
    if changed:
        gm.recompile()
    return gm


def _run_pass(each: Pass, graph: Lowering) -> None:
    earlier = set(graph.gm.graph.nodes)
    each.run(graph)
    if each.then_repair:
        apply_rules(Stage.REPAIR, graph, only=lambda node: node not in earlier)


def stays_narrow(node: Node) -> bool:
    """Whether constant folding must leave this node. Codes wider than a byte save nothing over floats."""
    return node.target is DEQUANTIZE and format_named(str(node.args[3])).bits <= 8
