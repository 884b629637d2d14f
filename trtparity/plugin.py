"""Turns trtparity on and off."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.fx import GraphModule, Node

from trtparity import pipeline, registry
from trtparity._host import host_api, targets
from trtparity._host.patches.autocast import autocasting_only_floats
from trtparity._host.patches.buffer_lifting import before_lifting
from trtparity._host.patches.complex_numbers import keeping_complex_numbers
from trtparity._host.patches.constant_folding import kept_out_of_folding
from trtparity._host.patches.constant_placement import constants_beside
from trtparity._host.patches.converter_takeover import Convert, converting
from trtparity._host.patches.decomposition_table import decomposing, decomposing_through
from trtparity._host.patches.dynamic_shape_support import taking_dynamic_shapes
from trtparity._host.patches.engine_cache import keying_engines_by
from trtparity._host.patches.expanded_operands import broadcasting_beside
from trtparity._host.patches.failed_conversions import recovering
from trtparity._host.patches.held_back_nodes import kept_in_pytorch
from trtparity._host.patches.precision_constraints import pinning_types
from trtparity._host.patches.refit_error import explaining_refit_errors
from trtparity._host.patches.refit_weight_map import refitting_by_name
from trtparity._host.patches.result_types import typing_results
from trtparity._host.patches.uint8_results import allowing_uint8_from
from trtparity._host.patches.unbounded_axes import bounding_axes
from trtparity._host.patches.wide_bindings import carrying_narrow_bindings
from trtparity._host.patches.written_buffers import writing_buffers
from trtparity._host.patches.written_inputs import writing_inputs, writing_inputs_under_torch_compile
from trtparity.converters import bindings
from trtparity.converters.cache_key import describe
from trtparity.fallback import Fallback
from trtparity.graph.devices import as_if_on_the_cpu
from trtparity.graph.marks import HELD_BACK
from trtparity.lowering.context import Options
from trtparity.lowering.decompositions import DECOMPOSITIONS, decompose_attention
from trtparity.lowering.repairs.attention import ATTENTION
from trtparity.lowering.replacing import has_frontend
from trtparity.pipeline import Stage
from trtparity.quant import DEQUANTIZE

ENTRY_POINT_GROUP = "trtparity.extensions"
_REGISTERING_PACKAGES = ("trtparity.converters", "trtparity.lowering.frontends", "trtparity.lowering.repairs")


_options: Options | None = None
_installed = ExitStack()


def enable(*, exact_rounding: bool = False, prefer: str = "size") -> None:
    """Registers trtparity's converters and passes with Torch-TensorRT. Calling it again is harmless.

    With `exact_rounding`, quantized values equal eager's even at ties, at the cost of extra layers.
    Where no kernel reads a weight narrow, `prefer="size"` expands it on every call and `prefer="speed"`
    stores it as floats. The latter also allows the FP8 attention kernel, which rounds the softmax.
    """
    _switch_to(Options(exact_rounding, prefer))


def disable() -> None:
    """Leaves Torch-TensorRT exactly as `enable` found it."""
    _switch_to(None)


@contextmanager
def enabled(*, exact_rounding: bool = False, prefer: str = "size") -> Iterator[None]:
    """`enable` for one block; afterwards the plugin is as it was before."""
    with switched_to(Options(exact_rounding, prefer)):
        yield


def current_options() -> Options | None:
    return _options


@contextmanager
def switched_to(options: Options | None) -> Iterator[None]:
    before = _options
    _switch_to(options)
    try:
        yield
    finally:
        _switch_to(before)


def _switch_to(options: Options | None) -> None:
    global _options, _installed
    if options == _options:
        return
    _installed.close()
    _options = None
    if options is not None:
        _installed = _install(options)
        _options = options


def _reinstall() -> None:
    options = _options
    _switch_to(None)
    _switch_to(options)


@functools.cache
def load_extensions() -> None:
    for name in _REGISTERING_PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(module.name)
    with registry.registering_as(registry.INSTALLED):
        for entry in sorted(
            importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name
        ):
            try:
                entry.load()
            except Exception as error:
                raise RuntimeError(
                    f"the trtparity extension {entry.name!r} ({entry.value}) failed to load: {error}. "
                    "Repair or uninstall its package."
                ) from error


def _lower(stage: Stage, options: Options, gm: GraphModule, settings: Any = None) -> GraphModule:
    """The passes compute on the CPU, so that none meets two devices, and all do on a GPU what tests saw."""
    if settings is not None:
        targets.follow(settings)
        host_api.finish_cleanup(gm)
    with as_if_on_the_cpu(gm, offloaded=stage is Stage.LAST and settings.offload_module_to_cpu):
        return pipeline.run(stage, options, gm, settings)


def _install(options: Options) -> ExitStack:
    def trtparity_before_folding(gm: GraphModule, settings: Any) -> GraphModule:
        return _lower(Stage.BEFORE_FOLDING, options, gm, settings)

    def trtparity_before_pruning(gm: GraphModule, settings: Any) -> GraphModule:
        return _lower(Stage.BEFORE_PRUNING, options, gm, settings)

    def trtparity_last(gm: GraphModule, settings: Any) -> GraphModule:
        return _lower(Stage.LAST, options, gm, settings)

    host_api.require_late_names()
    stock = host_api.stock_converters()
    load_extensions()
    owned = dict.fromkeys([*registry.converters, *(op for op in stock if str(op) in registry.frontends)])
    with ExitStack() as stack:  # undoes the steps so far if one fails
        stack.enter_context(taking_dynamic_shapes())
        for op in owned:
            stack.enter_context(converting(op, _choose_converter))
        stack.enter_context(decomposing(DECOMPOSITIONS))
        stack.enter_context(decomposing_through(ATTENTION, decompose_attention))
        stack.enter_context(writing_buffers())
        stack.enter_context(autocasting_only_floats(has_frontend))
        stack.enter_context(before_lifting(functools.partial(_lower, Stage.BEFORE_LIFTING, options)))
        stack.enter_context(host_api.lowering_with(trtparity_before_folding, before=["constant_fold"]))
        stack.enter_context(
            host_api.lowering_with(
                trtparity_before_pruning, before=["remove_num_users_is_0_nodes", "batch_cheap_fx_cleanups"]
            )
        )
        stack.enter_context(host_api.lowering_with(trtparity_last))
        stack.enter_context(allowing_uint8_from(owned))
        stack.enter_context(constants_beside(owned))
        stack.enter_context(kept_in_pytorch(lambda node: HELD_BACK in node.meta))
        stack.enter_context(kept_out_of_folding(pipeline.stays_narrow))
        stack.enter_context(keying_engines_by(functools.partial(describe, options=options)))
        stack.enter_context(refitting_by_name())
        stack.enter_context(explaining_refit_errors())
        stack.enter_context(pinning_types())
        stack.enter_context(bounding_axes())
        stack.enter_context(typing_results())
        stack.enter_context(broadcasting_beside(lambda node: node.target is DEQUANTIZE))
        stack.enter_context(carrying_narrow_bindings(bindings.enter, bindings.leave))
        stack.enter_context(recovering(lambda gm: Fallback(gm, _has_a_users_converter)))
        stack.enter_context(keeping_complex_numbers())
        stack.enter_context(writing_inputs())  # around `recovering`, which must see the final outputs
        stack.enter_context(writing_inputs_under_torch_compile())
        registry.on_change.append(_reinstall)
        stack.callback(registry.on_change.remove, _reinstall)
        return stack.pop_all()


class CheckError(RuntimeError):
    """A converter's check raised, or returned something other than None or a reason."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"the check for {node.target} (node {node.name!r}) {problem}")
        self.node = node


def _choose_converter(node: Node, settings: Any) -> Convert | None:
    answer = converter_or_reason(node, settings)
    return None if isinstance(answer, str) else answer


def _has_a_users_converter(node: Node, settings: Any) -> bool:
    """One that is neither Torch-TensorRT's nor trtparity's, however it was registered."""
    if node.target not in registry.converters:
        return host_api.package_of_converter(node) not in (None, "torch_tensorrt")
    return not registry.is_built_in(_choose_converter(node, settings))


def converter_or_reason(node: Node, settings: Any) -> Convert | str | None:
    """The first of our converters that accepts the node, else the first refusal. None if the op has none."""
    target: Any = node.target
    reasons = []
    for registration in registry.converters.get(target, []):
        try:
            reason = registration.check(node, settings) if registration.check else None
        except Exception as error:  # Torch-TensorRT would take a KeyError for "no converter"
            raise CheckError(node, f"raised {type(error).__name__}: {error}") from error
        if reason is None:
            return registration.function
        if not isinstance(reason, str) or not reason:
            raise CheckError(
                node, f"returned {reason!r}; return None to accept a node, or a reason to refuse it"
            )
        reasons.append(reason)
    return next(iter(reasons), None)
