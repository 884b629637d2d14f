"""`make conformance-modules`: PyTorch's module samples with trtparity and on stock, and the table of them."""

import argparse
import json
import re
import signal
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from docs.support_table import table
from tests.conformance import refusals, sweep
from tests.conformance.judging import FAULTS, RIGHT, Result
from tests.conformance.module_cases import cases_of, judge, module_infos
from trtparity import plugin

PAGE = Path(__file__).parents[2] / "docs/appendix/models.md"
_TABLE = re.compile(r"(?<=\n\n)\|[^\n]*\n\| ---[^\n]*\n\| Cases .*?(?=\n\n)", re.DOTALL)
_RAW_EXCEPTION = re.compile(r"its converter raised|\b[A-Z]\w*(Error|Exception)\b")
_FOR_TRAINING = ("fractional_max_pool2d", "fractional_max_pool3d")
"""They have no converter. The op samples leave them out, so the table of refusals does too."""


def problems_of(result):
    if result.outcome in FAULTS:
        return [f"{result.outcome}: {result.detail}"]
    return [
        f"{op} is no known refusal: {reason}"
        for op, reason in result.refusals
        if _RAW_EXCEPTION.search(reason)
        or not (refusals.row_of(op, reason) or refusals.name_of(op) in _FOR_TRAINING)
    ]


def _judge(op, names, stock, drawing):
    signal.alarm(sweep.SECONDS_PER_CASE * len(names))  # it ends the worker, also inside the builder
    results = judge([case for case in cases_of(op, **drawing) if case.name in names], stock=stock)
    signal.alarm(0)
    return results


def _rows(path, ops, *, stock, again, drawing):
    """Judges in a forked worker, so that an abort costs one case, and resumes from the file."""
    done = {name for name, row in sweep.stored(path).items() if not again(row)}
    worker = sweep._worker()
    for op in ops:
        groups = [[case for case in cases_of(op, **drawing) if case.name not in done]]
        for group in filter(None, groups):
            try:
                results = worker.submit(_judge, op, [case.name for case in group], stock, drawing).result()
            except BrokenProcessPool:
                worker, results = sweep._worker(), [Result("aborts")]
            if len(results) < len(group):
                groups += [[case] for case in group]
                continue
            with path.open("a") as file:
                for case, result in zip(group, results, strict=True):
                    row = {"name": case.name, "op": op, "shown": case.shown, **result._asdict()}
                    print(json.dumps(row), file=file)
    worker.shutdown()
    return [row for row in sweep.stored(path).values() if row["op"] in ops]


def _problems(row):
    return problems_of(Result(*(row[field] for field in Result._fields)))


def counts(sides):
    """`sides` has the rows of each column, by its title."""
    tallies = [Counter(row["outcome"] for row in rows) for rows in sides.values()]
    lines = [
        [each[0].upper() + each[1:], *(str(tally[each]) for tally in tallies)] for each in (*RIGHT, *FAULTS)
    ]
    totals = (str(sum(tally[each] for each in (*RIGHT, *FAULTS))) for tally in tallies)
    return table(["", *sides], [["Cases", *totals], *lines])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.modules", description=__doc__)
    parser.add_argument(
        "ops", nargs="*", help="such as nn.GRU; by default all, and then the table is written"
    )
    parser.add_argument("--results", type=Path, default=Path(".conformance"), help="it resumes from here")
    parser.add_argument("--again", choices=["failed", "all"], help="rerun such cases with trtparity")
    parser.add_argument("--times", type=int, default=1, help="multiplies the samples of each variant")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-stock", action="store_true", help="leave out the column of stock")
    options = parser.parse_args()
    if unknown := set(options.ops) - module_infos().keys():
        parser.error(f"no sample has the module {', '.join(sorted(unknown))}")
    plugin.load_extensions()
    options.results.mkdir(parents=True, exist_ok=True)
    drawing, ops = {"times": options.times, "seed": options.seed}, options.ops or list(module_infos())

    def rows(side, again):
        path = options.results / f"modules-{side}-seed{options.seed}-times{options.times}.jsonl"
        return _rows(path, ops, stock=side == "stock", again=again, drawing=drawing)

    ours = rows("ours", lambda row: options.again == "all" or (options.again and _problems(row)))
    stock = {} if options.no_stock else {"Stock": rows("stock", lambda row: False)}
    counted = counts({**stock, "trtparity": ours})
    if not options.ops and drawing == {"times": 1, "seed": 0}:
        PAGE.write_text(_TABLE.sub(counted, PAGE.read_text()))
    problems = [f"{row['name']} {row['shown']}: {each}" for row in ours for each in _problems(row)]
    print(counted, *problems, sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
