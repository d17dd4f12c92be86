"""`make chaos`. The scenarios play side by side; each test then gives the verdict on one. `-k` plays fewer."""

from concurrent.futures import wait
from contextlib import ExitStack

import pytest

from airflow_agentrft.local.airflow.processes import StackError
from tests.chaos import (  # noqa: F401 (they register scenarios)
    lab,
    loop_scenarios,
    orphan_scenarios,
    serving_scenarios,
    stack_scenarios,
    task_scenarios,
    upgrade_scenarios,
)
from tests.chaos.report import report
from tests.chaos.trial import SCENARIOS

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def trials(request, tmp_path_factory):
    chosen = [item.callspec.params["name"] for item in request.session.items if item.originalname == "test_scenario"]
    folder = tmp_path_factory.mktemp("chaos")
    with ExitStack() as undo:
        try:
            results = undo.enter_context(lab.playing([SCENARIOS[name] for name in chosen], folder))
        except StackError as error:
            pytest.exit(str(error), returncode=1)
        yield results
        done = [(trial, future) for trial, future in results.values() if future.done()]
        print("\n", *report(done), f"Airflow's logs are in {folder}.", sep="\n")


@pytest.mark.parametrize("name", SCENARIOS, ids=lambda name: f"on_{SCENARIOS[name].stack}-{name}")
def test_scenario(trials, name):
    trial, future = trials[name]
    if causes := trial.scenario.causes:
        assert future.exception()
        assert len(trial.damage()[causes]) == 1
    else:
        future.result()
        assert not any(trial.damage().values()), trial.damage()


def test_fifty_faults_did_no_damage(trials):
    """Judged again once all is over, since a stray stop or create can come late."""
    if len(trials) < len(SCENARIOS):
        pytest.skip("Only some scenarios were chosen.")
    wait([future for _, future in trials.values()])
    real = [trial for trial, _ in trials.values() if not trial.scenario.causes]
    assert sum(trial.faults for trial in real) >= 50
    assert [job for trial in real for jobs in trial.damage().values() for job in jobs] == []
