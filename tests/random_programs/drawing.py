"""Draws the program of a seed, line by line. A line is kept if eager can run it."""

import random
from dataclasses import replace

import torch

from tests.random_programs import steps
from tests.random_programs.program import SIZES, Program, is_exact

DTYPES = [torch.float32] * 3 + [torch.int64, torch.int32, torch.float16, torch.bfloat16, torch.bool]
SHAPES = [("n", "m"), ("n", "m"), ("n", 4), ("n",), (2, "n", "m"), ("n", "m", 4), (1, 2, "n", "m")]
STATIC_SIZES = [(7, 5), (4, 4), (1, 6), (9, 1), (2, 3)]
MOST_ELEMENTS = 30_000

SIZE = [
    "n",
    "m",
    "2",
    "(n + 1)",
    "(n + m)",
    "(2 * m)",
    "((n + 1) // 2)",
    "(m % 3 + 1)",
    "min(n, 4)",
    "max(n, m)",
]
OFFSET = ["0", "1", "-1", "2", "-2", "9", "-9", "30", "-30", "n", "-m", "(n - m)", "(n // 2)", "(-n // 3)"]
OFFSET += ["(m - 2)", "(n + 3)", "(n % 4)", "(1 - 2 * n)"]
CHOICES = {
    "size": SIZE,
    "offset": OFFSET,
    "small": [1, 2, 3],
    "bit": [0, 1],
    "flag": [False, True],
    "index": [0, -1, 1, -2],
    "number": [0, 1, 2, -3, 0.5, -1.5, 2.0, True],
    "divisor": [2, -2, 4, 0.5, -4.0],
    "infinity": ["-torch.inf", "-torch.inf", "torch.inf"],
    "dtype": DTYPES,
    "arithmetic": "+-*",
    "division": ["//", "%"],
    "comparison": ["<", "<=", "==", "!=", ">", ">="],
    "logic": "&|^",
    "extreme": ["min", "max"],
    "unary": ["abs", "sign", "floor", "ceil", "round", "trunc", "relu", "isinf", "isfinite", "logical_not"],
    "reduction": ["sum", "amax", "amin", "any", "all", "argmax", "argmin"],
    "padding": ["'reflect'", "'replicate'", "'circular'"],
}


class Blanks(dict):
    """Fills a step. `a` is the latest value and `b` any; `offset2` is another draw of `offset`."""

    def __init__(self, rng, values):
        """`values` has each name's tensor at each size."""
        *_, a = values
        super().__init__(a=a, b=rng.choice(list(values)), out=f"v{len(values)}")
        self.rng, self.latest = rng, values[a]

    def __missing__(self, blank):
        self[blank] = self._draw(blank.removesuffix("2"))
        return self[blank]

    def _draw(self, blank):
        rank = max(self.latest[0].ndim, 1)
        match blank:
            case "axis":
                return self.rng.randrange(-rank, rank)
            case "before":
                return ":, " * (self["axis"] % rank)
            case "finite":  # PyTorch leaves open what an infinity is as an integer
                is_finite = all(each.isfinite().all() for each in self.latest)
                return self["a"] if is_finite else f"{self['a']}.clamp(-4, 4)"
            case "positions":
                return "{finite}.long() % {a}.shape[{axis}]".format_map(self)
            case "order":
                return "(torch.arange({size}) * 2 % {a}.shape[{axis}])".format_map(self)
        return self.rng.choice(CHOICES[blank])


def draw(seed):
    """Of each 20 seeds, 12 are static and one group. The others are dynamic and alone, since what export
    assumed for one program would keep the whole group from most sizes."""
    is_static = seed % 20 < 12
    group = seed - seed % 20 if is_static else seed
    rng = random.Random(f"inputs {group}")
    shape = rng.choice(SHAPES)
    inputs = ("x", rng.choice(DTYPES), shape), ("y", rng.choice(DTYPES), shape[rng.randrange(len(shape)) :])
    sizes = (rng.choice(STATIC_SIZES),) if is_static else rng.choice([SIZES, SIZES, SIZES[:4]])
    program, rng = Program(seed, group, inputs, (), sizes), random.Random(seed)
    x, y = zip(*map(program.arguments, program.sizes), strict=True)
    values, length = {"y": y, "x": x}, rng.randint(3, 5)
    while len(program.lines) < length:
        is_last = len(program.lines) == length - 1
        choices = steps.ROUNDING if is_last and rng.random() < 0.2 else steps.EXACT
        blanks = Blanks(rng, values)
        line = ("{out} = " + rng.choice(choices.strip().splitlines())).format_map(blanks)
        longer = replace(program, lines=(*program.lines, line))
        results = eager_results(longer)
        if is_usable(results) and (is_last or all(map(is_exact, results))):
            program, values[blanks["out"]] = longer, results
    return program.without_dead_code()


def eager_results(program):
    """One for each size, or none if eager fails at any."""
    function = program.function()
    try:
        return [function(*program.arguments(size)) for size in program.sizes]
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
        return []


def is_usable(results):
    is_small = all(each.numel() <= MOST_ELEMENTS and each.ndim <= 5 for each in results)
    return bool(results) and is_small and results[0].numel() > 0
