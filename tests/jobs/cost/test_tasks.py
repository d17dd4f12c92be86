"""Estimates, caps and the XCom `cost`, on real tasks."""

import json
import re

import pytest
from airflow.sdk import DAG, task, task_group

import airflow_agentrft as rft
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.errors import CostCapError, InvalidInputError, JobStoppedError
from airflow_agentrft.jobs.cost.prices import Price, PriceList
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.runtime.compat import HAS_LOOPS
from tests.support.tasks import OPERATORS, arguments, both_ways, once_watched, one_task, trainer


def takes(service, minutes, end=lambda job: job.complete()):
    """The next job is held, and ends that much later on the service's clock."""

    def finish(job):
        service.clock_skew += minutes * 60
        end(job)

    service.script(Outcome(hold=True))
    once_watched(service, finish)


def runtimes(service):
    return [job.spec.max_runtime for job in service.jobs]


def test_each_kind_of_job_costs_what_its_estimate_allowed_for(run_dag, service):
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}
    with DAG("kinds", default_args=shared) as dag:
        tasks = [trainer(service, name, task_id=name) for name in ("SFT", "DPO", "AgentRFT")]
        judging = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
        data = service.put(f"s3://{service.bucket}/held-out.jsonl", [{"query": "1 + 1?", "response": "2"}])
        tasks += [rft.ModelEvaluationOperator(task_id="judged", model=service.model, dataset=data, **judging)]
        tasks >> task(lambda **context: rft.run_summary(context), task_id="summary")()
        tasks >> task(lambda run: rft.CustomizationHook().run_cost("kinds", run), task_id="from_aws")("{{ run_id }}")

    run = run_dag(dag).check()

    costs = {each.task_id: run[each.task_id].xcom["cost"] for each in tasks}
    for name in ("SFT", "DPO", "AgentRFT"):
        assert 0 < costs[name]["estimate"]["low"] <= costs[name]["usd"] <= costs[name]["estimate"]["high"]
        assert f"Estimated cost: {costs[name]['estimate']['text']}" in run[name].log
    assert run["AgentRFT"].xcom["job"]["billed_token_counts"] == {"prefill": 76800, "sample": 25600, "train": 102400}
    assert [job["usd"] > 0 for job in costs["judged"]["jobs"]] == [True, True]
    total = pytest.approx(sum(cost["usd"] for cost in costs.values()))
    assert (run["summary"].output["cost"]["usd"], run["from_aws"].output["usd"]) == (total, total)
    assert "Cost: about $" in run["summary"].output["markdown"]


def test_plan_only_shows_what_a_day_of_rlvr_would_cost(run_dag, service):
    result = run_dag(one_task(service, "RLVR", plan_only=True))["train"]

    assert (result.state, service.jobs) == ("skipped", [])
    assert result.xcom["cost"]["estimate"]["high"] == pytest.approx(1920)
    assert all(text in result.log for text in ("to $1,920.00", "$80.00 per hour", "Lambda functions"))


def test_every_try_counts_and_a_reused_job_does_not(run_dag, service):
    service.script(Outcome(failure=Outcome.INTERNAL, at_step=2, steps=4), Outcome(steps=4))
    first = run_dag(one_task(service, retries=1, reuse=True))
    tokens = sum(job.tokens["Train"] for job in service.jobs)
    paid = first["train"].xcom["cost"]
    assert (paid["billed_tokens"], paid["usd"]) == (tokens, pytest.approx(tokens * 2 / 1e6))
    assert [job["status"] for job in paid["jobs"]] == ["Failed", "Completed"]
    assert first["train"].xcom["job"]["reused"] is False

    assert first.clear("train")["train"].xcom["cost"]["usd"] == paid["usd"]  # It reuses the job that it paid for.
    second = run_dag(one_task(service, reuse=True, max_cost=0.000001))["train"].xcom
    assert (second["cost"]["usd"], second["cost"]["billed_tokens"], second["job"]["reused"]) == (0, 0, True)


def test_without_a_price_only_a_task_without_a_cap_goes_on(run_dag, service, monkeypatch):
    service.inject("access_denied", "GetProducts")
    with DAG("unpriced") as dag:
        for name, cap in {"free": {}, "task": {"max_cost": 50}, "run": {"max_run_cost": 50}}.items():
            trainer(service, "RLVR", task_id=name, retries=1, **cap)

    run = run_dag(dag)

    assert (run["free"].state, run["free"].xcom["cost"]["usd"], len(service.jobs)) == ("success", None, 1)
    for refused in (run["task"], run["run"]):
        assert (isinstance(refused.error, CostCapError), refused.tries) == (True, 1)
        assert all(text in str(refused.error) for text in ("pricing:GetProducts", "[agentrft] prices", '"hour"'))
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", json.dumps({"RLVR/*": {"hour": 100}}))
    run.clear("task", "run").check()
    assert max(runtimes(service)[1:]) <= 1800


def test_an_hourly_job_is_stopped_by_aws_and_a_clear_buys_no_more(run_dag, service):
    takes(service, 15, lambda job: job.fail(Outcome.INTERNAL))
    service.script(Outcome(hold=True))
    service.after("CreateTrainingJob", lambda _: len(service.jobs) == 2 and time_out(service.jobs[1]))

    def time_out(job):
        service.clock_skew += job.spec.max_runtime + 120
        job.exceed_runtime()

    run = run_dag(one_task(service, "RLVR", max_cost="{{ 60 }}", retries=3, on_stop="skip", stop_when=rft.Timeout(1e6)))

    assert runtimes(service) == [2700, pytest.approx(1800, abs=3)]
    result = run["train"]
    assert (result.state, result.tries, result.xcom["cost"]["usd"]) == ("failed", 2, pytest.approx(62.67, abs=0.1))
    assert isinstance(result.error, JobStoppedError)
    assert all(text in str(result.error) for text in ("cost cap", "about $42.", "max_cost is $60.00", "used $20."))

    again = run.clear("train")["train"]
    assert (isinstance(again.error, CostCapError), len(service.jobs)) == (True, 2)
    assert again.xcom["cost"]["usd"] == result.xcom["cost"]["usd"]


def test_a_cap_shortens_a_runtime_limit_and_never_lengthens_it(run_dag, service):
    places = {"role": service.role_arn, "s3_output_path": service.output_path, "training_image": "verl"}
    cluster = {"instance_type": "ml.p4d.24xlarge", "instance_count": 2, "check_dataset": False, **places}
    with DAG("limits", default_args={"max_cost": 100, "wait_for_completion": False}) as dag:
        short = trainer(service, "RLVR", task_id="short", max_runtime=600)
        short >> rft.VERLOperator(task_id="verl", model="a/b", training_dataset=service.datasets["RLVR"], **cluster)

    run_dag(dag).check()

    assert runtimes(service) == [600, 7200]


def step_at_each_look(service):
    """An agent job that keeps pace with its poller, so that a busy machine does not change the overshoot."""
    service.script(Outcome(hold=True, steps=1000))
    service.before("DescribeJob", lambda call: [job.step() for job in service.jobs if job.status == "InProgress"])


@both_ways
def test_an_agent_job_is_stopped_on_its_billed_tokens_and_hands_on_its_checkpoint(run_dag, service, deferrable):
    step_at_each_look(service)
    result = run_dag(one_task(service, "AgentRFT", max_cost=0.1, deferrable=deferrable))["train"]

    assert (result.state, service.jobs[0].status) == ("success", "Stopped")
    assert result.xcom["job"]["stop_reason"].startswith("cost cap: the job has used about $0.1")
    assert result.xcom["cost"]["usd"] >= 0.1


def test_an_agent_job_without_billed_tokens_is_stopped_on_its_logged_ones(run_dag, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(hold=True, omit=["BillableTokenUsage"]))
    once_watched(service, lambda job: job.step(1, {"training/total_tokens": 2_000_000}))

    result = run_dag(one_task(service, "AgentRFT", max_cost=1))["train"]

    assert "used about $1.32 of its $1.00" in result.xcom["job"]["stop_reason"]
    assert (result.xcom["cost"]["usd"], result.xcom["cost"]["allowance"]) == (None, pytest.approx(0.48 / 0.66))


@pytest.mark.parametrize(
    ("technique", "options", "error", "message"),
    [
        ("RLVR", {"max_cost": 1}, CostCapError, "$1.00 is left: max_cost is $1.00"),
        ("RLVR", {"max_run_cost": 1}, CostCapError, "max_run_cost is $1.00"),
        ("AgentRFT", {"max_cost": 5, "wait_for_completion": False}, CostCapError, "nothing would stop it"),
        ("SFT", {"max_cost": 0}, InvalidInputError, "positive number of US dollars"),
        ("SFT", {"on_stop": "pass"}, InvalidInputError, "'fail' or 'skip'"),
    ],
)
def test_a_job_that_cannot_be_kept_within_its_cap_is_not_created(run_dag, service, technique, options, error, message):
    result = run_dag(one_task(service, technique, **options))["train"]

    assert (isinstance(result.error, error), service.jobs) == (True, [])
    assert message in str(result.error)


def test_tasks_that_run_side_by_side_share_the_run_and_a_later_one_gets_the_rest(run_dag, service):
    def after_a_quarter_hour(_):
        service.clock_skew += 900
        service.jobs[-1].complete()

    service.default_outcome = Outcome(hold=True)
    service.after("CreateTrainingJob", after_a_quarter_hour)
    with DAG("shared", default_args={"max_run_cost": 240}) as dag:
        uncapped = trainer(service, "RLVR", task_id="uncapped", max_run_cost=None)
        trials = OPERATORS["RLVR"].partial(**arguments(service, "RLVR", task_id="trial")).expand(tags=[{}, {}])
        uncapped >> trials >> trainer(service, "RLVR", task_id="last")

    run = run_dag(dag).check()

    # Each job costs $20. Less what the last task needs, the first trial gets half of $220, and the second all of $200.
    kept = run["last"].xcom["cost"]["estimate"]["typical"]
    expected = [1920, (220 - kept) / 2, 200 - kept, 180]
    assert [seconds * 80 / 3600 for seconds in runtimes(service)] == pytest.approx(expected, abs=0.2)
    run.clear("last").check()
    assert runtimes(service)[-1] * 80 / 3600 == pytest.approx(160, abs=0.2)


def test_a_job_with_only_a_cap_of_its_own_counts_for_the_run_although_no_task_sees_it_end(run_dag, service):
    def ends_after_a_quarter_hour():
        service.clock_skew += 900
        service.jobs[0].complete()

    service.script(Outcome(hold=True))
    with DAG("mixed") as dag:
        detached = trainer(service, "RLVR", task_id="detached", max_cost=500, wait_for_completion=False)
        detached >> task(ends_after_a_quarter_hour)() >> trainer(service, "RLVR", task_id="last", max_run_cost=100)

    run_dag(dag).check()

    assert runtimes(service)[1] * 80 / 3600 == pytest.approx(80, abs=0.2)


def test_an_hourly_job_that_takes_no_runtime_limit_is_not_left_unwatched(run_dag, service, monkeypatch):
    monkeypatch.setattr(PriceList, "of_job", lambda *_: Price("A category", {"hour": 80}, "configured"))

    result = run_dag(one_task(service, "AgentRFT", max_cost=100, wait_for_completion=False))["train"]

    assert service.jobs == []
    assert "nothing would stop it" in str(result.error)


def test_a_cap_holds_although_the_triggerer_cannot_rebuild_stop_when(run_dag, service, monkeypatch):
    def not_installed(_):
        raise InvalidInputError("The stop condition acme:Plateau cannot be imported.")

    monkeypatch.setattr("airflow_agentrft.stopping.from_json", not_installed)
    step_at_each_look(service)

    result = run_dag(one_task(service, "AgentRFT", max_cost=0.1, stop_when=rft.Timeout(1e6)))["train"]

    assert service.jobs[0].status == "Stopped"
    assert result.xcom["job"]["stop_reason"].startswith("cost cap")


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
def test_a_loop_goes_round_until_the_runs_money_is_spent(run_dag, service, capsys):
    """Each round takes half an hour at $80, so $81 pays for two, and leaves less than any job needs."""

    def takes_half_an_hour(call):
        service.clock_skew += 1800
        service.job(call.job_name).complete()

    service.default_outcome = Outcome(hold=True)
    service.after("CreateTrainingJob", takes_half_an_hour)

    @task_group(group_id="round")
    def one_round():
        trainer(service, "RLVR")

    with DAG("rounds", default_args={"max_run_cost": 81}) as dag:
        one_round.loop(max_iterations=5)

    run = run_dag(dag)

    *paid, refused = run.iterations("round.train")
    assert [each.xcom["cost"]["usd"] for each in paid] == pytest.approx([40, 40], abs=0.2)
    assert runtimes(service) == pytest.approx([81 / 80 * 3600, 41 / 80 * 3600], abs=10)
    assert isinstance(refused.error, CostCapError)
    assert "the run's earlier jobs have used $80." in str(refused.error)

    capsys.readouterr()
    assert agentrft(["cost", "--dag", "rounds", "--run", service.jobs[0].tags["airflow:run-id"]]) == 0
    assert re.findall(r"round\.train\S*", capsys.readouterr().out) == ["round.train#1", "round.train#2"]


def test_the_summary_counts_a_cleared_task_that_did_not_run_again(run_dag, service):
    with DAG("cleared") as dag:
        only_once = task.short_circuit(lambda: not service.jobs, task_id="once", ignore_downstream_trigger_rules=False)
        summary = task(lambda **context: rft.run_summary(context), task_id="summary", trigger_rule="all_done")
        only_once() >> trainer(service) >> summary()
    first = run_dag(dag).check()
    paid = first["train"].xcom["cost"]["usd"]

    again = first.clear("once", "train", "summary")

    assert again["train"].state == "skipped"
    assert again["summary"].output["cost"]["usd"] == paid > 0
