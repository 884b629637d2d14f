"""Runs every case in a forked worker, so that an abort costs one case. A sweep resumes from its file."""

import functools
import gc
import json
import logging
import multiprocessing
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.conformance.cases import cases_of
from tests.conformance.judging import Result, judge
from tests.speed import speed_up_export
from trtparity import plugin

SECONDS_PER_CASE = 30


def stored(path):
    """The last result of each case, by its name."""
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {row["name"]: row for row in rows}


def sweep(path, ops, *, stock, again=lambda row: False, **drawing):
    """Appends a row for each case that has none, or whose row `again` picks."""
    plugin.load_extensions()
    done = {name for name, row in stored(path).items() if not again(row)}
    worker = _worker()
    for op in ops:
        waiting = [case for case in cases_of(op, **drawing) if case.name not in done]
        groups = [waiting] if waiting else []
        while groups:
            group = groups.pop(0)
            try:
                results = worker.submit(_judge, op, [each.name for each in group], stock, drawing).result()
            except BrokenProcessPool:
                worker, results = _worker(), [Result("aborts")]
                if len(group) > 1:
                    groups[:0] = [[each] for each in group]
                    continue
            with path.open("a") as file:
                for case, result in zip(group, results, strict=True):
                    row = {key: getattr(case, key) for key in ("name", "op", "variant", "draw", "shown")}
                    print(json.dumps(row | result._asdict()), file=file)
    worker.shutdown()


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_prepare_worker)


def _prepare_worker():
    gc.freeze()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    speed_up_export()


@functools.lru_cache(1)
def _cases_by_name(op, **drawing):
    return {case.name: case for case in cases_of(op, **drawing)}


def _judge(op, names, stock, drawing):
    signal.alarm(SECONDS_PER_CASE * len(names))  # it ends the worker, also inside the builder
    cases = [_cases_by_name(op, **drawing)[name] for name in names]
    results = judge(cases, stock=stock)
    gc.collect()
    gc.freeze()  # Torch-TensorRT collects garbage in each compile
    signal.alarm(0)
    return results
