"""Tasks whose arguments, data or identity are not the same from one step to the next."""

import itertools
import json
from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_agentrft import ModelEvaluationOperator, SFTOperator, SubmitJobOperator, errors
from airflow_agentrft.local.service import Outcome
from tests.support.stepped_airflow import SteppedTask, pausing_clients
from tests.support.tasks import arguments, one_task, trainer

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture
def options():
    """The task's arguments, which a test edits between steps."""
    return {"aws_conn_id": None}


@pytest.fixture
def task(service, monkeypatch, options):
    service.default_outcome = Outcome(hold=True)
    return SteppedTask(monkeypatch, pausing_clients(), lambda: trainer(service, **options))


def work(task):
    task.start()
    task.step()


def fill_the_quota(service):
    service.quotas["customization"] = 1
    return service.add_jobs(1)[0]


def test_a_template_that_differs_at_each_resume_repeats_no_stage(run_dag, service):
    service.script(Outcome(), Outcome(), Outcome(failure="ClientError: a third job"))
    with DAG("judged", user_defined_macros={"tick": itertools.count().__next__}) as dag:
        ModelEvaluationOperator(
            task_id="judge",
            model=service.model,
            dataset=service.datasets["Evaluation"],
            evaluator_model="amazon.nova-pro-v1:0",
            builtin_metrics=["Correctness"],
            role=service.role_arn,
            s3_output_path=service.output_path,
            mlflow_run_name="run-{{ tick() }}",
            poll_interval=0.05,
        )
    service.phase_seconds = 0.1

    result = run_dag(dag).check()["judge"]

    assert (len(service.jobs), len(result.deferrals) > 0) == (2, True)


def test_a_job_that_only_the_triggerer_cannot_see_is_kept(task, service):
    work(task)
    elsewhere = task.trigger["job"] | {"name": "in-another-account"}
    task.poll(job=elsewhere)
    work(task)
    assert "same AWS identity" in str(task.error)

    task.clear(signal_in_time=True)
    work(task)

    assert [job.status for job in service.jobs] == ["InProgress"]


def test_a_timeout_in_the_queue_does_not_condemn_the_next_job(task, service, options):
    options["execution_timeout"] = timedelta(hours=1)
    other = fill_the_quota(service)
    work(task)
    task.airflow.clock_ahead = 7200
    task.poll()
    work(task)
    other.complete()
    work(task)
    outage = service.inject("unavailable")
    task.poll(outage_limit=0)
    outage.clear()
    work(task)
    assert isinstance(task.error, errors.LostContactError)

    task.clear(signal_in_time=True)
    work(task)

    assert [job.status for job in service.jobs] == ["Completed", "InProgress"]


def test_a_queue_that_no_triggerer_served_ends_in_a_quota_timeout(task, service, options):
    fill_the_quota(service)
    work(task)
    context = task.context()

    with pytest.raises(errors.QuotaTimeoutError):
        trainer(service, **options).resume_execution("__fail__", {"error": "Trigger timeout"}, context)


@pytest.mark.parametrize("change", [{"plan_only": True}, {"poll_interval": -1}])
def test_a_cleared_task_stops_its_job_even_if_it_gets_no_further(task, service, options, change):
    work(task)
    task.clear(signal_in_time=True)
    options |= change

    work(task)

    assert task.error
    assert [job.status for job in service.jobs] == ["Stopped"]


def test_a_name_chosen_for_other_data_is_not_used(run_dag, service):
    uri, original = service.datasets["SFT"], service.read(service.datasets["SFT"])
    service.inject("access_denied", "CreateTrainingJob", times=1)
    refused = run_dag(one_task(service, reuse=True))
    service.put(uri, original + original)
    on_other_data = refused.clear("train").check()["train"].output
    service.put(uri, original)

    assert run_dag(one_task(service, reuse=True)).check()["train"].output != on_other_data


def test_a_retry_never_falls_back_from_a_default_connection_that_it_had(run_dag, service, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps({"conn_type": "aws", "login": "OWN", "password": "x"}))
    service.default_outcome = Outcome(hold=True)
    first = run_dag(one_task(service, wait_for_completion=False)).check()
    monkeypatch.delenv("AIRFLOW_CONN_AWS_DEFAULT")

    error = first.clear("train")["train"].error

    assert isinstance(error, errors.ConnectionMissingError)
    assert service.jobs[0].name in str(error)
    assert ({call.access_key for call in service.calls}, len(service.running)) == ({"OWN"}, 1)


def test_a_denied_look_at_the_recorded_job_names_the_way_out(task, service):
    work(task)
    task.clear(signal_in_time=True)
    service.inject("access_denied", "DescribeTrainingJob")

    work(task)

    assert [words for words in (service.jobs[0].name, "agentrft_job") if words not in str(task.error)] == []
    assert len(service.jobs) == 1


def submitting(service, **changes):
    request = service.sample_request("SFT", "unused") | changes
    step_args = {"operation": "CreateTrainingJob", "request": request}
    return SubmitJobOperator(task_id="train", step_args=step_args, aws_conn_id=None)


def test_other_tags_do_not_make_another_submitted_job(task, service):
    task.make_operator = lambda: submitting(service, Tags=[{"Key": "try", "Value": str(task.try_number)}])
    work(task)
    task.trigger = None

    work(task)

    assert (task.try_number, [job.status for job in service.jobs]) == (2, ["InProgress"])


def test_a_plans_hidden_environment_is_not_submitted(task, service):
    task.make_operator = lambda: submitting(service, Environment={"HF_TOKEN": "***"})

    work(task)

    assert ("HF_TOKEN is ***" in str(task.error), service.jobs) == (True, [])


def test_a_rendered_override_gets_the_type_that_the_api_asks_for(task, service, options):
    options["request_overrides"] = {"StoppingCondition": {"MaxRuntimeInSeconds": "600"}}

    work(task)

    assert service.jobs[0].request["StoppingCondition"] == {"MaxRuntimeInSeconds": 600}


class Untemplated(SFTOperator):
    template_fields = ("model",)


def test_an_argument_that_a_subclass_does_not_template_still_counts(task, service, options):
    task.make_operator = lambda: Untemplated(**arguments(service, "SFT", **options))
    work(task)
    task.trigger = None
    options["kms_key_id"] = "alias/ours"

    work(task)
    task.poll()
    work(task)

    assert [job.status for job in service.jobs] == ["Stopped", "InProgress"]
    assert service.jobs[1].request["OutputDataConfig"]["KmsKeyId"] == "alias/ours"


def test_a_subclass_with_another_default_asks_for_another_job(task, service, options):
    class Encrypted(SFTOperator):
        def __init__(self, kms_key_id="alias/ours", **kwargs):
            super().__init__(kms_key_id=kms_key_id, **kwargs)

    work(task)
    task.trigger = None
    task.make_operator = lambda: Encrypted(**arguments(service, "SFT", **options))

    work(task)

    assert service.jobs[0].status != "InProgress"


def test_an_edit_while_the_previous_job_stops_does_not_condemn_the_new_one(task, service, options):
    service.default_outcome = Outcome(hold=True, stop_seconds=float("inf"))
    work(task)
    task.clear(signal_in_time=False)
    work(task)
    options["s3_output_path"] = f"{service.output_path}/edited"
    service.jobs[0].finish_stopping()
    task.poll()
    work(task)

    task.state, task.trigger = "up_for_retry", None
    work(task)

    assert [job.status for job in service.jobs] == ["Stopped", "InProgress"]


@pytest.mark.parametrize(("edited", "jobs"), [("dataset", 3), ("builtin_metrics", 2)])
def test_an_edit_between_two_stages_scores_what_it_names_and_a_retry_adopts_that(service, monkeypatch, edited, jobs):
    other = service.put(f"s3://{service.bucket}/other.jsonl", [{"query": "1 + 1?", "response": "2"}])
    options = {"task_id": "train", "aws_conn_id": None, "role": service.role_arn, "s3_output_path": service.output_path}
    options |= {"model": service.model, "dataset": service.datasets["Evaluation"]}
    options |= {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
    service.default_outcome = Outcome(hold=True)
    task = SteppedTask(monkeypatch, pausing_clients(), lambda: ModelEvaluationOperator(**options))
    work(task)

    options[edited] = {"dataset": other, "builtin_metrics": ["Helpfulness"]}[edited]
    while "judge_model_id" not in service.jobs[-1].request["HyperParameters"]:
        service.jobs[-1].complete()
        task.poll()
        work(task)
    task.trigger = None
    work(task)

    assert [job.status for job in service.jobs] == ["Completed"] * (jobs - 1) + ["InProgress"]
    answering, judging = service.jobs[-2:]
    assert options["dataset"] in json.dumps(answering.request["InputDataConfig"])
    assert answering.name in judging.request["HyperParameters"]["inference_data_s3_path"]


def test_a_retry_adopts_a_job_whose_request_with_secrets_was_edited_in_the_queue(task, service, options):
    options["request_overrides"] = {"Environment": {"TOKEN": "secret"}}
    other = fill_the_quota(service)
    work(task)
    options["hyperparameters"] = {"max_epochs": 3}
    other.complete()
    task.poll()
    work(task)

    task.trigger = None
    work(task)

    assert [job.status for job in service.jobs] == ["Completed", "InProgress"]
    assert service.jobs[1].request["HyperParameters"]["max_epochs"] == "3"
