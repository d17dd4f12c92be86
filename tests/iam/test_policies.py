"""The stack's policies allow every call that the provider makes, and each of their actions is used."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import boto3
import pytest
from airflow.sdk import DAG

import airflow_agentrft as rft
from airflow_agentrft import errors
from airflow_agentrft.agents.search.tracking import tracking
from airflow_agentrft.aws.permissions import permissions
from airflow_agentrft.aws.stack import Stack, template
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.datasets.storage import store
from airflow_agentrft.local.service import DeploymentOutcome, Outcome
from airflow_agentrft.serving.inventory import deployments_of
from airflow_agentrft.ui import actions
from tests.iam.calls import ACCOUNT, Policies, filled_in
from tests.serving.tasks import NOVA, QWEN, Tasks, silent
from tests.support.tasks import trainer

pytestmark = pytest.mark.usefixtures("libraries_unchecked")


def statements_of(role):
    return {sid for sid, grant in permissions().allow.items() if role in grant.roles}


ADMIN = f"arn:aws:iam::{ACCOUNT}:role/admin"
#: Which test must use each statement. A new statement of Airflow's falls to the test of training.
REWARDS = {"RewardFunctions", "PassTheRewardRole", "RegisterEvaluators"}
DEPLOYING = {"Endpoints", "ListAndPriceEndpoints", "PassTheServingRole", "Bedrock", "CreateAndListInBedrock"}
FINDING = {"FindDeployments"}
CHECKING = {"CheckRoles", "CheckTheBucket", "CheckTheAccount"}
ON_A_SERVER = {"CheckTheMlflowServer", "OpenTheMlflowServer"}
TRAINING = statements_of("airflow") - REWARDS - DEPLOYING - FINDING - CHECKING - ON_A_SERVER
#: tests/ui/test_models.py holds these against the Models page.
MODELS_PAGE = {"Registry", "FindDeployments", "AddUpJobs", "ReadOrigins"}
#: MLflow's own pages make the calls of the last two.
PANEL = statements_of("api_server") - ON_A_SERVER - MODELS_PAGE - {"EnterMlflow", "BrowseMlflow"}


@pytest.fixture
def role(local_sagemaker):
    return local_sagemaker.create_role("agentrft-job")


def panel_of(run, task_id):
    """The tab of a task that has ended, as it would be while the task waits."""
    from airflow_agentrft.ui import store

    view = store.read_task(*store.find_iterations("iam", run.run_id, task_id, -1))
    return replace(view, row=replace(view.row, state="deferred"), now=view.status.updated_at, owns_job=True)


def test_training_and_the_panel(run_dag, local_sagemaker_with_mlflow, role, tmp_path):
    service = local_sagemaker_with_mlflow
    key = f"arn:aws:kms:{service.region}:{ACCOUNT}:key/1234abcd-12ab-34cd-56ef-1234567890ab"
    service.script(Outcome(failure="ClientError: bad data"), name="fails")
    service.script(*[Outcome(hold=True)] * 3, name="held")
    shared = {"role": role, "s3_output_path": service.output_path, "poll_interval": 0.05}
    unwatched = {"role": role, "wait_for_completion": False, "reuse": True}
    with DAG("iam") as dag:
        rft.PrepareDatasetOperator(
            task_id="prepare",
            sources=service.datasets["SFT"],
            technique="SFT",
            destination=f"{service.output_path}/prepared",
            model=service.model,
        )
        data = service.add_dataset("sums", service.datasets["SFT"])
        stop_file = rft.StopFile(f"s3://{service.bucket}/stop")
        sft = trainer(service, task_id="sft", role=role, training_dataset=data, stop_when=stop_file, kms_key_id=key)
        judge = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
        rft.ModelEvaluationOperator(
            task_id="score", model=sft.output, dataset=service.datasets["Evaluation"], **judge, **shared
        )
        tasks = service.put(f"s3://{service.bucket}/tasks.jsonl", [{"prompt": "Reset my key."}])
        rft.AgentEvaluationOperator(
            task_id="play", model=service.model, agent_env=service.lambda_arn, dataset=tasks, **shared
        )
        promote = rft.PromoteModelOperator(task_id="promote", model=sft.output)
        promote >> rft.LatestModelOperator(task_id="latest", model_package_group=service.group)
        trainer(service, "AgentRFT", task_id="fails", role=role)
        trainer(service, "AgentRFT", task_id="no_such_agent", role=role, agent_env="local_agent-9876543210")
        running = trainer(service, "AgentRFT", task_id="held_for_panel", **unwatched)
        sweep = running >> rft.StopOrphanedJobsOperator(task_id="sweep")
        for technique in ("DPO", "AgentRFT"):
            held = trainer(service, technique, task_id=f"held_{technique}", **unwatched)
            # The sweep reads a job's tags only while the job runs.
            held >> sweep >> rft.StopJobOperator(task_id=f"stop_{technique}", job=held.output["job_arn"])
        instance = {"training_image": "verl", "instance_type": "ml.g5.xlarge", "model_package_group": service.group}
        rft.VERLOperator(task_id="verl", model="a/b", training_dataset=service.datasets["RLVR"], **instance, **shared)

    run = run_dag(dag)
    # All that a prompt search asks of AWS, beyond its state file.
    with tracking(service.mlflow_app_arn, session=boto3.Session(), experiment="e", name="n", tags={}) as tracker:
        tracker.end("FINISHED", {"stop_reason": "none"})
    (large := tmp_path / "large").write_bytes(bytes(9 * 2**20))
    store(large, f"{service.output_path}/large", service.client("s3"), None)

    assert {name for name, state in run.states.items() if state != "success"} == {"fails", "no_such_agent"}
    Policies(service, "Airflow", extras={"agents", "judges", "verl"}, key=key).check(TRAINING)

    service.calls.clear()
    agent = panel_of(run, "held_for_panel")
    actions.mlflow_url(agent, None, "someone")
    actions.mlflow_url(panel_of(run, "held_DPO"), None, "someone")
    actions.stop_and_keep(agent, agent.job.arn, "someone")

    Policies(service, "ApiServer", extras={"agents"}).check(PANEL)


def test_a_tracking_server_in_place_of_the_app(local_sagemaker_with_mlflow, role, run_in_memory):
    service = local_sagemaker_with_mlflow
    server = service.mlflow_tracking_server_arn
    with DAG("server") as dag:
        trainer(service, task_id="sft", role=role, mlflow_resource_arn=server)

    run_in_memory(dag).check()
    agentrft(["doctor", "-t", "SFT", "--mlflow-resource-arn", server])
    rft.CustomizationHook(None).get_mlflow_url(service.jobs[0].arn)

    Policies(service, "Airflow", "ApiServer", mlflow=server).check(ON_A_SERVER)


def test_the_commands(local_sagemaker, role):
    service = local_sagemaker
    service.add_package()
    jobs = [service.add_jobs(1, kind=kind)[0] for kind in ("SFT", "AgentRFT")]
    service.calls.clear()

    agentrft(["doctor", "--role", role, "--judge"])
    for line in ("jobs list", "cost", f"models list {service.group}", f"models show {service.group}/1"):
        assert agentrft(line.split()) == 0
    for job in jobs:
        for command in ("show", "logs", "stop --wait", "delete"):
            assert agentrft(["jobs", *command.split(), job.arn]) == 0

    Policies(service, "Airflow", "Person", extras={"agents"}).check(statements_of("person"))


def test_the_commands_for_data_and_for_following_jobs(local_sagemaker):
    service = local_sagemaker
    job = service.add_jobs(1, kind="SFT")[0]
    job.complete()
    rows = [{"prompt": f"Order {number}?", "completion": "It has left."} for number in range(200)]
    data = service.put(f"s3://{service.bucket}/chats.jsonl", rows)
    service.calls.clear()

    for line in (
        f"prepare {data} -t SFT --destination {service.output_path}/prepared",
        f"validate {service.datasets['SFT']} --technique SFT",
        f"jobs watch {job.arn}",
    ):
        assert agentrft(line.split()) == 0

    Policies(service, "Airflow").check()


def test_a_plan_that_checks_a_role(service, role, run_in_memory):
    iam = service.client("iam")
    document = '{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "logs:*", "Resource": "*"}]}'
    managed = iam.create_policy(PolicyName="job", PolicyDocument=document)["Policy"]["Arn"]
    iam.attach_role_policy(RoleName="agentrft-job", PolicyArn=managed)
    iam.put_role_policy(RoleName="agentrft-job", PolicyName="local", PolicyDocument=document)
    service.calls.clear()
    with DAG("plan", default_args={"plan_only": True, "role": role}) as dag:
        trainer(service, task_id="sft", role=role, mlflow_resource_arn=service.mlflow_app_arn)
        rft.DeployEndpointOperator(task_id="deploy", model=service.add_package(), endpoint_name="support")

    run_in_memory(dag)

    Policies(service, "Airflow").check(CHECKING)


def test_the_doctor_finds_no_fault_with_the_stacks_roles_for_the_readmes_dags(service, tmp_path, capsys):
    stack = Stack(bucket=service.bucket, group="local", endpoint="support", mlflow=service.mlflow_app_arn)
    resources, iam = template(stack)["Resources"], service.client("iam")
    for name in ("JobRole", "RewardRole"):
        role = filled_in(resources[name]["Properties"], **{"AWS::Region": service.region})
        trusted, allowed = role["AssumeRolePolicyDocument"], role["Policies"][0]["PolicyDocument"]
        iam.create_role(RoleName=role["RoleName"], AssumeRolePolicyDocument=json.dumps(trusted))
        iam.put_role_policy(RoleName=role["RoleName"], PolicyName="stack", PolicyDocument=json.dumps(allowed))
    service.create_group("local")
    service.put(f"s3://{service.bucket}/chats/monday.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    dags = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    outputs = f'group": "local", "mlflow_resource_arn": "{stack.mlflow}"'
    dags = dags.replace("acme", stack.bucket).replace('group": "support"', outputs)
    (file := tmp_path / "support.py").write_text(dags)
    service.calls.clear()

    assert agentrft(["doctor", str(file), "--json"]) == 0

    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {each["status"] for each in checks if each["check"].startswith("role")} == {"ok"}, checks
    Policies(service, "Airflow").check()


def test_registering_evaluators(local_sagemaker):
    service = local_sagemaker
    shared = {"name": "sums", "dataset": service.datasets["RLVR"], "s3_output_path": service.output_path}

    def register(**source):
        operator = rft.RegisterEvaluatorOperator(task_id="register", aws_conn_id=None, **shared, **source)
        operator.render_template_fields({})
        operator.execute({})

    register(reward_function=lambda row, answer: 1, lambda_role=service.create_role("agentrft-reward", ["lambda"]))
    register(judge_prompt="Score {{ response }}")
    register(lambda_arn=service.calls_to("Invoke")[0].params["FunctionName"])

    Policies(service, "Airflow").check(REWARDS)


@pytest.fixture
def tasks(service, monkeypatch):
    monkeypatch.setattr(service, "region", "us-east-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    service.create_group(service.group)
    return Tasks(service, rft.CustomizationHook(None))


def test_deploying(service, tasks):
    role = {"role": service.create_role("agentrft-serving", ["sagemaker", "bedrock"])}
    with pytest.raises(errors.SmokeTestError):
        tasks.bedrock(service.add_package(model=NOVA, answers=silent), **role).run()
    service.script_deployment(DeploymentOutcome(failure="The weights are damaged."), kind="import")
    with pytest.raises(errors.DeploymentFailedError, match="damaged"):
        tasks.bedrock(service.add_package(model=QWEN), **role).run()
    for model in (QWEN, QWEN, NOVA, NOVA):
        tasks.bedrock(service.add_package(model=model), keep=1, **role).run()
    for instance in (None, None, "ml.p5.48xlarge"):
        tasks.endpoint(service.add_package(), instance_type=instance, **role).run()
    service.script_deployment(*[DeploymentOutcome(alarm=True)] * 5)
    with pytest.raises(errors.DeploymentFailedError, match="container's log"):
        tasks.endpoint(service.add_package(), alarms=["5xx"], **role).run()
    service.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId="inference-component/support-model",
        ScalableDimension="sagemaker:inference-component:DesiredCopyCount",
    )
    service.calls.pop()
    tasks.delete().run()

    Policies(service, "Airflow", extras={"bedrock"}).check(DEPLOYING)


def test_rolling_back_an_endpoint(service, tasks, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.registry.endpoint_rollback.POLL_SECONDS", 0.02)
    role = service.create_role("agentrft-serving")
    for _ in range(2):
        tasks.endpoint(service.add_package(approval="Approved"), role=role).run()
    service.calls.clear()

    assert agentrft(["models", "rollback", service.group, "--endpoint", "support"]) == 0

    Policies(service, "Airflow").check()


def test_finding_where_a_model_serves_needs_no_option(service, tasks):
    package = service.add_package(model=NOVA)
    tasks.bedrock(package).run()
    tasks.serving()
    service.calls.clear()

    deployments_of(tasks.hook.aws, package)
    assert agentrft(["endpoints", "list"]) == 0
    assert agentrft(["endpoints", "show", "support"]) == 0

    Policies(service, "Airflow").check(FINDING)


@pytest.mark.parametrize(
    ("service_name", "operation", "parameters"),
    [
        ("s3", "get_object", {"Bucket": "payroll", "Key": "a"}),
        ("sagemaker", "list_model_packages", {"ModelPackageGroupName": "locally-made"}),
        ("sagemaker", "delete_endpoint", {"EndpointName": "billing"}),
        (
            "sagemaker",
            "create_model",
            {"ModelName": "support", "ExecutionRoleArn": ADMIN},
        ),
        ("sagemaker", "delete_model_package_group", {"ModelPackageGroupName": "local-other"}),
    ],
)
def test_what_lies_outside_the_stack_is_not_allowed(local_sagemaker, service_name, operation, parameters):
    client = local_sagemaker.client(service_name)
    with suppress(client.exceptions.ClientError):
        getattr(client, operation)(**parameters)

    with pytest.raises(AssertionError, match="Not allowed"):
        Policies(local_sagemaker, "Airflow", "ApiServer", "Person").check()
