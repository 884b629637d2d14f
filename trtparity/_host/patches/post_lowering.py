"""Wraps the run of all lowering passes. trtparity's own are added with `host_api.lowering_with`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host.assumptions.later_questions import assuming_no_more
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
        with _without_cpu_libraries(), assuming_no_more(shape_env, *_contiguity_tests()):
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


def _contiguity_tests() -> tuple[Any, ...]:
    common: Any = torch._prims_common
    if hasattr(common, "_is_non_overlapping_and_dense_or_false"):
        return common.is_contiguous, common._is_non_overlapping_and_dense_or_false
    return common.is_contiguous, common.is_non_overlapping_and_dense  # older PyTorch
