"""`make random-programs`: prints each program that fails, shrunk, and then the counts."""

import argparse
import gc
import itertools
import logging
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.random_programs.drawing import draw
from tests.random_programs.judging import CRASH, RIGHT, SELF_TEST, WRONG, Result, judge
from tests.random_programs.shrinking import shrink
from tests.speed import speed_up_export
from trtparity import plugin

SECONDS_PER_COMPILE = 90


class Worker:
    """Judges in a forked process, so that an abort costs one program."""

    def __init__(self, stock):
        self.stock, self.pool = stock, None

    def results(self, programs):
        """A bundle that fails as a whole is taken apart."""
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            results = self.pool.submit(_judge, programs, self.stock).result()
        except BrokenProcessPool:
            self.pool, results = None, [Result(CRASH, "aborts or hangs")] if len(programs) == 1 else None
        half = len(programs) // 2
        return results or self.results(programs[:half]) + self.results(programs[half:])

    def shrunk(self, program, outcome):
        return shrink(program, lambda smaller: self.results([smaller])[0].outcome == outcome)


def _judge(programs, stock):
    signal.alarm(SECONDS_PER_COMPILE)  # it ends the worker: in the builder, or once its parent is gone
    results = judge(programs, stock=stock)
    gc.collect()
    gc.freeze()  # Torch-TensorRT collects garbage in each compile
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--stock", action="store_true", help="Torch-TensorRT alone; prints only the counts")
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--fallbacks", action="store_true", help="also print the programs that fall back")
    options = parser.parse_args()

    plugin.load_extensions()
    speed_up_export()
    warnings.simplefilter("ignore")
    logging.getLogger("trtparity").propagate = False
    for name in ("torch_tensorrt", "torch"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    gc.freeze()

    worker, counts, calls = Worker(options.stock), Counter(), 0
    seeds = range(options.first_seed, options.first_seed + options.count)
    for _, group in itertools.groupby(map(draw, seeds), lambda each: each.group):
        programs = list(group)
        for program, (outcome, detail, sizes) in zip(programs, worker.results(programs), strict=True):
            counts[outcome] += 1
            calls += sizes
            is_fault = outcome in (WRONG, CRASH, SELF_TEST) and not options.stock
            if is_fault or (options.fallbacks and outcome != RIGHT):
                shown = worker.shrunk(program, outcome) if is_fault and not options.no_shrinking else program
                print(f"# {outcome}: {detail}\n{shown}\n", flush=True)
        print(f"{counts.total()} programs, {calls} comparisons: {dict(counts)}", file=sys.stderr, flush=True)
    print(*(f"{count:6} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    if worker.pool:
        worker.pool.shutdown()
    return int(not options.stock and counts[WRONG] + counts[CRASH] > 0)


if __name__ == "__main__":
    sys.exit(main())
