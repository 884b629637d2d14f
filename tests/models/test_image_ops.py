"""Ops of vision models that Torch-TensorRT has no converter for, or rounds otherwise than eager."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.models.comparing import assert_one_engine
from tests.support import export, layers
from trtparity._host.engines import compiling
from trtparity.testing import without_gpu

BATCH = {0: Dim("batch", min=1, max=4)}
IMAGES = BATCH | {2: Dim("height", min=4, max=64), 3: Dim("width", min=4, max=64)}


def images(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing(mode):
    def model(x):
        sizes = [{"size": (5, 40)}, {"size": (23, 1)}, {"scale_factor": (0.37, 1.01)}]
        sizes += [{"size": size, "align_corners": True} for size in ((7, 50), (1, 17))]
        return [functional.interpolate(x, mode=mode, antialias=True, **each) for each in sizes]

    spoilt = torch.randn(2, 2, 23, 17)
    spoilt[0, 0, 3, 4], spoilt[1, 1, 20, 9] = math.nan, math.inf
    assert_one_engine(model, *images((2, 2, 23, 17)), (spoilt,))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_images_of_any_size_are_resized_to_one(mode):
    def model(x):
        return functional.interpolate(x, (8, 12), mode=mode, antialias=True)

    calls = images((2, 3, 20, 30), (1, 3, 64, 4), (4, 3, 8, 63))
    assert_one_engine(model, *calls, dynamic_shapes=(IMAGES,))


def test_antialiasing_asks_for_the_largest_size():
    def model(x):
        return functional.interpolate(x * 2, (8, 12), mode="bilinear", antialias=True)

    (args,), shapes = images((2, 3, 20, 30)), ({2: Dim.DYNAMIC},)
    report = trtparity.check(model, args, dynamic_shapes=shapes, min_block_size=1)
    assert report.ok
    assert "a max" in next(each.reason for each in report.nodes if each.outcome == "refused")


def test_nearest_resizing_reads_eagers_rows():
    def model(x):
        return functional.interpolate(x, 224), functional.interpolate(x, scale_factor=1.5)

    calls = images(*((1, 1, size) for size in (480, 300, 720, 14, 224)))
    assert_one_engine(model, *calls, dynamic_shapes=({2: Dim.DYNAMIC(max=1024)},), exact=True)
    assert_one_engine(model, calls[0], exact=True)


def test_nearest_exact_resizing_reads_eagers_rows():
    def model(x):
        options = {"scale_factor": 1.1}, {"scale_factor": 0.75}, {"size": (14, 46)}
        return [functional.interpolate(x, mode="nearest-exact", **each) for each in options]

    calls = images((2, 1, 10, 13), (1, 1, 63, 41), (1, 1, 30, 60))
    with trtparity.enabled(), without_gpu():
        module = compiling.compile_program(
            export(model, calls[0], (IMAGES,)), calls[0], {"min_block_size": 1}
        )
    for args in calls:
        torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=0)


def test_a_cubic_filter_shifts_an_axis_that_keeps_its_size():
    def model(x):
        return functional.interpolate(x, scale_factor=1.05, mode="bicubic")

    assert_one_engine(model, *images((1, 2, 10, 30)), tolerance=1e-4)


def test_an_axis_that_keeps_or_doubles_its_size_under_another_factor():
    def model(x):
        inputs = {"nearest": (x[0], x, x[None]), "bilinear": (x,)}
        return [
            functional.interpolate(each, scale_factor=factor, mode=mode)
            for mode, ranks in inputs.items()
            for each in ranks
            for factor in (1.125, 2.125)
        ]

    calls = [(torch.randn(1, 2, 3, width),) for width in (6, 2, 7, 8, 20)]
    assert_one_engine(model, *calls, tolerance=1e-5, dynamic_shapes=({3: Dim.AUTO},))


def test_the_usual_resizing_keeps_its_layer():
    def model(x):
        return [functional.interpolate(x, scale_factor=each) for each in (2, 3, 0.5)]

    partition = assert_one_engine(model, *images((1, 1, 12)), dynamic_shapes=({2: Dim.DYNAMIC},), exact=True)
    assert layers(partition)["RESIZE"] == 3


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 1.4), ("bilinear", 0.7), ("bicubic", 0.7)])
def test_a_scale_factor_gives_eagers_size(mode, factor):
    def model(x):
        return functional.interpolate(x.relu(), scale_factor=factor, mode=mode)

    calls = images((1, 1, 64, 8), (1, 1, 90, 8))
    assert_one_engine(model, calls[1], tolerance=1e-4)
    shapes = ({2: Dim.DYNAMIC(max=100)},)
    report = trtparity.check(model, calls[0], dynamic_shapes=shapes, more_inputs=calls[1:], min_block_size=1)
    assert report.ok, str(report)
    assert "float64 rounds" in next(each.reason for each in report.nodes if each.outcome == "refused")


def test_a_detector_that_finds_nothing():
    ops = pytest.importorskip("torchvision.ops")

    def model(boxes, scores):
        kept = ops.nms(boxes[scores > 0.5], scores[scores > 0.5], 0.5)[:10]
        return boxes[kept] * 2

    corners, scores = torch.rand(20, 2) * 10, torch.rand(20)
    boxes = torch.cat([corners, corners + 3], 1)
    with trtparity.enabled(), without_gpu():
        module = compiling.compile_program(
            export(model, (boxes, scores)), [boxes, scores], {"min_block_size": 1}
        )
    for each in (scores, scores * 0):
        torch.testing.assert_close(module(boxes, each), model(boxes, each))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_folding_windows(dtype):
    windows = [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": (3, 2), "stride": (2, 3), "dilation": (2, 1), "padding": (0, 2)},
    ]

    def model(x):
        folded = [functional.fold(functional.unfold(x, **each), x.shape[2:], **each) for each in windows]
        return *folded, functional.fold(x[0, :, 0].T[:6], (1, 10), (1, 6), stride=4)

    calls = [(x.mul(8).round().to(dtype),) for (x,) in images((2, 2, 9, 8), (3, 2, 9, 8))]
    calls[1][0][0, 0, 0, 0] = math.nan
    assert_one_engine(model, *calls, dynamic_shapes=(BATCH,), exact=True)


def test_overlap_add_of_any_length():
    def model(frames):
        return functional.fold(frames, (1, 4 * frames.shape[2] + 12), (1, 16), stride=(1, 4))

    calls = images((2, 16, 5), (2, 16, 2), (2, 16, 31))
    assert_one_engine(model, *calls, dynamic_shapes=({2: Dim("frames", min=2, max=32)},))


def test_unpooling_shuffling_and_affine_grids():
    def model(x):
        cube = x[:, None]
        return (
            functional.max_unpool2d(*functional.max_pool2d(x, 3, 2, return_indices=True), 3, 2),
            functional.max_unpool3d(
                *functional.max_pool3d(cube, 2, return_indices=True), 2, output_size=(6, 7, 5)
            ),
            functional.channel_shuffle(x, 2),
            *(functional.affine_grid(x[:, 0, :2, :3], x.shape, each) for each in (False, True)),
            functional.affine_grid(x[:, 0, :3, :4], cube.shape, False),
        )

    assert_one_engine(model, *images((2, 6, 7, 5), (3, 6, 7, 5)), dynamic_shapes=(BATCH,))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_medians_with_ties_and_nans(dtype):
    def model(x):
        return x.median(1), x.median(0, keepdim=True), x[0].median(-1), x[0, 0].median(0)

    calls = [(torch.randint(4, (rows, 6)).to(dtype),) for rows in (3, 4, 2)]
    if dtype.is_floating_point:
        calls[1][0][1:, 2::2] = math.nan
    assert_one_engine(model, *calls, dynamic_shapes=(BATCH,), exact=True)
