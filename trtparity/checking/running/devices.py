"""What lets `check` follow a model that is on CUDA, or was written for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtparity.checking.running.cuda_kernels import CudaKernels, is_half
from trtparity.graph.nodes import bind_arguments

_CUDA_ATTENTIONS = {f"aten::_scaled_dot_product_{each}_attention" for each in ("cudnn", "efficient", "flash")}


def call_on_the_cpu(op: Any, args: Any, kwargs: Any) -> Any:
    """What eager gives for one op, with CUDA's sums."""
    if not any(map(is_half, args)):
        return _call_anywhere(op, args, kwargs)
    with CudaKernels():
        return _call_anywhere(op, args, kwargs)


def _call_anywhere(op: Any, args: Any, kwargs: Any) -> Any:
    """A graph that was decomposed for CUDA holds ops that have no kernel for CPU tensors."""
    if isinstance(op, torch._ops.OpOverload) and op._schema.name in _CUDA_ATTENTIONS:
        given = bind_arguments(op, args, kwargs)
        query, key, value = given["query"], given["key"], given["value"]
        result = torch.nn.functional.scaled_dot_product_attention(
            *(query, key, value, given.get("attn_bias"), given["dropout_p"]),
            is_causal=given["is_causal"],
            scale=given["scale"],
            enable_gqa=query.shape[-3] != key.shape[-3],
        )
        return (result, *[None] * (len(op._schema.returns) - 1))  # the rest serves the backward pass
    try:
        return op(*args, **kwargs)
    except NotImplementedError:
        if not torch.cuda.is_available():
            raise
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, op(*args, **kwargs))


@contextmanager
def exact_on(device: torch.device | None) -> Iterator[None]:
    """On CUDA, eager's convolutions use TF32 by default, and torchao turns it on for matmuls too."""
    with ExitStack() as stack:
        if device is not None and device.type == "cuda" and torch.cuda.is_available():
            stack.enter_context(torch.random.fork_rng(devices=[device]))
            stack.enter_context(without_tf32())
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """PyTorch has old and new TF32 flags, and raises if they are mixed. So this sets the user's kind."""
    cudnn: Any = torch.backends.cudnn
    matmul, is_new = torch.backends.cuda.matmul, getattr(cudnn, "fp32_precision", "none") != "none"
    # PyTorch's test utilities freeze the flags on import.
    with torch.backends.__allow_nonbracketed_mutation(), ExitStack() as stack:
        try:
            old_flags = [(owner, owner.allow_tf32) for owner in (cudnn, matmul) if not is_new]
        except RuntimeError:
            old_flags = []
        for owner, allowed in old_flags:
            stack.callback(setattr, owner, "allow_tf32", allowed)
            owner.allow_tf32 = False
        if not old_flags:
            # From the top down, so that only the flags that the user has set are touched.
            owners: Any = (torch.backends, cudnn, cudnn.conv, cudnn.rnn, matmul)
            for owner in owners:
                if owner.fp32_precision != "ieee":
                    stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                    owner.fp32_precision = "ieee"
        yield


def is_for_lack_of_a_gpu(error: BaseException) -> bool:
    return not torch.cuda.is_available() and bool(re.search("CUDA|NVIDIA", str(error)))


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_anywhere(func, args, kwargs or {})


class CudaAsCpu(TorchFunctionMode):
    """Reads a hard-coded `device="cuda"`, `.to("cuda")` or `.cuda()` as the CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        kwargs = {name: _as_cpu(each) if name == "device" else each for name, each in (kwargs or {}).items()}
        return func(*(map(_as_cpu, args) if func is torch.Tensor.to else args), **kwargs)


def _as_cpu(value: Any) -> Any:
    names_a_device = isinstance(value, str | torch.device) or type(value) is int
    return "cpu" if names_a_device and (type(value) is int or torch.device(value).type == "cuda") else value
