"""The stages of the rules, and the private names of PyTorch and Torch-TensorRT that the lowering reads."""

import pytest
import torch
from torch.utils._sympy import functions

import trtparity
from tests.support import export
from trtparity._host.loading import upstream
from trtparity.lowering import pipeline
from trtparity.lowering.rewriter.driver import apply_rules
from trtparity.registry import Stage, rule

aten = torch.ops.aten


def test_the_pipeline_applies_every_stage_once_and_in_order():
    stages = [each.run.args[0] for each in pipeline.PASSES if getattr(each.run, "func", None) is apply_rules]
    assert [Stage.DECOMPOSITION, *stages] == list(Stage)


def test_a_decomposition_takes_no_condition():
    with pytest.raises(ValueError, match="before there is a node"):
        rule(aten.neg.default, stage=Stage.DECOMPOSITION, when=bool)


def test_pytorch_still_has_the_size_functions_that_are_told_apart_by_name():
    names = [
        *("CeilToInt", "FloatPow", "FloatTrueDiv", "FloorDiv", "FloorToInt", "IntTrueDiv", "Max", "Min"),
        *("Mod", "OpaqueUnaryFn_sqrt", "PowByNatural", "PythonMod", "ToFloat", "TruncToInt"),
    ]
    assert [getattr(functions, name).__name__ for name in names] == names


def test_pytorch_still_has_the_keys_of_meta_that_may_be_absent():
    program = export(lambda x, n: x.sin() * n.item(), (torch.ones(2), torch.tensor(3)))
    assert {"val", "unbacked_bindings"} <= {key for x in program.graph.nodes for key in x.meta}


def test_folded_constants_still_have_the_prefix_that_a_fallback_restores():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return x * self.weight.exp()

    gm = export(Scaled(2, 2), (torch.ones(2),)).module()
    with trtparity.enabled(), trtparity.testing.without_gpu():
        fold = upstream("dynamo.lowering.passes.constant_folding:constant_fold")
        gm = fold(gm, upstream("dynamo._settings:CompilationSettings")())
    assert "_frozen_param0" in [node.target for node in gm.graph.find_nodes(op="get_attr")]
