"""Wraps the run of all lowering passes. trtparity's own are added with `host_api.lowering_with`."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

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
            _keeping_sizes_dynamic(shape_env) if shape_env else nullcontext(),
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


def _keeping_sizes_dynamic(shape_env: Any) -> AbstractContextManager[None]:
    """PyTorch would answer two questions from the example, and no call would be tested for those answers.

    A contiguity test asks whether a tensor has two elements. Broadcasting asks whether a size is 1, which a
    formula such as `n // 4` may be at the example alone.
    """
    stock_evaluate, tests = shape_env.evaluate_sym_node, _contiguity_tests()
    guards = (each.expr for each in shape_env.guards)
    assumed_one = [each.free_symbols for each in guards if each.is_Equality and _compares_with_one(each)]

    def evaluate(question: Any, *args: Any, **kwargs: Any) -> Any:
        test = question.expr
        is_open = _compares_with_one(test) and shape_env._maybe_evaluate_static(test) is None
        if is_open and test.free_symbols not in assumed_one:
            return sympy.false if test.is_Equality else sympy.true
        is_on_strides = any(frame.f_code in tests for frame, _ in traceback.walk_stack(sys._getframe()))
        with shape_env.suppress_guards() if is_on_strides else nullcontext():
            return stock_evaluate(question, *args, **kwargs)

    return replaced(shape_env, "evaluate_sym_node", evaluate)


def _compares_with_one(test: Any) -> bool:
    """Whether it asks if a formula of the inputs' sizes is 1. A symbol is taken for 2 or more anyway."""
    is_on_one = isinstance(test, sympy.Eq | sympy.Ne) and test.rhs == 1
    return is_on_one and not test.lhs.is_Symbol and not free_unbacked_symbols(test)


def _contiguity_tests() -> tuple[CodeType, ...]:
    common: Any = torch._prims_common
    if hasattr(common, "_is_non_overlapping_and_dense_or_false"):
        return common.is_contiguous.__code__, common._is_non_overlapping_and_dense_or_false.__code__
    return common.is_contiguous.__code__, common.is_non_overlapping_and_dense.__code__  # older PyTorch
