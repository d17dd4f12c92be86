import json
from pathlib import Path

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import ScoreThreshold, Timeout, VERLOperator, errors
from airflow_agentrft.jobs.requests.verl import launch
from airflow_agentrft.local.demo.examples import examples_folder, seed_examples
from airflow_agentrft.local.service import Outcome

IMAGE = "123456789012.dkr.ecr.us-west-2.amazonaws.com/verl:0.9.1"


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


def verl(service, **changes):
    arguments = {
        "task_id": "verl",
        "model": "Qwen/Qwen3-8B",
        "training_dataset": service.datasets["RLVR"],
        "training_image": IMAGE,
        "instance_type": "ml.p4d.24xlarge",
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "poll_interval": 0.05,
    }
    return VERLOperator(**arguments | changes)


def one_task(service, **changes):
    with DAG("one") as dag:
        verl(service, **changes)
    return dag


def channels(job):
    return {each["ChannelName"]: each["DataSource"]["S3DataSource"]["S3Uri"] for each in job.request["InputDataConfig"]}


class Saves:
    """A back end that leaves these files in the model folder, and then runs until it is stopped or ends at once."""

    label = "scripted"

    def __init__(self, files, *, until_stopped=False):
        self.files, self.seconds = files, 60 * until_stopped

    def run(self, job):
        job.save_model(self.files)
        job.wait(self.seconds)


def test_the_example_returns_its_model_and_registers_it(run_dag, local_sagemaker_with_mlflow, service):
    variables = seed_examples(service) | {"agentrft_verl_image": IMAGE}

    result = run_dag(examples_folder() / "verl_grpo.py", variables=variables).check()["grpo"]

    [job], [package] = service.jobs, service.packages()
    assert result.output == package.description["SourceUri"] == job.artifacts.model_uri
    assert result.xcom["output_model_package_arn"] == package.arn
    assert result.xcom["job"]["mlflow_run_id"] == job.mlflow_run.id
    assert len(result.deferrals) == 1
    assert "critic/rewards/mean" in result.log


def test_the_job_gets_the_script_and_every_override(run_dag, service, verl_configs):
    template = "a long line\n" * 30 + "end"
    reward = service.put("s3://code/reward.py", "def compute_score(): ...")
    config = {"actor_rollout_ref.model.custom_chat_template": template, "trainer.logger": ["console"]}
    given = {"config": config, "channels": {"reward": reward}, "instance_count": "{{ 1 + 1 }}"}

    run_dag(one_task(service, **given, verl_config_dir=verl_configs)).check()

    [job] = service.jobs
    code, algorithm = channels(job)["agentrft"], job.request["AlgorithmSpecification"]
    assert algorithm["ContainerEntrypoint"] == ["python3", "/opt/ml/input/data/agentrft/launch.py"]
    assert service.read(f"{code}launch.py") == Path(launch.__file__).read_bytes()
    assert json.loads(service.read(code + launch.OVERFLOW)) == [f'{next(iter(config))}="{template}"']
    assert {"trainer.nnodes=2", 'actor_rollout_ref.model.path="Qwen/Qwen3-8B"'} < set(algorithm["ContainerArguments"])
    assert (job.request["ResourceConfig"]["InstanceCount"], channels(job)["reward"]) == (2, reward)
    assert "Environment" not in job.request
    assert service.packages() == []


def test_a_job_can_start_from_the_model_of_another(run_in_memory, service):
    service.backend = Saves({"config.json": b"{}"})
    with DAG("chain") as dag:
        verl(service, model=verl(service, task_id="first").output)

    result = run_in_memory(dag).check()

    assert channels(service.jobs[1])["model"] == result["first"].output + "/"
    assert "Airflow will not see its metrics" in result["first"].log


def test_a_retry_resumes_and_a_clear_starts_afresh(run_dag, local_sagemaker_with_mlflow, service):
    service.script(Outcome(failure=Outcome.CAPACITY))

    run_dag(one_task(service, retries=1)).check().clear("verl").check()

    for place in ("CheckpointConfig", "Environment"):
        failed, resumed, fresh = (job.request[place] for job in service.jobs)
        assert failed == resumed != fresh


def test_stop_when_reads_the_jobs_metrics_and_keeps_its_model(run_in_memory, local_sagemaker_with_mlflow, service):
    service.script(Outcome(hold=True, step_seconds=0.1, metrics={"critic/rewards/mean": [0.1, 0.2, 0.9]}))

    result = run_in_memory(one_task(service, stop_when=ScoreThreshold("critic/rewards/mean", 0.8))).check()["verl"]

    [job] = service.jobs
    assert (job.status, result.output) == ("Stopped", job.artifacts.model_uri)
    assert "reached 0.9 at step 3" in result.xcom["job"]["stop_reason"]


def test_no_job_starts_while_its_stop_condition_would_be_blind(run_in_memory, service):
    result = run_in_memory(one_task(service, stop_when=ScoreThreshold("critic/rewards/mean", 0.8), retries=1))["verl"]

    assert (result.state, result.tries, service.jobs) == ("failed", 2, [])
    assert service.mlflow_app_arn in str(result.error)


def test_half_a_model_is_not_handed_on(run_in_memory, service):
    service.backend = Saves({launch.INCOMPLETE: b"", "config.json": b"{}"}, until_stopped=True)

    result = run_in_memory(one_task(service, stop_when=Timeout(0.1), model_package_group=service.group, retries=1))[
        "verl"
    ]

    assert isinstance(result.error, errors.JobStoppedError)
    assert "before it had merged a model" in str(result.error)
    assert (result.output, result.tries, service.packages()) == (None, 1, [])


def test_a_failed_registration_costs_no_second_job_or_package(run_dag, service, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    outage = service.inject("lost_reply", "CreateModelPackage")
    first = run_dag(one_task(service, model_package_group=service.group))
    assert "registers it without training again" in str(first["verl"].error)

    outage.clear()
    result = first.clear("verl").check()["verl"]

    [package] = service.packages()
    assert (result.xcom["output_model_package_arn"], len(service.jobs)) == (package.arn, 1)


def test_plan_only_writes_nothing_and_shows_no_secret(run_in_memory, service):
    result = run_in_memory(one_task(service, plan_only=True, environment={"HF_ACCESS": "hf_abc123"}))["verl"]

    assert result.state == "skipped"
    assert "HF_ACCESS" in result.xcom["step_args"]["request"]["Environment"]
    assert "hf_abc123" not in f"{result.xcom} {result.store} {result.log}"
    calls = {call.operation for call in service.calls}
    of_the_role = {"GetCallerIdentity", "GetRole", "ListRolePolicies", "GetRolePolicy", "ListAttachedRolePolicies"}
    assert calls == {"ListObjectsV2", "GetObject", "ListMlflowApps", "GetProducts", *of_the_role}


def test_all_mistakes_are_reported_before_anything_is_made(run_dag, service, verl_configs):
    mistakes = {
        "training_dataset": (service.put("s3://data/rows.csv"), "holds no file that verl reads"),
        "validation_dataset": ("s3://no-such-bucket/v.jsonl", "bucket does not exist"),
        "model": (service.add_package(), "model must be a Hugging Face id"),
        "channels": ({"reward": "s3://data/absent.py"}, "channels: reward"),
        "instance_count": (0, "instance_count"),
        "config": ({"trainer.total_epoch": 2}, "Did you mean trainer.total_epochs"),
        "model_package_group": ("absent", "create-model-package-group"),
        "environment": ({"A B": "1"}, "environment: 'A B'"),
    }
    given = {name: value for name, (value, _) in mistakes.items()}

    result = run_dag(one_task(service, **given, verl_config_dir=verl_configs, retries=1))["verl"]

    assert result.tries == 1
    assert len(result.error.problems) == len(mistakes)
    for _, words in mistakes.values():
        assert words in str(result.error)
    assert service.calls_to("Put*") == service.calls_to("Create*") == []


def test_a_condition_on_metrics_is_refused_with_an_mlflow_that_cannot_be_read(run_in_memory, service):
    own = {"MLFLOW_TRACKING_URI": "https://mlflow.example"}

    result = run_in_memory(one_task(service, environment=own, stop_when=ScoreThreshold("critic/rewards/mean", 0.8)))[
        "verl"
    ]

    assert ("MLflow on SageMaker" in str(result.error), service.jobs) == (True, [])


def test_airflow_stores_no_value_of_the_environment(run_dag, service):
    from airflow.models.renderedtifields import RenderedTaskInstanceFields
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with DAG("secrets") as dag:
        project = task(lambda: "support", task_id="project")()
        verl(service, environment={"WANDB_KEY": "written-out", "HF": "{{ var.value.hub }}", "PROJECT": project})
        verl(service, task_id="whole", environment="{{ var.json.all }}")

    run = run_dag(dag, variables={"hub": "looked-up", "all": {"WANDB_KEY": "in-a-dict"}}).check()

    sent = sorted(job.request["Environment"]["WANDB_KEY"] for job in service.jobs)
    ours = service.job(run["verl"].xcom["job_arn"]).request["Environment"]
    assert (sent, ours["HF"], ours["PROJECT"]) == (["in-a-dict", "written-out"], "looked-up", "support")
    with create_session() as session:
        stored = str([row.rendered_fields for row in session.scalars(select(RenderedTaskInstanceFields))])
        assert "'WANDB_KEY': '***'" in stored
        stored += str([row.data for row in session.scalars(select(SerializedDagModel))])
    stored += "".join(f"{each.xcom} {each.store} {each.log}" for each in run.tasks.values())
    assert [secret for secret in ("written-out", "looked-up", "in-a-dict") if secret in stored] == []


def test_a_retry_does_not_resume_checkpoints_of_data_that_was_replaced(run_in_memory, service):
    rows = service.read(service.datasets["RLVR"])
    service.script(Outcome(failure=Outcome.CAPACITY))
    service.after("CreateTrainingJob", lambda _: service.put(service.datasets["RLVR"], rows + rows), times=1)

    run_in_memory(one_task(service, retries=1)).check()

    failed, fresh = (job.request["CheckpointConfig"] for job in service.jobs)
    assert failed != fresh
