"""The snippets of the guides to training and to stopping early."""

import re
import runpy

import pytest

from airflow_agentrft import History
from airflow_agentrft.stopping import Point
from airflow_agentrft.testing import Outcome
from tests.docs.pages import ROOT, SNIPPETS

pytestmark = pytest.mark.examples


def test_the_second_stage_starts_from_the_package_of_the_first(acme, run_snippet):
    run = run_snippet("training.py", "preferences").check()

    assert run["dpo"].xcom["job"]["source_model"] == run["sft"].output
    assert [job.status for job in acme.jobs] == ["Completed"] * 2


def test_a_sensor_returns_the_package_of_a_job_that_another_task_started(acme, run_snippet):
    run = run_snippet("training.py", "in_two_steps").check()

    assert run["start"].output is None
    assert ":model-package/support/" in run["wait"].output


def test_the_guide_lists_exactly_the_models_of_the_local_service(local_sagemaker):
    listed = re.findall(r"^\| [\w. -]+ \| `([a-z0-9-]+)` \|", (ROOT / "docs/guides/training.md").read_text(), re.M)
    hub = local_sagemaker.client("sagemaker").list_hub_contents(HubName="SageMakerPublicHub", HubContentType="Model")

    assert sorted(listed) == sorted(each["HubContentName"] for each in hub["HubContentSummaries"])


def test_a_flat_reward_stops_the_job_but_not_before_step_20(acme, run_snippet):
    acme.create_group("support-checkpoints")
    acme.script(Outcome(metrics={"rollout/reward/mean": [0.5] * 300}, steps=300, step_seconds=0.1))

    rft = run_snippet("stopping.py").check()["rft"]

    assert "has not improved" in rft.xcom["job"]["stop_reason"]
    assert "the limit of 20 steps was reached" in rft.xcom["job"]["stop_reason"]
    assert ":model-package/support/" in rft.output


@pytest.mark.parametrize(("last", "reason"), [(0.5, None), (0.3, "reward fell from 0.8 to 0.3")])
def test_the_custom_condition_holds_below_half_of_the_best_value(last, reason):
    condition = runpy.run_path(SNIPPETS / "own_condition.py")["Collapsed"]("reward")

    assert condition.reason(History(elapsed=0, metrics={"reward": [Point(1, 0.8), Point(2, last)]})) == reason
