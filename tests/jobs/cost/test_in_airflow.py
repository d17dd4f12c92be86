"""Only a real triggerer shows that it can reach Variables and other tasks' XComs, while trials run side by side."""

import pytest

from airflow_agentrft.local.airflow.stack import AirflowStack
from airflow_agentrft.local.service import Outcome
from tests.support.tasks import arguments

REWARD = "rollout/reward/mean"
#: The cost of a held job's step: 6,400 tokens that are read or written, and then trained on.
STEP = 0.00336
DAG_FILE = """
from airflow.sdk import DAG
from airflow_agentrft import AgentRFTOperator, BestModelOperator, WorseThanPeers

with DAG("sweep", default_args={{"max_run_cost": {cap}}}):
    behind = WorseThanPeers({metric!r}, after_steps=2)
    trials = AgentRFTOperator.partial(**{options!r}, stop_when=behind, on_stop="skip")
    BestModelOperator(task_id="best", trials=trials.expand(base_job_name=["good", "bad"]), metric={metric!r})
"""


@pytest.mark.stack
def test_the_leader_gets_what_a_dropped_trial_left_and_stops_at_the_runs_cap(
    local_sagemaker_with_mlflow, airflow_template_database, tmp_path
):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(hold=True, steps=100, metrics={REWARD: [0.9]}), name="good")
    service.script(Outcome(hold=True, steps=100, metrics={REWARD: [0.1]}, package=False), name="bad")
    settings = {"global_batch_size": 32, "max_steps": 1}
    options = arguments(service, "AgentRFT", poll_interval=0.5, hyperparameters=settings, retries=2, retry_delay=1)
    (tmp_path / "sweep.py").write_text(DAG_FILE.format(options=options, metric=REWARD, cap=19.5 * STEP))

    with AirflowStack(tmp_path / "sweep.py", env=service.env, template_database=airflow_template_database) as stack:
        run = stack.trigger("sweep")
        stack.processes.wait_for(lambda: len(service.jobs) == 2, "both jobs")
        good, bad = (service.wait_for_job(name) for name in ("good", "bad"))
        good.step(2)
        bad.step(2)
        stack.processes.wait_for(lambda: not bad.running, "the loser to be stopped")
        good.step(12)  # Past its half of the cap.
        stack.processes.wait_for(
            lambda: run.xcom("train", "agentrft_status", map_index=0)["job"]["progress"]["step"] == 14, "a look at it"
        )
        looks = len(service.calls_to("DescribeJob"))
        stack.processes.wait_for(lambda: len(service.calls_to("DescribeJob")) > looks + 6 or not good.running, "looks")
        assert good.running, run.xcom("train", "agentrft_stop", map_index=0)
        good.step(4)

        assert stack.wait(run) == "success"
        assert run.xcom("best", "return_value") == good.package_arn
        trials = run.xcom("best", "trials")

    assert [(trial["state"], trial["usd"]) for trial in trials] == [
        ("success", pytest.approx(18 * STEP)),
        ("skipped", pytest.approx(2 * STEP)),
    ]
    assert "of its $0.0588; max_run_cost is $0.0655" in trials[0]["stop_reason"]
