"""Makes `disable_tf32` default to what eager does. Torch-TensorRT's own default turns TF32 on everywhere."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.fx import GraphModule

from trtparity._host import host_api
from trtparity._host.loading import unsupported_host, upstream
from trtparity._host.patching import replaced_throughout

_SETTING = "disable_tf32"


class _Default(enum.IntEnum):
    AS_IN_EAGER = 1
    """Tells the default from an explicit False. It is true, so TF32 is off until a graph has been seen."""


@contextmanager
def patch(is_allowed: Callable[[GraphModule], bool]) -> Iterator[None]:
    """The choice goes into the settings, which the engine cache's key and a saved engine hold."""
    stock_parse = upstream("dynamo.utils:parse_dynamo_kwargs")

    def parse_dynamo_kwargs(kwargs: Any) -> Any:
        """For `torch.compile`."""
        settings, *rest = stock_parse(kwargs)
        if _SETTING not in {*kwargs, *(kwargs.get("options") or ())}:
            settings.disable_tf32 = _Default.AS_IN_EAGER
        return (settings, *rest)

    def trtparity_tf32(gm: GraphModule, settings: Any) -> GraphModule:
        if settings.disable_tf32 is _Default.AS_IN_EAGER:
            settings.disable_tf32 = not is_allowed(gm)
        return gm

    with ExitStack() as stack:
        for defaults in _defaults_of_entry_points():
            stack.callback(defaults.update, {_SETTING: defaults[_SETTING]})
            defaults[_SETTING] = _Default.AS_IN_EAGER
        stack.enter_context(replaced_throughout("torch_tensorrt", stock_parse, parse_dynamo_kwargs))
        stack.enter_context(host_api.lowering_with(trtparity_tf32))
        yield


def _defaults_of_entry_points() -> Iterator[dict[str, Any]]:
    """In the functions themselves, since a user may have imported them before `enable`."""
    for function in (
        upstream("dynamo._compiler:compile"),
        upstream("dynamo._compiler:cross_compile_for_windows"),
        upstream("dynamo._compiler:convert_exported_program_to_serialized_trt_engine"),
    ):
        if (defaults := _keyword_defaults(function)) is None:
            raise unsupported_host(f"keyword {_SETTING} in {function.__name__}")
        yield defaults
    # Only older releases name the setting here. The others pass their keywords on to `compile`.
    mutable = upstream("dynamo.runtime._MutableTorchTensorRTModule:MutableTorchTensorRTModule")
    if defaults := _keyword_defaults(mutable.__init__):
        yield defaults


def _keyword_defaults(function: Any) -> dict[str, Any] | None:
    """Looks through decorators by their closures, since Torch-TensorRT's set no `__wrapped__`."""
    defaults: dict[str, Any] = function.__kwdefaults__ or {}
    if _SETTING in defaults:
        return defaults
    wrapped = filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values())
    return next(filter(None, map(_keyword_defaults, wrapped)), None)
