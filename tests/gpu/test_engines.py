import pytest
import torch

from tests.gpu.beside_evaluator import disagreements
from tests.gpu.engines import SETTINGS, compiled, engines_in, on_gpu
from tests.plugin.models import BEYOND_FLOAT32, MODELS, Positions, WithRefusedNodes, assert_equal
from tests.support import Function, export
from trtparity import enabled
from trtparity._host.builder import capabilities
from trtparity._host.loading import host
from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.verdict.judging import judge
from trtparity.testing import assert_parity, assuming, without_gpu

gpu = pytest.mark.gpu
each_model = pytest.mark.parametrize("name", MODELS)


@gpu
@each_model
def test_check_runs_the_engine(name):
    model, x = MODELS[name]()
    assert assert_parity(model, (x,)).runner == "engine"


@gpu
@each_model
@pytest.mark.usefixtures("torch_tensorrt")
def test_the_engine_equals_the_evaluator_and_eager(name):
    model, x = MODELS[name]()
    got = compiled(model, x)(x.cuda())
    with without_gpu():
        evaluated = host().dynamo.compile(export(model, (x,)), arg_inputs=[x], **SETTINGS)
    assert_equal(got, evaluated(x))
    assert_equal(got, model(x))


@gpu
@each_model
@pytest.mark.usefixtures("torch_tensorrt")
def test_torch_compile(name):
    model, x = MODELS[name]()
    options = {**SETTINGS, "pass_through_build_failures": True}
    assert_equal(torch.compile(on_gpu(model), backend="tensorrt", options=options)(x.cuda()), model(x))


@gpu
@pytest.mark.parametrize("retrace", [True, False])
def test_a_module_with_refused_nodes_is_saved_and_loaded(retrace, torch_tensorrt, tmp_path):
    model, x, path = WithRefusedNodes(), torch.randn(4, 32), str(tmp_path / "model.ep")
    module = compiled(model, x)
    assert len(engines_in(module)) == 2
    torch_tensorrt.save(module, path, arg_inputs=[x.cuda()], retrace=retrace)
    loaded = torch_tensorrt.load(path).module()
    assert_equal(loaded(x.cuda()), model(x))


@pytest.fixture
def weak_typing(torch_tensorrt):
    if not capabilities.has("weak_typing") or not hasattr(
        torch_tensorrt.dynamo.CompilationSettings, "use_explicit_typing"
    ):
        pytest.skip("this stack has no weakly typed networks")
    return {"use_explicit_typing": False}


@gpu
@pytest.mark.parametrize("native", [True, False])
def test_an_fp32_accumulator_survives_enabled_fp16(native, weak_typing):
    model, x = Function(lambda x: x.cumsum(0)), torch.ones(5000)  # fp16 stops counting at 2048
    with assuming(cumulative=native and capabilities.has("cumulative")):
        module = compiled(model, x, enabled_precisions={torch.float16}, **weak_typing)
    assert_equal(module(x.cuda()), model(x))


@gpu
def test_a_quantized_model_needs_no_flag(weak_typing):
    model, x = MODELS["quantized"]()
    assert_equal(compiled(model, x, **weak_typing)(x.cuda()), model(x))


def test_the_comparison_with_the_evaluator_finds_one_wrong_integer():
    inputs, eager, result = [BEYOND_FLOAT32], Positions()(BEYOND_FLOAT32), Compiled()
    with enabled():
        result.compile(torch.export.export(Positions(), (BEYOND_FLOAT32,)), inputs, SETTINGS)
    assert not list(disagreements(result, inputs, [eager], [eager], 0.0))
    assert list(disagreements(result, inputs, [eager.index_fill(0, torch.tensor(1), 2**24)], [eager], 0.0))


def test_what_engines_return_is_judged_value_by_value():
    """The verdict for a GPU's outputs needs no GPU: here they are eager's, changed by hand."""
    kernel, x = torch.randn(64, 32).bfloat16() / 9, torch.randn(1024, 32).bfloat16()
    model, result = (
        Function(lambda x: (y := torch.nn.functional.linear(x, kernel), y.argmax(1))),
        Compiled(),
    )
    with enabled():
        result.compile(torch.export.export(model, (x,)), [x], SETTINGS)
    (y, best), result.runs_engines = model(x), True

    def differs(*outputs):
        return judge(result, [x], Call(list(outputs), [x]), Call([y, best], [x])).differences

    rounded = (y.float() * (1 + torch.randn(y.shape) / 256)).bfloat16()
    assert not torch.equal(rounded.argmax(1), best)
    assert not differs(rounded, rounded.argmax(1))
    assert differs(y.index_put((torch.tensor(3), torch.tensor(5)), y[3, 5] + 1), best)
    assert differs(y, best.index_fill(0, torch.tensor(3), y[3].argmin()))
