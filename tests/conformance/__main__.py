"""`make conformance`: every case with trtparity and on stock, and the page that counts them."""

import argparse
import sys
from pathlib import Path

from tests.conformance import page, refusals
from tests.conformance.cases import op_infos
from tests.conformance.judging import FAULTS
from tests.conformance.sweep import stored, sweep

parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
parser.add_argument("ops", nargs="*", help="OpInfo's names; by default all, and then the page is written")
parser.add_argument("--results", type=Path, default=Path(".conformance"), help="a sweep resumes from here")
parser.add_argument("--again", choices=["failed", "all"], help="rerun such cases with trtparity")
parser.add_argument("--times", type=int, default=1, help="multiplies the samples of each op and dtype")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if unknown := set(options.ops) - op_infos().keys():
    parser.error(f"no case has the op {', '.join(sorted(unknown))}")


def problems_of(row):
    if row["outcome"] in FAULTS:
        return [f"{row['outcome']}: {row['detail']}"]
    return [
        f"{op} is no known refusal: {reason}"
        for op, reason in row["refusals"]
        if not refusals.row_of(op, reason)
    ]


def is_due(row):
    return options.again == "all" or (options.again == "failed" and bool(problems_of(row)))


options.results.mkdir(parents=True, exist_ok=True)
drawing, ops = {"times": options.times, "seed": options.seed}, options.ops or list(op_infos())
paths = [
    options.results / f"{side}-seed{options.seed}-times{options.times}.jsonl" for side in ("ours", "stock")
]
sweep(paths[0], ops, stock=False, again=is_due, **drawing)
sweep(paths[1], ops, stock=True, **drawing)
ours, stock = ([row for row in stored(path).values() if row["op"] in ops] for path in paths)
problems = [f"{row['name']} {row['shown']}: {each}" for row in ours for each in problems_of(row)]
if not options.ops and drawing == {"times": 1, "seed": 0}:
    page.PAGE.write_text(page.page(ours, stock))
    problems += [f"no case is refused for the row {each}" for each in refusals.unused(ours)]
print(page.counts(ours, stock), *problems, sep="\n")
sys.exit(bool(problems))
