"""`dags/` beside this file holds the examples of release 0.2. They must run as they are, so never edit them."""

import filecmp
from pathlib import Path

import pytest

from airflow_agentrft.local.demo.examples import examples_folder
from airflow_agentrft.local.demo.stack import demo_stack
from tests.support.runs import check

pytestmark = [pytest.mark.examples, pytest.mark.timeout(1800)]

DAGS = Path(__file__).with_name("dags")
TOGETHER = {"weekly_retraining", "on_new_model"}
# tests/local/demo runs today's examples, so a file that has not changed since the release need not run twice.
_, _EDITED, _REMOVED = filecmp.cmpfiles(
    DAGS, examples_folder(), [path.name for path in DAGS.glob("*.py")], shallow=False
)
CHANGED = {Path(name).stem for name in _EDITED + _REMOVED}


@pytest.fixture(scope="module")
def stack(airflow_template_database):
    with demo_stack(dags=DAGS, template_database=airflow_template_database) as (service, stack):
        yield stack
        assert service.running == []


@pytest.mark.parametrize("dag_id", sorted(CHANGED - TOGETHER))
def test_it_runs(stack, dag_id):
    check(stack, stack.trigger(dag_id))


@pytest.mark.skipif(not CHANGED & TOGETHER, reason="Both are still today's examples.")
def test_a_promotion_reaches_the_dag_that_waits_for_it(stack):
    stack.unpause("on_new_model")
    promoted = check(stack, stack.trigger("weekly_retraining")).xcom("promote")
    [serving] = stack.processes.wait_for(lambda: stack.admin.runs("on_new_model"), "a deployment")

    assert check(stack, serving).xcom("deploy")["model_package_arn"] == promoted
