"""The builder gets its TF32 flag only where eager would use TF32, or the user asks."""

import pytest
import torch
from torch import nn

import trtparity
from tests.call.plain import ENTRY_POINTS, compiled
from trtparity._host.engines import offline
from trtparity._host.loading import tensorrt

X = torch.randn(1, 4, 4, 4)
LINEAR, CONVOLUTION = nn.Linear(4, 4), nn.Conv2d(4, 4, 1)


@pytest.fixture
def flags(monkeypatch):
    """Whether each engine was built with the flag."""
    seen, build = [], offline.build

    def noting(builder, network, config, *rest):
        seen.append(config.get_flag(tensorrt().BuilderFlag.TF32))
        return build(builder, network, config, *rest)

    monkeypatch.setattr(offline, "build", noting)
    return seen


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_matmul_gets_it_only_if_asked(flags, entry):
    with torch.no_grad():
        for settings in ({}, {"disable_tf32": False}):
            compiled(LINEAR, (X,), entry=entry, **settings)(X)
    assert flags == [False, True]


def test_it_follows_eagers_switches(flags):
    both, matmul = nn.Sequential(CONVOLUTION, LINEAR), torch.backends.cuda.matmul
    compiled(CONVOLUTION, (X,))
    compiled(CONVOLUTION, (X,), disable_tf32=True)
    compiled(both, (X,))
    try:
        matmul.allow_tf32 = True
        compiled(both, (X,))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            compiled(both, (X,))
    finally:
        matmul.allow_tf32 = False
    assert flags == [True, False, False, True, False]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this PyTorch has only allow_tf32")
def test_it_follows_the_newer_switches(flags):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        compiled(LINEAR, (X,))
    finally:
        matmul.fp32_precision = before
    assert flags == [True]


def test_what_ships_gets_it_only_if_asked(flags):
    for settings in ({}, {"disable_tf32": False}):
        trtparity.build(CONVOLUTION, (X,), **settings)
    assert flags == [False, True]
