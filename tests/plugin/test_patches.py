"""Each step of a wrapper takes effect, and what trtparity reads of other packages' private state is there."""

from pathlib import Path

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher

import trtparity
from tests.call.plain import Stateful
from tests.support import assert_identical, build, layers
from trtparity._host import host_api
from trtparity._host.builder.layers import inputs_of, layer_type, layers_of
from trtparity._host.loading import HostError, attribute_of, host, release, upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity.graph.exporting import assignments
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import size_range


def test_an_fp16_matmul_accumulates_in_fp32():
    x = torch.arange(16.0).view(4, 4).half()
    network = assert_identical(lambda x: x @ x, (x,)).network
    (matmul,) = (each for each in layers_of(network) if layer_type(each) == "MATRIX_MULTIPLY")
    assert [each.dtype.name for each in inputs_of(matmul)] == ["FLOAT", "FLOAT"]


def test_a_quantized_network_expands_no_operand():
    def model(codes, bias):
        return trtparity.dequantize(codes, torch.ones(1, 1)) + bias

    codes = torch.arange(16, dtype=torch.int8).view(4, 4)
    assert layers(assert_identical(model, (codes, torch.arange(4.0))))["SLICE"] == 0


def test_a_name_that_is_gone_raises():
    utils, settings = upstream("dynamo.utils"), upstream("dynamo._settings")
    with pytest.raises(AttributeError, match="gone"), replaced(utils, "gone", None):
        pass
    with pytest.raises(AttributeError, match="another name"), replaced_throughout("torch_tensorrt", id, None):
        pass
    with pytest.raises(HostError, match=r"has no \w+\.gone"):
        attribute_of(settings, "gone", since=release())
    assert attribute_of(settings, "gone", before=release(), otherwise=7) == 7


@pytest.mark.parametrize(
    ("since", "file", "name"),
    [
        ((2, 8), "dynamo/lowering/passes/constant_folding.py", "_frozen_param"),
        ((2, 8), "dynamo/partitioning/_adjacency_partitioner.py", "_run_on_gpu"),
        ((2, 8), "dynamo/_exporter.py", "tensorrt.execute_engine.default"),
        ((2, 12), "dynamo/_compiler.py", 'meta.get("complex_input_names"'),
        ((2, 12), "dynamo/_compiler.py", 'meta.get("complex_output_indices"'),
        ((2, 13), "dynamo/conversion/impl/attention.py", "_fp8_softmax_scale"),
        ((2, 14), "dynamo/_compiler.py", "_copyback_mutation_buffers"),
        ((2, 14), "dynamo/_exporter.py", "_kv_mutation_target"),
        ((2, 14), "dynamo/lowering/_buffer_lifting.py", "lifted_buf_"),
        ((2, 14), "dynamo/runtime/_TorchTensorRTModule.py", "engine._auto_select_profiles = True"),
    ],
)
def test_torch_tensorrt_still_uses_a_name_whose_absence_would_raise_nowhere(since, file, name):
    if release() < since:
        pytest.skip("a later release brought this name")
    assert name in (Path(host().__file__).parent / file).read_text()


def test_only_a_nodes_name_tells_an_assignment_from_a_copy():
    def step(self, x):
        self.a = self.a + x
        return self.b.copy_(x)

    program = torch.export.export(Stateful(step), (torch.ones(3),))
    names = program.graph_signature.inputs_to_buffers
    assert [names[each.args[0].name] for each in assignments(program.graph)] == ["a"]


def test_a_contiguity_test_during_lowering_leaves_a_range_alone():
    ranges = []

    def ask(gm, settings):
        x = value_of(gm.graph.find_nodes(op="placeholder")[0])
        with x.fake_mode, enable_python_dispatcher():
            shorter = x.new_empty(x.shape[0] - 1)
            torch._prims_common.is_contiguous(shorter)
            shorter.cos()
        ranges.append(size_range(x.shape[0]))
        return gm

    shapes = ({0: torch.export.Dim("n", min=2, max=9)},)
    with host_api.lowering_with(ask):
        build(lambda x: x.sin(), (torch.ones(4),), dynamic_shapes=shapes)
    assert ranges == [(2, 9)]
