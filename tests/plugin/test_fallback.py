"""A node that fails to convert or to build runs in PyTorch."""

import dataclasses
import logging

import pytest
import torch

import trtparity
from tests.support import export
from trtparity._host import host_api
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced
from trtparity.testing import assert_parity, without_gpu

aten = torch.ops.aten
X = torch.tensor([[0.5, 1.5, 2.5], [1.0, 2.0, 3.0]])


def raises(ctx, target, args, kwargs, name):
    raise ValueError("no such layer")


def unbuildable(ctx, target, args, kwargs, name):
    vars(ctx).setdefault("current_node", None)  # older releases do not tell their own converters
    net = trtparity.Net(ctx, name)
    return net.binary(
        "SUM", args[0], net.cast(net.constant(torch.ones(1, 1, dtype=torch.int8)), torch.float32)
    )


@pytest.fixture
def break_tanh(monkeypatch):
    """Puts a fault into Torch-TensorRT's own converter. Returns the names of the nodes that it is given."""

    def put_in(fault):
        def convert(*arguments):
            attempts.append(arguments[-1])
            return fault(*arguments)

        attempts, (stock,) = [], host_api.stock_converters()[aten.tanh.default]
        convert.__module__ = stock.converter_implementation.__module__
        broken = dataclasses.replace(stock, converter_implementation=convert)
        monkeypatch.setitem(host_api.stock_converters(), aten.tanh.default, [broken])
        return attempts

    return put_in


def compiled(model, **settings):
    with trtparity.enabled(), without_gpu() as partitions:
        module = host().dynamo.compile(export(model, (X,)), arg_inputs=[X], min_block_size=1, **settings)
    return module, partitions


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "trtparity"]


class Folded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(3, 3))

    def forward(self, x):
        return (x @ self.weight.t()).tanh() @ (self.weight * 2)


@pytest.mark.parametrize("fast", [True, False], ids=["fast_partitioner", "global_partitioner"])
@pytest.mark.parametrize(("fault", "message"), [(raises, "no such layer"), (unbuildable, "before DQ")])
def test_the_compile_goes_on_with_one_warning(fault, message, fast, break_tanh, caplog):
    break_tanh(fault)
    model = Folded()
    module, partitions = compiled(model, use_fast_partitioner=fast)
    torch.testing.assert_close(module(X), model(X))
    assert [each.error for each in partitions] == [None, None]
    (warning,) = warnings_in(caplog)
    assert "aten.tanh.default" in warning
    assert message in warning


def test_the_message_is_the_reason_and_sizes_stay_numbers(break_tanh):
    break_tanh(raises)
    shapes = ({0: torch.export.Dim("rows", min=2, max=4)},)
    report = assert_parity(
        lambda x: x.exp().tanh() * x.shape[0], (X,), dynamic_shapes=shapes, allow_fallback=True
    )
    (refused,) = (node for node in report.nodes if node.outcome == "refused")
    assert (refused.name, "no such layer" in refused.reason) == ("tanh", True)


def test_it_works_on_torch_tensorrts_own_path(break_tanh, caplog):
    """No engine is left to load, so this needs no GPU."""
    break_tanh(raises)
    compiler, convert = upstream("dynamo._compiler"), upstream("dynamo.conversion._conversion:convert_module")
    with trtparity.enabled(), without_gpu() as partitions, replaced(compiler, "convert_module", convert):
        module = host().dynamo.compile(export(lambda x: x.tanh(), (X,)), arg_inputs=[X], min_block_size=1)
    assert (torch.equal(module(X), X.tanh()), partitions) == (True, [])
    assert "no such layer" in warnings_in(caplog)[0]


def test_it_works_under_torch_compile(break_tanh):
    break_tanh(raises)
    options = {"min_block_size": 1, "pass_through_build_failures": True}
    with trtparity.enabled(), without_gpu() as partitions:
        result = torch.compile(lambda x: x.exp().tanh() + 1, backend="tensorrt", options=options)(X)
    torch.testing.assert_close(result, X.exp().tanh() + 1)
    assert len(partitions) == 2


def test_repeated_layers_do_not_cost_an_attempt_each(break_tanh):
    attempts = break_tanh(raises)
    module, _ = compiled(lambda x: x.tanh().tanh().tanh().tanh().tanh() + 1)
    torch.testing.assert_close(module(X), X.tanh().tanh().tanh().tanh().tanh() + 1)
    assert len(attempts) == 2


def test_require_full_compilation_still_raises(break_tanh):
    break_tanh(raises)
    with pytest.raises(RuntimeError, match="no such layer"):
        compiled(lambda x: x.exp().tanh(), require_full_compilation=True)


@pytest.mark.parametrize("fault", [raises, unbuildable])
def test_a_users_converter_still_raises(fault):
    trtparity.converter(aten.tanh.default)(fault)
    try:
        with pytest.raises(RuntimeError, match=r"no such layer|before DQ"):
            compiled(lambda x: x.exp().tanh())
    finally:
        trtparity.unregister(fault)


def test_so_does_one_registered_with_torch_tensorrt(monkeypatch):
    (stock,) = host_api.stock_converters()[aten.tanh.default]
    theirs = dataclasses.replace(stock, converter_implementation=raises)
    monkeypatch.setitem(host_api.stock_converters(), aten.tanh.default, [theirs, stock])
    with pytest.raises(RuntimeError, match="no such layer"):
        compiled(lambda x: x.exp().tanh())


def test_a_compile_that_succeeds_converts_once_and_says_nothing(break_tanh, caplog):
    stock = host_api.stock_converters()[aten.tanh.default][0].converter_implementation
    attempts = break_tanh(stock)
    with caplog.at_level(logging.INFO, "trtparity"):
        compiled(lambda x: x.exp().tanh())
    assert (len(attempts), warnings_in(caplog)) == (1, [])
