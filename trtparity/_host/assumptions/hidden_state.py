"""State that `torch.export` does not record: Python attributes, and assignments to `.data`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from trtparity.graph.reach import CONTAINERS, Reach


class Changes:
    """What a trace of the model changes in its Python objects."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sets_data = False
        """Whether a tensor got other memory, by an assignment to its `.data`."""

    @contextmanager
    def noted_in(self, model: torch.nn.Module) -> Iterator[None]:
        """Export swaps the tensors and restores the attributes itself, so this looks inside the call."""
        found = Reach().beyond([model])
        containers = [each for each in found.objects if isinstance(each, CONTAINERS)]
        snapshots: list[dict[Any, Any]] = []

        def take_snapshot(*_: Any) -> None:
            items = {(id(x), key): each for x in containers for key, each in _items(x)}
            items |= {(id(each.owner), each.name): each.get() for each in found.variables}
            snapshots.append({key: (each, _memory(each)) for key, each in items.items()})

        with model.register_forward_pre_hook(take_snapshot), model.register_forward_hook(take_snapshot):
            yield
        for before, after in zip(snapshots[::2], snapshots[1::2], strict=False):
            for key, (value, memory) in after.items():
                old, old_memory = before.get(key, (None, None))
                if value is not old or memory != old_memory:
                    self.names.append(key[1] if isinstance(key[1], str) else "a list")
                    self.sets_data |= value is old


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _memory(value: Any) -> StorageWeakRef | None:
    is_plain = isinstance(value, FakeTensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_plain else None
