import copy
import json

import pytest
from airflow.sdk import DAG, Asset, task

from airflow_agentrft import SFTOperator, SubmitJobOperator, errors
from airflow_agentrft.local.service import Outcome
from tests.support.tasks import OPERATORS, arguments, both_apis, both_ways, once_watched, one_task, trainer


@pytest.mark.parametrize("technique", OPERATORS)
def test_each_technique_defers_and_returns_its_package(run_dag, service, technique):
    result = run_dag(one_task(service, technique)).check()["train"]

    [job] = service.jobs
    assert (job.kind, job.status) == (technique, "Completed")
    assert result.output == result.xcom["output_model_package_arn"] == job.package_arn
    assert result.xcom["job_arn"] == result.xcom["job"]["arn"] == job.arn
    assert result.xcom["job"]["status"] == "Completed"


@both_apis
@both_ways
def test_waiting_gives_the_same_result_either_way(run_dag, service, technique, deferrable):
    service.default_outcome = Outcome(hold=True)
    once_watched(service, lambda job: job.complete())

    result = run_dag(one_task(service, technique, deferrable=deferrable)).check()["train"]

    assert result.output == service.jobs[0].package_arn
    assert len(result.deferrals) == deferrable


@pytest.mark.parametrize("technique", ["DPO", "AgentRFT"])
def test_a_stage_starts_from_the_package_before_it(run_in_memory, service, technique):
    with DAG("chain") as dag:
        trainer(service, technique, model=trainer(service, task_id="sft").output)

    result = run_in_memory(dag).check()

    assert result["train"].xcom["job"]["source_model"] == service.jobs[0].package_arn == result["sft"].output


@both_apis
def test_jobs_are_tagged_with_their_task(run_in_memory, service, technique):
    result = run_in_memory(one_task(service, technique, tags={"team": "support"})).check()

    wanted = {"airflow:dag-id": "one", "airflow:task-id": "train", "airflow:map-index": "-1", "team": "support"}
    assert service.jobs[0].tags.items() >= (wanted | {"airflow:run-id": result.run_id}).items()


def test_each_agent_job_writes_to_its_own_prefix(run_in_memory, service):
    run_in_memory(one_task(service, "AgentRFT")).check()

    [job] = service.jobs
    assert job.document["OutputDataConfig"]["S3OutputPath"] == f"{service.output_path.rstrip('/')}/{job.name}/"


def test_mapped_tasks_get_a_job_each(run_dag, service):
    with DAG("sweep") as dag:
        SFTOperator.partial(**arguments(service, "SFT")).expand(hyperparameters=[{"max_epochs": n} for n in (1, 2, 3)])

    results = run_dag(dag).check().mapped("train")

    epochs = {job.package_arn: job.request["HyperParameters"]["max_epochs"] for job in service.jobs}
    assert [epochs[result.output] for result in results] == ["1", "2", "3"]


def test_default_args_reach_every_trainer(run_in_memory, service):
    shared = arguments(service, "SFT", accept_eula=True, training_type="FULL", region_name=service.region)
    del shared["task_id"]
    with DAG("shared", default_args=shared) as dag:
        SFTOperator(task_id="train")

    run_in_memory(dag).check()

    config = service.jobs[0].request["ServerlessJobConfig"]
    assert config["AcceptEula"] is True
    assert "Peft" not in config


@both_apis
def test_without_waiting_the_task_ends_while_the_job_runs(run_in_memory, service, technique):
    service.default_outcome = Outcome(hold=True)

    result = run_in_memory(one_task(service, technique, wait_for_completion=False)).check()["train"]

    [job] = service.running
    assert (result.xcom["job_arn"], result.xcom["job"]["status"]) == (job.arn, "InProgress")
    assert not {"return_value", "output_model_package_arn"} & result.xcom.keys()


@both_apis
def test_a_plan_creates_nothing_and_can_be_submitted_later(run_dag, service, technique):
    with DAG("plan") as dag:
        trainer(service, technique, plan_only=True) >> task(task_id="next")(lambda: None)()

    planned = run_dag(dag)

    assert planned.states == {"train": "skipped", "next": "skipped"}
    assert not service.calls_to("Create*") + service.calls_to("Put*")
    with DAG("submit") as dag:
        SubmitJobOperator(task_id="submit", step_args=planned["train"].xcom["step_args"], poll_interval=0.05)
    assert run_dag(dag).check()["submit"].output == service.jobs[0].package_arn


def test_environment_variables_stay_out_of_xcom_logs_and_state(run_dag, service):
    request = service.sample_request("Training", "x") | {"Environment": {"HF_TOKEN": "hf_very_secret"}}
    service.quotas["training"] = 1
    [blocker] = service.add_jobs(1, "Training")
    service.after("CreateTrainingJob", lambda _: blocker.complete(), times=1)
    with DAG("secret") as dag:
        for name, plan_only in (("plan", True), ("run", False)):
            step_args = {"operation": "CreateTrainingJob", "request": request}
            SubmitJobOperator(task_id=name, step_args=step_args, plan_only=plan_only, poll_interval=0.05)

    result = run_dag(dag)

    assert result.states == {"plan": "skipped", "run": "success"}
    assert service.jobs[-1].request["Environment"] == {"HF_TOKEN": "hf_very_secret"}
    for each in result.tasks.values():
        assert "hf_very_secret" not in json.dumps([each.xcom, each.store, each.deferrals, each.log])


def test_the_package_goes_into_outlet_events(run_dag, service):
    result = run_dag(one_task(service, outlets=[Asset("model")])).check()["train"]

    assert result.asset_events == [{"model_package_arn": service.jobs[0].package_arn, "job_arn": service.jobs[0].arn}]


def test_the_log_tells_changes_and_not_polls(run_in_memory, service, unpaced):
    service.default_outcome = Outcome(hold=True, steps=100)
    once_watched(service, lambda job: job.step(25), looks=3)
    once_watched(service, lambda job: job.complete(), looks=30)

    log = run_in_memory(one_task(service, poll_interval=0.01)).check()["train"].log

    assert log.count("step 25 of 100 (25%)") == 1
    assert 2 <= log.count(f"{service.jobs[0].name}: ") <= 6


@both_apis
def test_a_failure_names_the_job_the_reason_and_the_log(run_in_memory, service, technique):
    service.default_outcome = Outcome(hold=True)
    once_watched(service, lambda job: (job.log("row 7 is bad"), job.fail("ClientError: bad rows", package=True)))

    result = run_in_memory(one_task(service, technique, retries=2))["train"]

    [job] = service.jobs
    assert (result.state, result.tries) == ("failed", 1)
    assert isinstance(result.error, errors.JobFailedError)
    assert all(text in str(result.error) for text in (job.name, "ClientError: bad rows", "row 7 is bad"))
    assert job.package_arn
    assert not {"return_value", "output_model_package_arn"} & result.xcom.keys()


def test_the_callers_dicts_are_left_alone(run_in_memory, service):
    given = {
        "hyperparameters": {"max_epochs": "3", "seed": ""},
        "request_overrides": {"OutputDataConfig": {"CompressionType": "NONE"}},
    }
    before = copy.deepcopy(given)

    run_in_memory(one_task(service, **given)).check()

    assert given == before
    assert service.jobs[0].request["OutputDataConfig"] == {
        "S3OutputPath": service.output_path,
        "CompressionType": "NONE",
    }


@both_apis
def test_reuse_follows_the_request_and_the_data(run_in_memory, service, technique):
    def package(**changes):
        return run_in_memory(one_task(service, technique, **changes)).check()["train"].output

    first = package()
    assert (package(reuse=True, tags={"week": "2"}), len(service.jobs)) == (first, 1)
    assert package(reuse=True, hyperparameters={"global_batch_size": 32, "lora_rank": 16}) != first
    uri = service.datasets[technique]
    service.put(uri, b"".join(reversed(service.read(uri).splitlines(keepends=True))))
    second = package(reuse=True)
    assert second != first
    assert package() != second


def test_a_failed_job_is_not_reused(run_in_memory, service):
    service.script(Outcome(failure="ClientError: no", package=True))
    run_in_memory(one_task(service))

    assert run_in_memory(one_task(service, reuse=True)).check()["train"].output == service.jobs[1].package_arn


def test_a_rejected_model_is_not_reused(run_in_memory, service):
    rejected = run_in_memory(one_task(service, reuse=True)).check()["train"].output
    service.client().update_model_package(ModelPackageArn=rejected, ModelApprovalStatus="Rejected")

    assert run_in_memory(one_task(service, reuse=True)).check()["train"].output != rejected
