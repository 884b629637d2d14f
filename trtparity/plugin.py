"""Turns trtparity on and off."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import logging
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from trtparity import registry
from trtparity._host import host_api
from trtparity._host.builder import targets
from trtparity._host.builder.blaming import raised
from trtparity._host.call.signature import complete_conditions, take_signature
from trtparity._host.loading import KNOWN, NEWEST, host, release
from trtparity._host.patches import (
    SELF_CONTAINED,
    autocast,
    compile_module,
    constant_folding,
    constant_placement,
    converter_takeover,
    engine_cache,
    network_bindings,
    network_definition,
    tf32_default,
    torch_compile,
    uint8_results,
)
from trtparity._host.patches.converter_takeover import Convert
from trtparity._host.patches.decomposition_table import decomposing, decomposing_through
from trtparity._version import __version__
from trtparity.converters import bindings
from trtparity.converters.cache_key import describe
from trtparity.converters.size_assertions import add_assertion
from trtparity.fallback import Fallback
from trtparity.graph.attention import ATTENTION
from trtparity.graph.devices import as_if_on_the_cpu
from trtparity.lowering import pipeline
from trtparity.lowering.assertions.decompositions import REPLACED_UNDER_DYNAMO
from trtparity.lowering.normalize.decompositions import decompose_attention
from trtparity.lowering.performance.tf32 import allows_tf32
from trtparity.lowering.pipeline import Hook
from trtparity.lowering.rewriter.context import Options
from trtparity.lowering.rewriter.decomposition_table import table_entries
from trtparity.lowering.rewriter.driver import has_frontend

ENTRY_POINT_GROUP = "trtparity.extensions"
_REGISTERING_PACKAGES = (
    "trtparity.converters",
    "trtparity.lowering.assertions",
    "trtparity.lowering.normalize",
    "trtparity.lowering.quantization.frontends",
    "trtparity.lowering.repairs",
    "trtparity.lowering.gpu_workarounds",
)


logger = logging.getLogger("trtparity")


@dataclass(eq=False)
class _Request:
    """A request for the plugin to be on with these options, or off for None."""

    options: Options | None
    thread: int | None = None


_lock = threading.RLock()
_requests = [_Request(None)]
"""The request of `enable` or `disable`, and then one for each open block. The last one is in force."""
_options: Options | None = None
_installed = ExitStack()


def enable(*, exact_rounding: bool = False, prefer: str = "auto") -> None:
    """Registers trtparity's converters and passes with Torch-TensorRT. Calling it again is harmless.

    With `exact_rounding`, quantized values equal eager's even at ties, at the cost of extra layers.
    Where no kernel reads a weight narrow, `prefer="auto"` stores it as floats, unless that adds more than
    2 GB. `"size"` keeps it narrow, and each call expands it. `"speed"` always stores floats, and also
    allows the FP8 attention kernel, which rounds the softmax.
    """
    _ask_for(Options(exact_rounding, prefer))


def disable() -> None:
    """Leaves Torch-TensorRT exactly as `enable` found it, once the blocks of other threads have ended."""
    _ask_for(None)


@contextmanager
def enabled(*, exact_rounding: bool = False, prefer: str = "auto") -> Iterator[None]:
    """`enable` for one block; afterwards the plugin is as it was before.

    Blocks in several threads keep it on until the last one ends, and must ask for the same options.
    """
    with switched_to(Options(exact_rounding, prefer)):
        yield


def current_options() -> Options | None:
    return _options


@contextmanager
def switched_to(options: Options | None) -> Iterator[None]:
    request = _Request(options, threading.get_ident())
    try:
        with _lock:
            _require_agreement(options)
            _requests.append(request)
            _switch_to(options)
        yield
    finally:
        with _lock:
            _requests[:] = [each for each in _requests if each is not request]
            _switch_to(_requests[-1].options)


def _ask_for(options: Options | None) -> None:
    """Inside a block, the request lasts until that block ends."""
    with _lock:
        own = [each for each in _requests if each.thread in (None, threading.get_ident())][-1]
        if options is not None or own.thread is not None:
            _require_agreement(options)
        _switch_to(options if own is _requests[-1] else _options)
        own.options = options


def _require_agreement(options: Options | None) -> None:
    """Raises rather than waits, since the other thread may be waiting for this one."""
    for other in _requests:
        if other.thread not in (None, threading.get_ident()) and other.options != options:
            raise RuntimeError(
                f"another thread is in a block or a check with {other.options or 'the plugin off'}, and this "
                f"one asks for {options or 'the plugin off'}; the plugin is global, so wait for that thread, "
                "or use processes"
            )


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
    with _lock:
        options = _options
        _switch_to(None)
        _switch_to(options)


@functools.cache
def _warn_of_a_newer_release(version: str) -> None:
    if release() > NEWEST:
        logger.warning(
            "Torch-TensorRT %s is newer than the releases that trtparity %s knows (%s), so its repairs may "
            "not fit; upgrade trtparity, and run trtparity.check on your model",
            version,
            __version__,
            KNOWN,
        )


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


def _lowering(hook: Hook, options: Options) -> host_api.Pass:
    def lower(gm: GraphModule, settings: Any) -> GraphModule:
        targets.follow(settings)
        host_api.finish_cleanup(gm)
        # No pass then meets two devices, so tests without a GPU cover what the passes do on one.
        with as_if_on_the_cpu(gm, offloaded=hook is Hook.LAST and settings.offload_module_to_cpu):
            pipeline.run(hook, options, gm, settings)
        if hook is Hook.FIRST:
            take_signature(gm)
        elif hook is Hook.LAST:
            complete_conditions(gm)
        return gm

    lower.__name__ = f"trtparity_{hook.name.lower()}"
    return lower


def _install(options: Options) -> ExitStack:
    _warn_of_a_newer_release(host().__version__)
    host_api.require_late_names()
    stock = host_api.stock_converters()
    load_extensions()
    owned = dict.fromkeys([*registry.converters, *(op for op in stock if registry.is_frontend_op(op))])
    patches = [
        *(patch() for patch in SELF_CONTAINED),
        # Lowering
        torch_compile.patch(REPLACED_UNDER_DYNAMO),
        decomposing(table_entries()),
        decomposing_through(ATTENTION, decompose_attention),
        autocast.patch(has_frontend),
        host_api.lowering_with(_lowering(Hook.FIRST, options), first=True),
        host_api.lowering_with(
            _lowering(Hook.BEFORE_FOLDING, options), before="constant_fold", in_bodies=True
        ),
        host_api.lowering_with(_lowering(Hook.LAST, options), in_bodies=True),
        tf32_default.patch(allows_tf32),
        constant_folding.patch(pipeline.stays_narrow),
        # Partitioning
        *(converter_takeover.patch(op, _choose_converter) for op in owned),
        uint8_results.patch(owned),
        constant_placement.patch(owned),
        compile_module.patch(lambda gm: Fallback(gm, _has_a_users_converter)),
        # Building
        engine_cache.patch(functools.partial(describe, options=options)),
        network_definition.patch(add_assertion),
        network_bindings.patch(bindings.enter, bindings.leave),
    ]
    with ExitStack() as stack:  # undoes the steps so far if one fails
        for patch in patches:
            stack.enter_context(patch)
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
    """Whether the node's converter is neither Torch-TensorRT's nor trtparity's, however it was registered."""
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
            raise CheckError(node, raised(error)) from error
        if reason is None:
            return registration.function
        if not isinstance(reason, str) or not reason:
            raise CheckError(
                node, f"returned {reason!r}; return None to accept a node, or a reason to refuse it"
            )
        reasons.append(reason)
    return next(iter(reasons), None)
