"""Tests that must fail on an older stack of the matrix, through no fault of trtparity's."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from torch._export.serde.serialize import SerializeError
from torch._export.verifier import SpecViolationError

from trtparity.testing import ParityError


class Gap(NamedTuple):
    reason: str
    error: type[Exception] | tuple[type[Exception], ...]
    tests: list[str]


_NO_FP4 = "this PyTorch cannot decompose torchao's FP4 tensors"
GAPS = {
    "2.11": [
        Gap(
            "torchao's PT2E quantizers annotate nothing on this PyTorch",
            AssertionError,
            ["test_pt2e_defaults*", "test_torch_compile_of_a_model_that_pt2e_quantized"],
        ),
        Gap(
            _NO_FP4,
            ParityError,
            [
                "test_the_weight_keeps_its_type_and_values?nvfp4*",
                "test_any_rank_and_dynamic_leading_sizes?nvfp4?",
                "test_a_missing_type_gives_way_to_a_wider_one?fp4*",
            ],
        ),
        Gap(_NO_FP4, AssertionError, ["test_the_report_asks_for_prepare?mxfp4?"]),
        Gap(_NO_FP4, SpecViolationError, ["test_the_built_engine_is_narrow?nvfp4*"]),
        Gap(
            "this PyTorch cannot save E8M0",
            (KeyError, SerializeError),
            ["test_prepare_leaves_the_model_alone_and_its_copy_can_be_saved"],
        ),
        # `check` raises a ValueError for a model that eager cannot run.
        Gap("this PyTorch has no row-wise FP8 matmul on the CPU", ValueError, ["test_dynamic_fp8?row?"]),
        Gap(
            "Torch-TensorRT cannot ask for the FP8 attention kernel",
            AssertionError,
            ["test_fp8_attention_gets_its_kernel_only_on_request*"],
        ),
        Gap(
            "Torch-TensorRT does not convert _safe_softmax",
            ParityError,
            ["test_the_repair_mends_it?attention_as_matmuls?"],
        ),
        Gap(
            "this PyTorch runs associative_scan only on a GPU",
            ValueError,
            [
                "test_a_recurrence_is_checked_like_any_node",
                "test_one_engine_takes_every_length",
                "test_the_network_grows_with_the_logarithm_of_the_length",
                "test_other_combines*",
            ],
        ),
        Gap(
            "Torch-TensorRT's runtime module asks for a GPU when it is made",
            RuntimeError,
            ["test_torch_tensorrts_runtime_gets_the_engine_without_a_second_build"],
        ),
        Gap(
            "Torch-TensorRT takes no complex input",
            ParityError,
            ["test_torch_tensorrt_splits_complex_inputs_into_real_scans*"],
        ),
        Gap(
            "torch_tensorrt.compile copies each example, so export merges none",
            AssertionError,
            ["test_examples_that_export_merged?compile?"],
        ),
        Gap(
            "Torch-TensorRT's own exporter takes no buffer",
            AssertionError,
            ["test_its_own_exporter_takes_what_is_no_tensor"],
        ),
        Gap(
            "Torch-TensorRT logs the error, and then fails on a variable that it never set",
            UnboundLocalError,
            ["test_a_bare_engine_drops_no_write"],
        ),
        Gap(
            "stock splits this model, and trtparity does not",
            AssertionError,
            ["test_a_float_model_gets_the_layers_of_stock"],
        ),
        Gap(
            "Torch-TensorRT converts no minimum of sizes",
            AssertionError,
            ["test_it_is_right_at_another_length?diagonal?"],
        ),
        Gap(
            "Torch-TensorRT pads in a node of its own, so the report gives another reason",
            AssertionError,
            ["test_convolution?same-affine*"],
        ),
    ],
}


def gap_of(test_name, torch_version):
    gaps = GAPS.get(".".join(torch_version.split(".")[:2]), [])
    return next((gap for gap in gaps if any(fnmatchcase(test_name, each) for each in gap.tests)), None)
