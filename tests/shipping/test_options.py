"""Profiles, output names, several targets, and the bindings of a cache."""

import pytest
import torch
from torch.export import Dim

import trtparity
from benchmarks import caches
from trtparity._host import releases
from trtparity.testing import assert_parity

X, Y = torch.randn(4, 3), torch.randn(5, 3)
ROWS = Dim("rows", min=3, max=9)
SHAPES = ({0: ROWS}, {0: ROWS + 1})


def joined(x, y):
    return torch.cat([y, x]).cumsum(0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"profiles": [{"x": ((3, 3), (4, 3), (10, 3))}]}, r"gives x the shape \(10, 3\), .* for 3 to 9"),
        ({"profiles": [{"x": ((0, 3), (4, 3), (9, 3))}]}, r"gives x the shape \(0, 3\), .* start at 1"),
        ({"profiles": [{"y": ((1, 3), (5, 3), (6, 3))}]}, r"gives y the shape \(1, 3\), .* for 4 to 10"),
        ({"profiles": [{"y": ((3, 3), (5, 3), (6, 3))}]}, r"gives y the shape \(3, 3\), .* for 4 to 10"),
        ({"profiles": [{"x": ((4, 3), (4, 3), (4, 4))}]}, "gives x .* axis 1 was exported as static"),
        ({"profiles": [{"x": [(4, 3)] * 3, "y": [(4, 3)] * 3}]}, "gives y .* follows from other sizes"),
        ({"profiles": [{"x": ((5, 3), (4, 3), (6, 3))}]}, "gives x .* must rise"),
        ({"profiles": [{"x": ((4, 3), (6, 3))}]}, "gives x .* smallest, usual and largest"),
        ({"profiles": [{"z": [(4, 3)] * 3}]}, "names 'z', but the program's inputs are x, y"),
        ({"profiles": {"x": [(4, 3)] * 3}}, "pass a list of dicts"),
        ({"profiles": [{"x": [(6, 3)] * 3}]}, "in none of the profiles"),
        ({"output_names": ["a", "b"]}, "a list of 1"),
        ({"output_names": "a"}, "a list of 1"),
        ({"output_names": ["x"]}, "also an input's"),
        ({"gpu": ["8.6", "6.1"]}, "no target '6.1'"),
        ({"gpu": []}, "gpu is empty"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        trtparity.build(joined, (X, Y), dynamic_shapes=SHAPES, **options)


def test_a_profile_or_an_input_between_the_steps_of_a_derived_size():
    shapes, profiles = ({0: 2 * Dim("half", max=8)},), [{"input": ((4, 3), (5, 3), (8, 3))}]
    with pytest.raises(ValueError, match=r"the shape \(5, 3\), .* for 2, 4 and so on"):
        trtparity.build(torch.nn.ReLU(), (X,), dynamic_shapes=shapes, profiles=profiles)
    with pytest.raises(ValueError, match=r"a size of 5 must be 2\*"):
        trtparity.build(torch.nn.ReLU(), (X,), dynamic_shapes=shapes, more_inputs=[(Y,)])


def test_a_profile_reaches_the_sizes_that_follow_from_it(tmp_path):
    profiles = [{"y": ((5, 3), (6, 3), (8, 3))}]
    report = trtparity.save(joined, (X, Y), tmp_path / "model.plan", dynamic_shapes=SHAPES, profiles=profiles)
    inputs = [(each.name, each.smallest, each.largest) for each in report.bindings[:2]]
    assert inputs == [("x", [4, 3], [7, 3]), ("y", [5, 3], [8, 3])]
    assert [run.input_shapes[1][0] for run in report.runs] == [5, 6, 8]
    assert (tmp_path / "model.plan").stat().st_size == report.engine_bytes
    assert trtparity.Report.from_json(report.to_json()) == report


def test_several_targets_get_the_types_that_all_have():
    def model(x):
        return trtparity.quantize(x, torch.ones(1, 1), format="fp8")

    outcomes = [
        {node.outcome for node in assert_parity(model, (X,), gpu=gpus).nodes}
        for gpus in (["8.9", "12.0"], ["12.0", "8.6"])
    ]
    assert outcomes == [{"native"}, {"emulated"}]


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
@pytest.mark.parametrize(
    ("buffers", "names"), [((), ["past_0", "past_1"]), ((1, 1, 8, 64), ["buf_keys", "buf_values"])]
)
def test_a_bare_engine_takes_its_cache_as_aliased_bindings(buffers, names, tmp_path):
    args, _ = caches.one_token(layer := caches.Layer(256, buffers=buffers), 1, 8)
    report = trtparity.save(layer, args, tmp_path / "model.engine", output_names=["hidden"])
    updated = [f"updated_{name}" for name in names]
    assert [each.name for each in report.bindings] == ["x", "position", "mask", *names, "hidden", *updated]
    assert [each.alias for each in report.bindings] == ["", "", "", *updated, "", *names]


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
def test_the_position_beside_a_cache_is_handed_back(tmp_path):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(1, 1, 8, 4))
            self.register_buffer("position", torch.tensor([2]))

        def forward(self, new):
            return self.cache.index_copy_(2, self.position.add_(1), new).sum(2)

    report = trtparity.save(Counting(), (torch.ones(1, 1, 1, 4),), tmp_path / "model.engine")
    assert {"buf_position", "updated_buf_position"} <= {
        each.name for each in report.bindings if not each.alias
    }
    assert "position must start from the model's" in report.notes[-1]
