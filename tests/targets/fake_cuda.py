"""Programs as a user with a GPU would export them, from tensors that only claim to be on CUDA."""

import copy

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from tests.support import export
from trtparity.graph import devices

CUDA = torch.device("cuda:0")


def fake_on_cuda(mode, x):
    if is_traceable_wrapper_subclass(x):
        return transform_subclass(x, lambda _, inner: fake_on_cuda(mode, inner))
    return FakeTensor(mode, x.detach().to("meta"), CUDA)


def model_on_cuda(model, mode):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name, value in module._parameters.items():
            module._parameters[name] = torch.nn.Parameter(fake_on_cuda(mode, value), requires_grad=False)
        for name, value in module._buffers.items():
            module._buffers[name] = fake_on_cuda(mode, value)
    return twin


def exported_on_cuda(model, x):
    """The graph is CUDA's. The weights have their values, and so are on the CPU."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    program = export(model_on_cuda(model, mode), (fake_on_cuda(mode, x),))
    program._state_dict = {**dict(model.named_buffers()), **dict(model.named_parameters())}
    return program


def relabel(gm: GraphModule, *, staying=lambda node: False):
    """Puts the nodes on CUDA and leaves the constants' values on the CPU, as `offload_module_to_cpu` does."""
    for node in gm.graph.nodes:
        if not staying(node):
            devices._move(node, CUDA)
    return gm
