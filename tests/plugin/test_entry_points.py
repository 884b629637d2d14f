"""Each way into Torch-TensorRT's compiler meets our converters."""

import pytest
import torch

import trtparity
from tests.plugin.models import BEYOND_FLOAT32, MODELS, Positions, QuantizedLinear, assert_equal
from tests.support import layers

each_model = pytest.mark.parametrize("name", MODELS)


def jit(model, **options):
    settings = {"min_block_size": 1, "pass_through_build_failures": True}
    return torch.compile(model, backend="tensorrt", options=settings, **options)


def has_our_layers(partition):
    return any("trtparity" in layer.name for each in partition.layers.values() for layer in each)


def assert_all_in_our_engines(module, partitions):
    assert partitions
    assert all(map(has_our_layers, partitions))
    assert not [name for name, _ in module.named_children() if "_run_on_gpu" in name]


@each_model
def test_compile(name, torch_tensorrt, partitions):
    model, x = MODELS[name]()
    module = torch_tensorrt.compile(model, ir="dynamo", inputs=[x], min_block_size=1)
    assert_all_in_our_engines(module, partitions)
    assert_equal(module(x), model(x))


@each_model
def test_dynamo_compile_with_a_dynamic_batch(name, torch_tensorrt, partitions):
    model, x = MODELS[name]()
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=8)},))
    module = torch_tensorrt.dynamo.compile(program, arg_inputs=[x], min_block_size=1, lazy_engine_init=True)
    assert_all_in_our_engines(module, partitions)
    for batch in (x, x[:1], x.repeat(2, 1)):
        assert_equal(module(batch), model(batch))


@each_model
def test_torch_compile(name, partitions):
    model, x = MODELS[name]()
    assert_equal(jit(model)(x), model(x))
    (partition,) = partitions
    assert has_our_layers(partition)


@each_model
def test_torch_compile_with_a_dynamic_batch(name, partitions):
    model, x = MODELS[name]()
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    compiled = jit(model)
    for batch in (x, x[:3].clone(), x.repeat(2, 1)):
        assert_equal(compiled(batch), model(batch))
    (partition,) = partitions
    assert has_our_layers(partition)


def test_torch_compile_reads_the_weights_at_run_time(partitions):
    model, x = MODELS["quantized"]()
    compiled = jit(model)
    compiled(x)
    model.load_state_dict(QuantizedLinear(weight_scale=2**-6).state_dict())
    assert_equal(compiled(x), model(x))
    assert len(partitions) == 1


def test_torch_compile_of_a_model_that_pt2e_quantized(partitions):
    pytest.importorskip("torchao")
    from tests.quantize.sources import pt2e, x86

    x = torch.randn(4, 32)
    model = pt2e(torch.nn.Linear(32, 16).eval(), (x,), x86())
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    with trtparity.enabled(exact_rounding=True):
        torch.testing.assert_close(jit(model)(x), model(x))
    (partition,) = partitions
    assert has_our_layers(partition)


def test_graph_breaks(partitions):
    linear = QuantizedLinear()

    def model(x, counts):
        hidden = linear(x)
        torch._dynamo.graph_break()
        return counts.cumsum(0) + (hidden > 0).sum()

    x = torch.randn(4, 32)
    assert_equal(jit(model)(x, BEYOND_FLOAT32), model(x, BEYOND_FLOAT32))
    assert [has_our_layers(each) for each in partitions] == [True, True]


def test_a_graph_break_between_quantize_and_dequantize(partitions):
    qd, int8 = torch.ops.quantized_decomposed, (2**-5, 0, -128, 127, torch.int8)

    def model(x):
        codes = qd.quantize_per_tensor.default(x, *int8)
        torch._dynamo.graph_break()
        return qd.dequantize_per_tensor.default(codes, *int8)

    x = torch.randn(4, 32)
    assert_equal(jit(model)(x), model(x))
    assert [layers(each)["QUANTIZE"] for each in partitions] == [1, 0]
    assert [layers(each)["DEQUANTIZE"] for each in partitions] == [0, 1]


def test_after_disable_the_stock_converter_is_back(torch_tensorrt, partitions):
    trtparity.disable()
    torch_tensorrt.compile(Positions(), ir="dynamo", inputs=[BEYOND_FLOAT32], min_block_size=1)
    (partition,) = partitions
    assert not has_our_layers(partition)
