"""Writes docs/appendix/conformance.md from the results of a sweep and from the witnesses."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

from docs.support_table import table
from tests.conformance import witnesses
from tests.conformance.cases import LEFT_OUT, RARE, VARIANTS
from tests.conformance.judging import FAULTS, NOT_COUNTED, RIGHT
from trtparity import plugin, registry
from trtparity._host.releases import versions

PAGE = Path(__file__).parents[2] / "docs/appendix/conformance.md"
HEADLINE = ("float32", "int64", "int64 past 2**24", "int64 past 2**53")

TEMPLATE = """\
# Conformance

`make conformance` writes this page. It compiles PyTorch's own OpInfo samples with `min_block_size=1`
through the real builder, and compares what the CPU evaluator makes of each network with eager. Measured on
{versions}.

{counts}

A case is **one engine** if all its nodes convert. **In part** and **in PyTorch** are right too, and each
node that stays there has a row in [the table of known refusals](../../tests/conformance/refusals.py).
**Crashes** counts an exception in the compile or the run, and **aborts** the end of the process.
The two totals differ since each side leaves out the cases that it folds to a constant.

## The cases

{by_variant}

- The samples are a seeded draw, not all of OpInfo's: for each of {ops} ops, {floats} in float32 and one in
  each other row that eager takes. The first draw is no empty or 0-d tensor, where there is a choice.
- Ops in {rare} get one float32, one tiny and one int64 sample.
  `ARGS="--times 4"` draws four times as many samples,
  and gives those ops every row; `ARGS="--seed 1"` draws others.
- Not counted: {unexported} cases that do not export, and {constant} that fold to a constant, which is
  right. Not drawn: ops that are random, uninitialised, sparse or without a CPU kernel ({left_out} prefixes
  in `tests/conformance/cases.py`).
- A dynamic case has a dynamic first axis, and also runs with one more row if the exported program takes
  that.
- Integers, dtypes and shapes must equal eager's. Floats may differ by 1e-4, or by eight steps of fp16 or
  bf16, relative to each value and with no absolute floor. An op that sums gets as much of
  the median too. A float may match eager in float64 instead, and one of mixed types may be as close to
  float32 as eager is. A result that is right only by the evaluator's
  [own choices](../extending.md#the-cpu-evaluator), such as the order of ties in an unstable sort,
  counts as right.
- The tiny, large and huge rows are OpInfo's values times 2**-30 (2**-12 in float16), 8 and 2**30.
- To save time, the static cases of an op share one program unless that crashes.

{repairs}"""

REPAIRS = """\
## Repaired faults

Each input fails on stock, or stays in PyTorch there, and a test holds it. A `*` marks a dynamic first axis.
Names in capitals are small constants of [the tests](../../tests/conformance/witnesses.py).

{table}

[Patches](../architecture.md#patches-of-torch-tensorrt) mend what no single node shows: `call_function`,
`decomposition_table`, `complex_numbers` and `convert_module`.
Their inputs are in `tests/conformance/test_kinds.py` and `tests/plugin/test_fallback.py`.

## Known limits

- Scatters that accumulate, searches and integer matrix products compare or multiply all pairs. Large ones
  are refused.
"""


def _counted(rows):
    return [row for row in rows if row["outcome"] not in NOT_COUNTED]


def _share(rows):
    return f"{sum(row['outcome'] == 'one engine' for row in rows) / max(len(rows), 1):.1%}"


def counts(ours, stock):
    sides = [_counted(each) for each in (stock, ours)]
    tallies = [Counter(row["outcome"] for row in side) for side in sides]
    rows = [["Cases", *(str(len(side)) for side in sides)]]
    rows += [
        [each.replace(each[0], each[0].upper(), 1), *(str(tally[each]) for tally in tallies)]
        for each in RIGHT + FAULTS
    ]
    shares = (_share([row for row in side if row["variant"] in HEADLINE]) for side in sides)
    return table(["", "Stock", "trtparity"], [*rows, ["One engine, of the float32 and int64 cases", *shares]])


def _by_variant(ours, stock):
    def cells(rows, variant):
        rows = [row for row in _counted(rows) if row["variant"] == variant]
        return [str(len(rows)), str(sum(row["outcome"] in FAULTS for row in rows)), _share(rows)]

    header = [
        "Inputs",
        "Cases",
        "Faults on stock",
        "One engine on stock",
        "Faults with trtparity",
        "One engine with trtparity",
    ]
    return table(header, ([f"`{each}`", *cells(stock, each), *cells(ours, each)[1:]] for each in VARIANTS))


def _with_source(module):
    source = ast.parse(inspect.getsource(module))
    (calls,) = (each.value for each in source.body if ast.unparse(each).startswith("WITNESSES ="))
    return zip(module.WITNESSES, module.WITNESSES.values(), calls.values, strict=True)


def repairs():
    plugin.load_extensions()
    functions = {each.function.__name__: each.function for each in registry.rules_at(registry.Stage.REPAIR)}
    rows = []
    for name, witness, call in _with_source(witnesses):
        x = witness.input
        values = f"`{x.tolist()}`" if x.numel() <= 16 else f"of shape {tuple(x.shape)}"
        shown = f"`{ast.unparse(call.args[0].body)}` on {str(x.dtype)[6:]} {values}"
        if witness.dynamic:
            shown += " *"
        rows.append([f"`{name}`", _fault(functions[name]), shown.replace("|", r"\|")])
    return REPAIRS.format(table=table(["Repair", "Fault", "Smallest input `x`"], rows))


def _fault(function):
    """A repair that only refuses says it in its reason."""
    if words := inspect.getdoc(function):
        return words
    words = re.search(r'Refusal\(\s*"([^;"]*)', inspect.getsource(function))[1]
    return f"{words[0].upper()}{words[1:]}."


def page(ours, stock):
    outcomes = Counter(row["outcome"] for row in ours)
    return TEMPLATE.format(
        versions=", ".join(f"{name} {version}" for name, version in versions().items()),
        counts=counts(ours, stock),
        by_variant=_by_variant(ours, stock),
        ops=len({row["op"] for row in ours}),
        floats=VARIANTS["float32"].samples,
        rare=", ".join(f"`{each.rstrip('.')}`" for each in RARE),
        unexported=outcomes["does not export"],
        constant=outcomes["constant"],
        left_out=len(LEFT_OUT),
        repairs=repairs(),
    )
