"""Wraps the run of all lowering passes. trtparity's own are added with `host_api.lowering_with`."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host.assumptions.size_one import keeping_formulas_dynamic
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity._host.releases import only_on
from trtparity.graph.sizes import shape_env_of


@contextmanager
def patch() -> Iterator[None]:
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:post_lowering")

    @functools.wraps(stock_lowering)
    def post_lowering(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        shape_env = shape_env_of(gm.graph.find_nodes(op="placeholder"))
        with (
            _without_cpu_libraries(),
            _ignoring_contiguity_tests(shape_env) if shape_env else nullcontext(),
            keeping_formulas_dynamic(shape_env),
        ):
            return stock_lowering(gm, *args, **kwargs)

    with replaced_throughout("torch_tensorrt", stock_lowering, post_lowering), _skipping_branches():
        yield


@only_on(since=(2, 15))
def _skipping_branches() -> AbstractContextManager[None]:
    """`post_lowering` calls itself for each branch of a `cond`, which trtparity has lowered by then.

    Only that call looks the name up in the function's own module.
    """
    passes = upstream("dynamo.lowering.passes._aten_lowering_pass")
    skip = functools.wraps(passes.post_lowering)(lambda branch, settings: branch)
    return replaced(passes, "post_lowering", skip)


@contextmanager
def _without_cpu_libraries() -> Iterator[None]:
    """As in export: a fake convolution would choose its library by the batch, and narrow that axis's range.

    cuDNN stays on, since the choice of TF32 reads its switch.
    """
    with ExitStack() as stack:
        for library in ("mkldnn", "nnpack"):
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch._C, f"_get_{library}_enabled")())
            switch(False)
        yield


def _ignoring_contiguity_tests(shape_env: Any) -> AbstractContextManager[None]:
    """PyTorch's contiguity tests ask whether a tensor has two elements, which would narrow a size's range."""
    stock_evaluate, tests = shape_env.evaluate_sym_node, _contiguity_tests()

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        is_on_strides = any(frame.f_code in tests for frame, _ in traceback.walk_stack(sys._getframe()))
        with shape_env.suppress_guards() if is_on_strides else nullcontext():
            return stock_evaluate(*args, **kwargs)

    return replaced(shape_env, "evaluate_sym_node", evaluate)


def _contiguity_tests() -> tuple[CodeType, ...]:
    common: Any = torch._prims_common
    if hasattr(common, "_is_non_overlapping_and_dense_or_false"):
        return common.is_contiguous.__code__, common._is_non_overlapping_and_dense_or_false.__code__
    return common.is_contiguous.__code__, common.is_non_overlapping_and_dense.__code__  # older PyTorch
