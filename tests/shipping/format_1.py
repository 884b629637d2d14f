"""The model in `format_1.pt2.xz`. To write that file again, run this script in a checkout of 3c02e6d."""

import lzma
import tempfile
from pathlib import Path

import torch
from torch.export import Dim

import trtparity

STORED = Path(__file__).with_name("format_1.pt2.xz")
ARGS = torch.arange(12.0).view(4, 3), 3
OPTIONS = {
    "dynamic_shapes": ({0: Dim.DYNAMIC(max=12)}, Dim.DYNAMIC),
    "torch_executed_ops": {"torch.ops.aten.sort.default"},
    "sizes": "given",
    "gpu": ["8.6", "8.9", "12.0"],
}


class Model(torch.nn.Module):
    """Two engines around a node in PyTorch, with a written buffer, a dynamic `int` and a branch on a size."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, k):
        ordered = (x * k if x.shape[0] % 2 == 0 else x).sort(0, descending=True)[0]
        return {"y": ordered + self.total.add_(ordered[0])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trtparity.save(Model(), ARGS, path := Path(folder, "model.pt2"), **OPTIONS)
        STORED.write_bytes(lzma.compress(path.read_bytes()))
