"""Compares a compiled call with eager's, without `check`."""

import copy

import torch
from torch.utils import _pytree as pytree

import trtparity
from trtparity._host.loading import host
from trtparity.testing import without_gpu

ENTRY_POINTS = ("dynamo.compile", "compile", "torch.compile")


class Stateful(torch.nn.Module):
    """`step(self, ...)` is its `forward`."""

    def __new__(cls, step=None):
        return super().__new__(type("Stateful", (cls,), {"forward": step}) if step else cls)

    def __init__(self, step):
        super().__init__()
        self.register_buffer("a", torch.arange(3.0))
        self.register_buffer("b", torch.full((3,), 10.0), persistent=False)
        self.inner = torch.nn.Sequential(torch.nn.Linear(3, 3))
        self.inner.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        with torch.no_grad():  # whole numbers, so that every sum is exact
            for each in self.parameters():
                each.copy_(torch.randint(-3, 4, each.shape))


def compiled(model, args, kwargs=None, entry="dynamo.compile", dynamic_shapes=None, **settings):
    """Of a copy of the model. Under `torch.compile` the first call compiles, so each call has the plugin."""
    model, settings = copy.deepcopy(model), {"min_block_size": 1, **settings}
    args, kwargs = copy.deepcopy((tuple(args), kwargs or {}))
    if entry == "torch.compile":
        torch._dynamo.reset()
        options = {"pass_through_build_failures": True, **settings}
        jitted = torch.compile(model, backend="tensorrt", options=options, dynamic=bool(dynamic_shapes))

        def call(*args, **kwargs):
            with trtparity.enabled(), without_gpu():
                return jitted(*args, **kwargs)

        call.named_buffers, call.named_parameters = model.named_buffers, model.named_parameters
        return call
    with trtparity.enabled(), without_gpu(), torch.no_grad():
        if entry == "compile":
            return host().compile(model, ir="dynamo", arg_inputs=args, kwarg_inputs=kwargs, **settings)
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        return host().dynamo.compile(program, arg_inputs=args, kwarg_inputs=kwargs, **settings)


def assert_same(got, wanted):
    (got, nesting), (wanted, wanted_nesting) = map(pytree.tree_flatten, (got, wanted))
    assert nesting == wanted_nesting
    for mine, eagers in zip(got, wanted, strict=True):
        if isinstance(eagers, torch.Tensor):
            torch.testing.assert_close(mine, eagers, rtol=0, atol=0)
        else:
            assert (type(mine), mine) == (type(eagers), eagers)


def state_of(module):
    return {**dict(module.named_buffers()), **dict(module.named_parameters())}


@torch.no_grad()
def assert_called_alike(module, model, args, kwargs=None, calls=3):
    """Results, arguments and state are eager's after each call, and earlier results stay as eager's do."""
    model, before = copy.deepcopy(model), copy.deepcopy(state_of(model))
    ours, eagers = (copy.deepcopy((tuple(args), kwargs or {})) for _ in range(2))
    got, wanted = [], []
    for _ in range(calls):
        got.append(module(*ours[0], **ours[1]))
        wanted.append(model(*eagers[0], **eagers[1]))
        assert_same((got, ours), (wanted, eagers))
        changed = {name: each for name, each in state_of(model).items() if not each.equal(before[name])}
        assert_same({name: state_of(module)[name] for name in changed}, changed)
