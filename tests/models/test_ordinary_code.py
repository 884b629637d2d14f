"""Everyday code that Torch-TensorRT gets wrong. A plain compile gives eager's values, in one engine."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.call.plain import assert_same, compiled
from tests.support import Function, build

AUTO = Dim.AUTO


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape) % 7 - 3


def assert_like_eager(model, args, dynamic_shapes=None, *others, tolerance=0.0):
    module, _ = build(model, args, dynamic_shapes=dynamic_shapes)
    for each in (args, *others):
        torch.testing.assert_close(list(module(*each)), list(model(*each)), rtol=tolerance, atol=0)


def test_an_axis_is_expanded_to_the_size_that_it_has():
    def model(pos, x):
        rows = x.shape[0] // 2
        return (
            pos.expand(2, rows, 4) + 1,
            pos[0].broadcast_to(x.shape[0], rows, 4) + 1,
            pos.repeat(rows, 1, 1),
            torch.where(x.view(2, rows, 1) > 0, pos, x.view(2, rows, 1)),
            x[::8].expand(5) + 1,
        )

    assert_like_eager(model, (counting(1, 3, 4), counting(6)), (None, {0: AUTO}))


def test_output_padding_on_dynamic_sizes():
    weight, bias = counting(2, 2, 3, 3), torch.tensor([1.0, -2.0])
    line, cube = counting(2, 1, 2), counting(2, 1, 2, 2, 2)

    def model(x):
        return (
            functional.conv_transpose2d(x, weight, bias, 2, 0, 1),
            functional.conv_transpose2d(x, weight, None, (3, 1), (1, 0), 2, 2, (1, 3)),
            functional.conv_transpose1d(x[:, :, 0], line, bias, 3, 0, 2, 2),
            functional.conv_transpose3d(x[:, :, None], cube, None, 2, 0, (1, 0, 1)),
        )

    assert_like_eager(model, (counting(1, 2, 4, 4),), ({2: AUTO, 3: AUTO},), (counting(1, 2, 3, 6),))


def test_products_of_sizes_do_not_wrap():
    def model(x):
        n = x.shape[0]
        first = x[:1].long()
        return (
            x.sum() / (n * n),
            torch.arange(0, n * 40000, 40000),
            first + n**3,
            first - n * 2**33,
            x.half() * (n * n) > 1,
            x.new_full((2,), n * n, dtype=torch.int64),
            first + (n * n + 5) % 1009,
            torch.arange((n * n) // (n + 1)),
        )

    assert_like_eager(model, (torch.ones(8),), ({0: Dim.DYNAMIC(min=4, max=80000)},), (torch.ones(70001),))


def test_a_computed_integer_enters_an_engine_at_both_ends_of_its_range():
    def model(x):
        return x * round(x.shape[0] / 2), x * round(3 - x.shape[0] / 1.5)

    module = compiled(Function(model), (torch.ones(4),), dynamic_shapes=({0: Dim("n", min=1, max=8)},))
    for size in (1, 8):
        assert_same(module(torch.ones(size)), model(torch.ones(size)))


@pytest.mark.parametrize("dynamic_shapes", [None, ({0: AUTO},)], ids=["static", "dynamic"])
def test_offsets_past_the_end_of_an_axis(dynamic_shapes):
    def model(x):
        rolled = x.roll(-11, 0), x.roll(-43), x.roll(19, 0), x.roll((-4, -3), (1, -1))
        rolled += (x.roll(x.shape[0] + 3, 0),)
        sliced = x[-15::2], x[:, -7:9:2], x[-15:-2], torch.cat([x, x[:-15], x[15:]]), x[:, 3:1].sum(1)
        return [each + 1 for each in (*rolled, *sliced, x.slice_scatter(x[::2] * 2, 0, -15, 99, 2))]

    others = [(counting(5, 5),)] if dynamic_shapes else []
    assert_like_eager(model, (torch.arange(40.0).reshape(8, 5),), dynamic_shapes, *others)


@pytest.mark.parametrize("dynamic_shapes", [None, (None, {0: AUTO})], ids=["static", "dynamic"])
def test_more_writes_than_an_axis_has_places(dynamic_shapes):
    def model(x, ids):
        return (
            x.scatter(-1, ids.expand(2, -1), 1.5),
            x.index_fill(1, ids, -3),
            (ids > 0).scatter(0, ids % 2, 0.5),
            (x > 0).sign().index_fill(0, ids % 2, True),
        )

    x, ids = counting(2, 4), torch.tensor([0, 2, 2, 0, 2, 0])
    others = [(x, ids[:2]), (x, ids.repeat(2) + 1)] if dynamic_shapes else []
    assert_like_eager(model, (x, ids), dynamic_shapes, *others)


def test_a_convolution_after_a_pad_to_whole_blocks():
    weight = counting(2, 2, 3, 3)

    def model(x):
        return [functional.conv2d(functional.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)), weight)]

    assert_like_eager(model, (counting(1, 2, 5, 6),), ({2: AUTO, 3: AUTO},), (counting(1, 2, 8, 11),))


def test_a_rewritten_convolution_keeps_its_whole_range_of_batches():
    def model(x):
        codes = torch.fake_quantize_per_tensor_affine(x, 0.5, -1, -128, 127)
        return (functional.conv1d(codes.flatten(0, 1)[:, None], torch.ones(2, 1, 3), None, 1, 2),)

    assert_like_eager(model, (counting(2, 7, 5),), ({1: AUTO(max=64), 2: AUTO},), (counting(2, 40, 5),))


def test_a_size_that_is_one_only_at_the_example():
    def model(x):
        n, m = x.shape
        return [x.sum() + torch.arange(m, n % 4, -2)]

    others = [(counting(*shape),) for shape in ((9, 3), (12, 9))]
    assert_like_eager(model, (counting(7, 5),), ({0: AUTO, 1: AUTO},), *others)


def test_a_negated_size_as_a_bound_past_the_start():
    def model(window, x):
        n = x.shape[0]
        return window[-n:] + 1, window[:-n].sum() + x, x[-(n // 2) :] + 1

    others = [(counting(4), counting(n)) for n in (6, 7, 9)]
    assert_like_eager(model, (counting(4), counting(5)), (None, {0: AUTO}), *others)


def test_a_network_that_is_refused_only_as_a_whole_loses_its_last_node(caplog):
    model = Function(lambda x: torch.bucketize(x @ x.mT, torch.tensor([-2.0, 0.0, 3.0])))
    shapes = ({0: Dim("n", max=24), 1: Dim("m", max=24)},)
    module = compiled(model, (counting(7, 5, 4),), dynamic_shapes=shapes)
    assert_same(module(counting(3, 6, 4)), model(counting(3, 6, 4)))
    assert "1 node(s) failed in TensorRT" in caplog.text


def test_the_whole_slice_of_a_written_tensor_is_returned():
    def model(x):
        shifted = x.clone()
        shifted[1:] = x[:-1]
        return shifted[:], shifted[...].transpose(0, 1)

    assert_like_eager(model, (counting(3, 2),))


def test_uint8_is_resized_with_eagers_rounding():
    def model(x):
        return (
            functional.interpolate(x, (7, 4), mode="bilinear"),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear"),
            functional.interpolate(x, (5, 13), mode="bicubic", align_corners=True),
            functional.interpolate(x, (2, 4), mode="bilinear", antialias=True),
        )

    pixels = torch.randint(256, (1, 3, 5, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_like_eager(model, (pixels,))


def test_a_beta_of_zero_ignores_the_addend_and_empty_strided_keeps_its_dtype():
    def model(x, a):
        return (
            torch.addmm(x, a, a, beta=0),
            torch.addmm(x.half(), a.half(), a.half(), beta=0, alpha=0.5),
            torch.baddbmm(x, a[None], a[None], beta=0),
            torch.addbmm(x, a[None], a[None], beta=0),
            torch.addmv(x, a, a[0], beta=0),
            torch.addr(x, a[0], a[1], beta=0),
            torch.empty_strided((2, 2), (1, 3), dtype=torch.int64).copy_(a) + 2**40,
        )

    assert_like_eager(model, (torch.tensor([torch.inf, -torch.inf]), counting(2, 2)))


def test_instance_norm_with_dynamic_channels():
    def model(x):
        return [functional.instance_norm(x, weight=x[0, :, 0], bias=x[0, :, 1] + 20)]

    assert_like_eager(model, (counting(2, 3, 4),), ({1: AUTO},), (counting(2, 5, 4),), tolerance=1e-6)


def test_arguments_named_like_an_engines_outputs():
    def model(output1, output0):
        return output0 + output1, output0 - output1

    assert_like_eager(model, (counting(3), torch.ones(3)))


def test_a_write_by_a_list_of_indices_converts_under_torch_compile(caplog):
    def model(boxes):
        moved = boxes * 2
        moved[:, [0, 2]] -= 1
        return moved

    x = counting(3, 4)
    assert_same(compiled(Function(model), (x,), entry="torch.compile")(x), model(x))
    assert not [each for each in caplog.records if each.name == "trtparity"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_infinite_mask_is_resized_under_torch_compile(dynamic):
    def model(x):
        return torch.nn.functional.interpolate(x, size=(2 * x.shape[2], 7), mode="bilinear")

    module = compiled(Function(model), (), entry="torch.compile", dynamic_shapes=dynamic)
    for rows in (5, 6):
        x = counting(1, 2, rows, 6)
        x[..., 2, 2:4] = -torch.inf
        torch.testing.assert_close(module(x), model(x))


def test_results_at_a_graph_break_have_eagers_strides():
    def model(x):
        y, z = x + 1, (x * 2).contiguous().mT
        torch._dynamo.graph_break()
        y.permute(0, 2, 3, 1).reshape(-1).add_(1)
        return y, y.permute(0, 2, 3, 1).view(-1) * 2, z.mT.view(-1) + 1

    x = counting(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    got, wanted = compiled(Function(model), (x,), entry="torch.compile")(x), model(x)
    assert_same(got, wanted)
    assert [each.stride() for each in got] == [each.stride() for each in wanted]
