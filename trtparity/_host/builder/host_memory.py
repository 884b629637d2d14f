"""The builder's need for host memory: it holds one more copy of an engine's weights until it ends."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from trtparity.graph.memory import release_freed_memory

LARGE = 2**28
"""Bytes of weights below which memory is no concern."""
ROOT = Path("/")
WAY_OUT = (
    "use a machine with more memory, quantize the weights to INT4 or INT8, delete other copies of the model "
    "first, or build it in parts"
)


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """Tensors that start at one address, as tied weights do, count once."""
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def least_bytes_in_an_engine(weights: Iterable[torch.Tensor]) -> int:
    """An estimate from the model alone. A library's own kind of tensor is taken for 4-bit codes."""
    plain, codes = [], 0
    for each in {id(each): each for each in weights if not is_lazy(each)}.values():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided:
            plain.append(each)
        else:
            codes += each.numel()
    return bytes_of(plain) + codes // 2


def shortage(weight_bytes: int) -> str | None:
    """Why an engine with these weights cannot be built. None if it may be, or if the system does not say.

    Other processes and the pages of mapped files do not count, since that memory may come free.
    """
    if weight_bytes < LARGE:
        return None
    release_freed_memory()
    try:
        machine, process = _fields("proc/meminfo"), _fields("proc/self/status")
        limit = min([machine["MemTotal"], *_cgroup_limits()]) + machine["SwapTotal"]
        held = process["RssAnon"] + process["VmSwap"]
    except (OSError, KeyError):
        return None
    if held + weight_bytes <= limit:
        return None
    return (
        f"TensorRT's builder needs {_gigabytes(weight_bytes)} for its copy of the weights, and this process "
        f"already holds {_gigabytes(held)} of the {_gigabytes(limit)} that it may have"
    )


def require_room(weight_bytes: int) -> None:
    """Otherwise the system would end the process without a word, minutes later."""
    if reason := shortage(weight_bytes):
        raise MemoryError(f"{reason}; {WAY_OUT}")


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def _fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in (ROOT / path).read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[2:] == ["kB"]}


def _cgroup_limits() -> Iterator[float]:
    """Of this process's control group and of those above it, in either version of cgroups."""
    for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):  # in a container, only the last of them exists
            if (file := ROOT / "sys/fs/cgroup" / mount / folder / name).exists():
                text = file.read_text().strip()
                yield int(text) if text.isdigit() else math.inf
