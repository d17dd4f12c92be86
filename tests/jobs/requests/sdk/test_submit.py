"""Real SDK trainers, through the operator, against the local service."""

import json

import pytest
from airflow.sdk import DAG, get_current_context, task

from airflow_agentrft import SubmitJobOperator
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service import Outcome


def dag_of(step_args, **options):
    with DAG("from_sdk") as dag:
        SubmitJobOperator(task_id="train", step_args=step_args, poll_interval=0.05, **options)
    return dag


@pytest.mark.parametrize("technique", ["SFT", "DPO", "RLAIF", "RLVR", "AgentRFT"])
def test_each_trainer_runs_as_one_job(local_sagemaker, run_in_memory, make_trainer, technique):
    dag = dag_of(lambda session: make_trainer(technique, session, base_job_name="sdks-own-name").train())
    assert local_sagemaker.calls == []
    result = run_in_memory(dag).check()["train"]
    (job,) = local_sagemaker.jobs
    assert (job.kind, job.status, result.output) == (technique, "Completed", job.package_arn)
    assert "sdks-own-name" not in job.name
    assert job.name in result.log


def test_a_model_trainer_runs_with_its_code(local_sagemaker, run_dag, script_trainer):
    result = run_dag(dag_of(script_trainer())).check()["train"]
    (job,) = local_sagemaker.jobs
    channels = {c["ChannelName"]: c["DataSource"]["S3DataSource"]["S3Uri"] for c in job.request["InputDataConfig"]}
    assert (job.status, result.output) == ("Completed", None)
    assert local_sagemaker.read(f"{channels['code']}/train.py") == b"print('one')\n"


def test_recipe_overrides_and_xcom_values_reach_the_job(local_sagemaker, run_in_memory, make_trainer):
    def step_args(session):
        epochs = get_current_context()["ti"].xcom_pull("choose")
        return make_trainer("SFT", session, overrides={"training_config": {"max_epochs": epochs}}).train()

    with DAG("from_sdk") as dag:
        task(lambda: 7, task_id="choose")() >> SubmitJobOperator(
            task_id="train", step_args=step_args, poll_interval=0.05
        )
    run_in_memory(dag).check()
    assert local_sagemaker.jobs[0].request["HyperParameters"]["max_epochs"] == "7"


@pytest.mark.parametrize(("edited", "jobs"), [(False, 1), (True, 2)])
def test_a_retry_adopts_the_job_unless_the_code_was_edited(
    local_sagemaker, run_dag, script_trainer, tmp_path, next_second, edited, jobs
):
    class DiesOnce(SubmitJobOperator):
        def result(self, context, job):
            if context["ti"].try_number == 1:
                next_second()
                if edited:
                    (tmp_path / "code" / "train.py").write_text("print('two')\n")
                raise ConnectionError("The worker was lost.")
            return super().result(context, job)

    with DAG("from_sdk") as dag:
        DiesOnce(task_id="train", step_args=script_trainer(), poll_interval=0.05, retries=1)
    assert run_dag(dag).check()["train"].tries == 2
    assert len(local_sagemaker.jobs) == jobs


@pytest.mark.usefixtures("default_role")
def test_every_call_is_made_as_the_tasks_connection(local_sagemaker, run_dag, make_trainer, monkeypatch):
    """The SDK reads the data, finds MLflow and registers the evaluator with clients of its own making."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    connection = {"conn_type": "aws", "login": "from-connection", "password": "testing"}
    connection["extra"] = {"region_name": local_sagemaker.region}
    reward = {"custom_reward_function": local_sagemaker.lambda_arn, "skip_reward_validation": True}

    def step_args(session):
        return make_trainer("RLVR", session, preset_reward_function=None, mlflow_resource_arn=None, **reward).train()

    run_dag(dag_of(step_args, aws_conn_id="ml"), connections={"ml": connection}).check()
    assert {call.access_key for call in local_sagemaker.calls} == {"from-connection"}
    # The Price List has no endpoint in us-west-2.
    assert {call.region for call in local_sagemaker.calls if call.operation != "GetProducts"} == {"us-west-2"}
    assert local_sagemaker.calls_to("ImportHubContent")


def test_a_mistake_fails_without_retries_or_a_job(local_sagemaker, run_in_memory, make_trainer):
    dag = dag_of(lambda session: make_trainer("SFT", session, hyperparameters={"max_epochs": 0}).train(), retries=2)
    result = run_in_memory(dag)["train"]
    assert (result.state, result.tries, local_sagemaker.jobs) == ("failed", 1, [])
    assert isinstance(result.error, InvalidInputError)
    assert "max_epochs" in str(result.error)


def test_waiting_for_a_slot_does_not_call_the_function_again(local_sagemaker, run_in_memory, make_trainer):
    local_sagemaker.quotas["customization"] = 1
    local_sagemaker.script(Outcome(hold=True))
    local_sagemaker.client().create_training_job(**local_sagemaker.sample_request("SFT", "other"))
    local_sagemaker.after("ListTrainingJobs", lambda call: local_sagemaker.job("other").complete(), times=1)
    sessions = []

    def step_args(session):
        sessions.append(session)
        return make_trainer("SFT", session).train()

    result = run_in_memory(dag_of(step_args)).check()["train"]
    assert "Waiting for a slot" in result.log
    assert (len(sessions), result.output) == (1, local_sagemaker.jobs[1].package_arn)


def test_an_mlflow_address_that_we_cannot_read_does_not_fail_the_job(local_sagemaker, run_in_memory, script_trainer):
    environment = {"MLFLOW_TRACKING_URI": "arn:aws:sagemaker:not-mlflow", "MLFLOW_RUN_ID": "1"}
    result = run_in_memory(dag_of(script_trainer(environment=environment))).check()["train"]
    assert "The job is not affected" in result.log


def test_data_mixing_reaches_the_job(local_sagemaker, run_in_memory, make_trainer, monkeypatch):
    """The mixing recipe comes with a subscription, so the test puts one in a hub of its own."""
    service, sagemaker = local_sagemaker, local_sagemaker.client()
    nova = {"HubContentType": "Model", "HubContentName": "nova-textgeneration-lite-v2"}
    document = json.loads(sagemaker.describe_hub_content(HubName="SageMakerPublicHub", **nova)["HubContentDocument"])
    spec = service.put(f"s3://{service.bucket}/mix.json", json.dumps({"nova_code_percent": {"default": 100}}))
    document["RecipeCollection"].append({"Name": "text_with_datamix", "SmtjOverrideParamsS3Uri": spec})
    sagemaker.create_hub(HubName="forge", HubDescription="Mixing")
    sagemaker.import_hub_content(
        HubName="forge", DocumentSchemaVersion="2.4.0", HubContentDocument=json.dumps(document), **nova
    )
    monkeypatch.setenv("SAGEMAKER_HUB_NAME", "forge")

    def step_args(session):
        from sagemaker.train.data_mixing_config import DataMixingConfig

        data = {"model": nova["HubContentName"], "training_dataset": service.datasets["NovaSFT"]}
        mix = DataMixingConfig(customer_data_percent=70)
        return make_trainer("SFT", session, data_mixing_config=mix, **data).train()

    run_in_memory(dag_of(step_args)).check()
    sent = service.jobs[0].request["HyperParameters"]
    assert (float(sent["customer_data_percent"]), float(sent["nova_code_percent"])) == (70, 100)


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
def test_a_ready_request_means_the_same_however_it_is_rendered(local_sagemaker, run_in_memory, native):
    request = local_sagemaker.sample_request("SFT", "dropped") | {
        "HyperParameters": {"max_epochs": "1", "merge_weights": "{{ false }}"},
        "StoppingCondition": {"MaxRuntimeInSeconds": "{{ 60 * 60 }}"},
        "EnableNetworkIsolation": "{{ true }}",
    }
    with DAG("ready", render_template_as_native_obj=native) as dag:
        step_args = {"operation": "CreateTrainingJob", "request": request}
        SubmitJobOperator(task_id="train", step_args=step_args, wait_for_completion=False)
    run_in_memory(dag).check()
    sent = local_sagemaker.calls_to("CreateTrainingJob")[0].params
    assert sent["HyperParameters"] == {"max_epochs": "1", "merge_weights": "False"}
    assert (sent["StoppingCondition"], sent["EnableNetworkIsolation"]) == ({"MaxRuntimeInSeconds": 3600}, True)
