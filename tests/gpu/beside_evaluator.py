"""A pytest plugin: whenever a test's `check` runs engines, they are also compared with the evaluator."""

import pytest

from trtparity._host.patching import replaced
from trtparity.checking import api
from trtparity.checking.running.compiled import run
from trtparity.checking.verdict.compare import TOLERANCES, compare_values, distance, precision_of
from trtparity.checking.verdict.spread import MOST_SPREADS


def disagreements(compiled, inputs, from_engines, eager, spread):
    """A difference is excused as far as the evaluator's own distance from eager, or eager's `spread`."""
    evaluated, _ = run(compiled.module, inputs)
    for index, (got, wanted, exact) in enumerate(zip(from_engines, evaluated, eager, strict=True)):
        allowed = MOST_SPREADS * max(spread, distance(wanted, exact))
        excused = distance(got, wanted) <= max(allowed, TOLERANCES.get(precision_of(wanted), 0))
        if not excused and (difference := compare_values(f"output {index}", got, wanted)):
            yield difference


@pytest.fixture(autouse=True, scope="session")
def _engines_beside_the_evaluator():
    judge_by_eager = api.judge

    def judge(compiled, inputs, wanted, engines):
        verdict = judge_by_eager(compiled, inputs, wanted, engines)
        if engines is not None and not verdict.differences:
            outputs, spread = engines(inputs).outputs, verdict.run.spread or 0.0
            if found := list(disagreements(compiled, inputs, outputs, wanted.outputs, spread)):
                pytest.fail(f"the engines differ from the evaluator: {found}")
        return verdict

    with replaced(api, "judge", judge):
        yield
