"""`torch_tensorrt.compile` takes with `Input`s what `check` takes with `Dim`s."""

import pytest
import torch
from torch import randn

from tests.call.plain import Stateful
from tests.call.test_small_sizes import compile_ranged
from trtparity._host.loading import host


def ranged(low, usual, high):
    return host().Input(min_shape=low, opt_shape=usual, max_shape=high)


def test_a_usual_size_of_one_and_two_ranges_on_one_axis(caplog):
    model = Stateful(lambda self, x, y: self.inner(x) * y)
    module, (engine,) = compile_ranged(model, ranged((1, 3), (1, 3), (8, 3)), ranged((1, 3), (1, 3), (6, 3)))
    assert [tuple(each) for each in engine.inputs[0].shape.values()] == [(1, 3), (1, 3), (6, 3)]
    assert "takes axis 0 of x only from 1 to 6, where its Input has 1 to 8" in caplog.text
    for rows in (1, 6):
        torch.testing.assert_close(module(*(args := (randn(rows, 3), randn(rows, 3)))), model(*args))


def test_a_model_that_needs_even_sides():
    def skip_connection(self, x):
        coarse = torch.nn.functional.max_pool2d(x, 2)
        return torch.cat([x, torch.nn.functional.interpolate(coarse, scale_factor=2.0)], 1)

    model = Stateful(skip_connection)
    module, (engine,) = compile_ranged(model, ranged((1, 2, 4, 4), (1, 2, 8, 8), (2, 2, 16, 16)))
    assert tuple(engine.inputs[0].shape["max_shape"]) == (2, 2, 16, 16)
    for x in (randn(1, 2, 4, 16), randn(2, 2, 10, 6)):
        torch.testing.assert_close(module(x), model(x))
    with pytest.raises(ValueError, match="has the shape"):
        module(randn(1, 2, 7, 8))


@pytest.mark.parametrize(
    ("function", "ends"),
    [
        (
            lambda self, past, mask: torch.cat([past, past[:1]]) * mask,
            [[(1,), (1,), (8,)], [(2,), (2,), (9,)]],
        ),
        (lambda self, x: x.reshape(x.shape[0], -1, 16).sum(2), [[(1, 16), (1, 16), (4, 64)]]),
        (lambda self, x, y: torch.cat([x, y]) * 2, [[(0,), (0,), (8,)], [(1,), (4,), (16,)]]),
    ],
    ids=["a mask one longer", "one patch", "an empty cache"],
)
def test_usual_sizes_that_export_would_freeze(function, ends):
    module, _ = compile_ranged(model := Stateful(function), *(ranged(*each) for each in ends))
    for shapes in (each for each in zip(*ends, strict=True) if (0,) not in each):  # a profile starts at 1
        torch.testing.assert_close(module(*(args := list(map(randn, shapes)))), model(*args))
