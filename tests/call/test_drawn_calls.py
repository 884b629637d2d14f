"""Drawn signatures and state. Values are small whole numbers, so every result is exact."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from tests.call.plain import ENTRY_POINTS, Stateful, assert_called_alike, compiled

ARGUMENTS = {
    "plain": lambda: torch.randint(-3, 4, (3,)).float(),
    "strided": lambda: torch.randint(-3, 4, (3, 2)).float()[:, 1],
    "int": lambda: 2,
    "float": lambda: 0.5,
    "bool": lambda: True,
    "none": lambda: None,
    "text": lambda: "text",
}
# Each takes two tensors and a number, and gives a value that later steps may use.
STEPS = {
    "sum": lambda a, b, k: a + b * k,
    "add": lambda a, b, k: a.add_(b * k),
    "copy": lambda a, b, k: a.copy_(b),
    "fill": lambda a, b, k: a.fill_(k) + b,
    "write to a view": lambda a, b, k: a[1:].sub_(b[:2].clone()).sum() + a,
    "clone": lambda a, b, k: a.clone(),
    "constant": lambda a, b, k: torch.ones(3),
    "scan": lambda a, b, k: a.cumsum(0),
}
SETTINGS = [{}, {"torch_executed_ops": {"torch.ops.aten.add.Tensor"}}, {"use_fast_partitioner": False}]
places = st.integers(0, 99)


def nested(leaves):
    def containers(inner):
        items = st.lists(inner, min_size=1, max_size=3)
        return items | items.map(tuple) | st.dictionaries(st.sampled_from("pqr"), inner, min_size=1)

    return st.recursive(leaves, containers, max_leaves=4)


@pytest.mark.sweep
@pytest.mark.parametrize("entry", ENTRY_POINTS)
@given(
    kinds=st.tuples(*[nested(st.sampled_from(["plain", "strided"]) | st.sampled_from(list(ARGUMENTS)))] * 2),
    steps=st.lists(st.tuples(st.sampled_from(list(STEPS)), places, places, places), min_size=2, max_size=6),
    results=nested(places | places | st.sampled_from([None, 1.5, True])),
    by_keyword=st.booleans(),
    partitioning=st.sampled_from(SETTINGS),
)
def test_three_calls_are_eagers(entry, kinds, steps, results, by_keyword, partitioning):
    def step(self, x, first, second):
        given = pytree.tree_leaves((first, second))
        numbers = [3, *(each for each in given if isinstance(each, int | float))]
        tensors = [x, self.a, self.b, self.inner[0].bias, *filter(torch.is_tensor, given)]
        for name, a, b, k in steps:
            operands = tensors[a % len(tensors)], tensors[b % len(tensors)], numbers[k % len(numbers)]
            tensors.append(STEPS[name](*operands))
        return pytree.tree_map(lambda at: tensors[~at % len(tensors)] if type(at) is int else at, results)

    first, second = pytree.tree_map(lambda kind: ARGUMENTS[kind](), kinds)
    args, kwargs = ((first,), {"second": second}) if by_keyword else ((first, second), {})
    args, model = (ARGUMENTS["plain"](), *args), Stateful(step)
    assert_called_alike(compiled(model, args, kwargs, entry, **partitioning), model, args, kwargs)


@pytest.fixture(scope="module")
def writing_the_first():
    model = Stateful(lambda self, x, y: x.add_(1).sum() + y)
    return model, compiled(model, (torch.zeros(2, 2), torch.ones(2, 2)))


views = st.tuples(st.sampled_from([(2, 1), (1, 2), (4, 2), (1, 4), (6, 1)]), st.integers(0, 6))


@settings(max_examples=100)
@given(first=views, second=views)
def test_views_of_one_tensor_are_refused_exactly_where_they_overlap(writing_the_first, first, second):
    model, module = writing_the_first
    ours, eagers = (torch.arange(16.0) for _ in range(2))
    x, y = (ours.as_strided((2, 2), *each) for each in (first, second))
    if set(x.flatten().tolist()) & set(y.flatten().tolist()):
        with pytest.raises(ValueError, match="writes to x, which shares memory with y"):
            module(x, y)
    else:
        assert module(x, y).equal(model(*(eagers.as_strided((2, 2), *each) for each in (first, second))))
    assert ours.equal(eagers)
