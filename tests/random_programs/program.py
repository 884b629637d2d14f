"""A program is a few lines of source, the types and shapes of its inputs, and the sizes to call it at."""

import re
from dataclasses import dataclass, replace

import torch

LARGEST = 24
SIZES = ((7, 5), (11, 13), (LARGEST, LARGEST - 1), (4, 8), (2, 3), (1, 6), (9, 1))
"""Of `n` and `m`. The first is the example."""
NAME = r"\b(?:x|y|v\d+)\b"


@dataclass(frozen=True)
class Program:
    seed: int
    group: int
    """The programs of a group have the same inputs, and share a compile."""
    inputs: tuple  # of (name, dtype, shape), where a shape holds numbers, "n" and "m"
    lines: tuple
    sizes: tuple

    @property
    def is_dynamic(self):
        return len(self.sizes) > 1

    @property
    def source(self):
        shape = self.inputs[0][2]
        sizes = [f"{x} = x.shape[{shape.index(x)}]" if x in shape else f"{x} = 3" for x in "nm"]
        body = [*sizes, *self.lines, f"return {self.lines[-1].split()[0]}"]
        return "\n    ".join([f"def program({', '.join(name for name, _, _ in self.inputs)}):", *body])

    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, size):
        """Halves from -4 to 4, or whole numbers from -8 to 8."""
        generator, lengths = torch.Generator().manual_seed(self.group), dict(zip("nm", size, strict=True))
        made = []
        for _, dtype, shape in self.inputs:
            whole = torch.randint(-8, 9, [lengths.get(each, each) for each in shape], generator=generator)
            made.append(
                whole > 0 if dtype == torch.bool else (whole / (1 + dtype.is_floating_point)).to(dtype)
            )
        return tuple(made)

    def dynamic_shapes(self):
        dim = torch.export.Dim.AUTO(max=LARGEST) if self.is_dynamic else torch.export.Dim.STATIC
        return tuple(
            {at: dim for at, x in enumerate(shape) if x in ("n", "m")} for _, _, shape in self.inputs
        )

    def without_dead_code(self):
        lines, read = [], {self.lines[-1].split()[0]}
        for line in reversed(self.lines):
            if line.split()[0] in read:
                lines.insert(0, line)
                read.update(re.findall(NAME, line))
        return replace(self, lines=tuple(lines))

    def __str__(self):
        inputs = "; ".join(f"{name}: {dtype} {list(shape)}" for name, dtype, shape in self.inputs)
        kind = f"Dim.AUTO(max={LARGEST})" if self.is_dynamic else "static"
        return f"# seed {self.seed}; {inputs}; (n, m) = {self.sizes[0]}, {kind}\n{self.source}".replace(
            "'", '"'
        )


def is_exact(value):
    """Whether it holds only small multiples of 1/4 or infinities, so that one more step rounds nothing."""
    if not value.is_floating_point():
        return bool((value.double().abs() < 2**15).all())
    finite = value[~value.isinf()].double()
    return bool(((finite * 4 % 1 == 0) & (finite.abs() <= 1 / torch.finfo(value.dtype).eps / 16)).all())
