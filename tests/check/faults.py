"""Models to plant faults in, and the faults. Each goes in through `trtparity.converter`."""

import torch
from torch import nn
from torch.nn import functional

import trtparity
from tests.quantize.sources import qdq, weight

aten = torch.ops.aten

WIDTH = 32


def check(model, *args, **options):
    return trtparity.check(model, args, **{"min_block_size": 1, **options})


def float_stack(depth, dtype):
    """Normalised after each layer, which hides a gain from the output."""
    layers = [
        each for _ in range(depth) for each in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())
    ]
    return nn.Sequential(*layers).to(dtype).eval(), torch.randn(16, WIDTH).to(dtype)


def quantized_stack(depth, zero_point=0, dtype=torch.float32):
    kernels = [weight(WIDTH, WIDTH, out=dtype) for _ in range(depth)]

    def model(x):
        for kernel in kernels:
            x = functional.linear(qdq(x, 0.03, zero_point), kernel()).tanh()
        return x

    return model, torch.randn(16, WIDTH).to(dtype)


def linear_then(fault):
    """A right converter for `linear`, whose result goes through `fault(net, y, name)`."""

    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        operation = net.trt.MatrixOperation
        x, kernel = (net.tensor(each) for each in args[:2])
        y = net.add("matrix_multiply", x, operation.NONE, kernel, operation.TRANSPOSE)
        if len(args) > 2 and args[2] is not None:
            y = net.binary("SUM", y, net.tensor(args[2][None]))
        return fault(net, y, name)

    return convert


def gain(share):
    return lambda net, y, name: net.binary("PROD", y, 1 + share)


def offset(amount):
    return lambda net, y, name: net.binary("SUM", y, amount)


def gain_in_one_channel(share, dtype):
    factors = torch.ones(1, WIDTH).index_fill(1, torch.tensor(5), 1 + share).to(dtype)
    return lambda net, y, name: net.binary("PROD", y, net.tensor(factors))


def where_rows(is_wrong, fault):
    """The fault, only where `is_wrong(net, rows)` holds."""

    def at_some_sizes(net, y, name):
        return net.select(net.reshape(is_wrong(net, net.size(y, 0)), [1, 1]), fault(net, y, name), y)

    return at_some_sizes


def in_layer(index, fault):
    return lambda net, y, name: fault(net, y, name) if name.endswith(f"linear_{index}") else y
