"""The policies of docs/aws.md, held against the calls that the provider really makes and against IAM's action names."""

import json
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path

import boto3
import pytest
from airflow.sdk import DAG

import airflow_agentrft as rft
from airflow_agentrft.agents.search.tracking import tracking
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import KINDS
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.local.service.catalog import recipes
from airflow_agentrft.ui import actions
from tests.support.tasks import trainer

pytestmark = pytest.mark.usefixtures("libraries_unchecked")

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/aws.md").read_text()
AIRFLOW, API_SERVER, DOCTOR, TRUST, JOB = map(json.loads, re.findall(r"```json\n(.*?)```", GUIDE, re.DOTALL))
[REWARDS] = map(json.loads, re.findall(r"```json\n(.*?)```", (ROOT / "docs/rewards.md").read_text(), re.DOTALL))

OWN = "arn:aws:sagemaker:us-west-2:123456789012:"
AWS_BUCKETS = {recipes.BUCKET, "jumpstart-cache-prod-us-west-2"}
#: The action, where it is not named after the call.
ACTIONS = {
    "s3:ListObjectsV2": "s3:ListBucket",
    "lambda:Invoke": "lambda:InvokeFunction",
    "s3:HeadObject": "s3:GetObject",
    "service-quotas:GetServiceQuota": "servicequotas:GetServiceQuota",
    "mlflow:runs/get": "sagemaker-mlflow:GetRun",
    "mlflow:traces/search": "sagemaker-mlflow:SearchTraces",
    "mlflow:runs/create": "sagemaker-mlflow:CreateRun",
    "mlflow:runs/update": "sagemaker-mlflow:UpdateRun",
    "mlflow:runs/log-batch": "sagemaker-mlflow:LogBatch",
    "mlflow:metrics/get-history": "sagemaker-mlflow:GetMetricHistory",
    "mlflow:experiments/create": "sagemaker-mlflow:CreateExperiment",
    "mlflow:experiments/get-by-name": "sagemaker-mlflow:GetExperimentByName",
}
#: What a call acts on, by the first of these parameters that it has.
RESOURCES = {
    "TrainingJobName": OWN + "training-job/{TrainingJobName}",
    "JobName": OWN + "job/{JobCategory}/{JobName}",
    "HubContentName": "arn:aws:sagemaker:us-west-2:aws:hub-content/{HubName}/{HubContentType}/{HubContentName}",
    "modelIdentifier": "arn:aws:bedrock:us-west-2::foundation-model/{modelIdentifier}",
    "TrackingServerName": OWN + "mlflow-tracking-server/{TrackingServerName}",
    "logGroupName": "arn:aws:logs:us-west-2:123456789012:log-group:{logGroupName}:log-stream:any",
    **{name: f"{{{name}}}" for name in ("ModelPackageName", "ModelPackageArn", "ResourceArn", "Arn", "arn")},
}


def resource_of(call):
    if call.service == "s3":
        bucket = "jumpstart-cache-prod-us-west-2" if call.params["Bucket"] in AWS_BUCKETS else "acme"
        return f"arn:aws:s3:::{bucket}/{call.params['Key']}".removesuffix("/")
    if function := call.params.get("FunctionName"):
        return f"arn:aws:lambda:us-west-2:123456789012:function:{function.rpartition(':function:')[2]}"
    if (hub := call.params.get("HubName", "SageMakerPublicHub")) != "SageMakerPublicHub":
        content = call.params.get("HubContentName")
        return f"{OWN}hub-content/{hub}/{call.params['HubContentType']}/{content}" if content else f"{OWN}hub/{hub}"
    if group := call.params.get("ModelPackageGroupName"):
        kind = "model-package-group" if call.operation.endswith("Group") else "model-package"
        return f"{OWN}{kind}/{group.rpartition('/')[2]}"
    return next((form.format(**call.params) for name, form in RESOURCES.items() if name in call.params), "*")


def needs(calls):
    """Each action with its resource, also those that IAM checks on the side."""
    for call in calls:
        name, resource = f"{call.service}:{call.operation}", resource_of(call)
        if name != "sts:GetCallerIdentity":  # Needs no permission.
            yield ACTIONS.get(name, name), resource
        if call.service == "mlflow" and ":mlflow-app/" in resource:
            yield "sagemaker:CallMlflowAppApi", resource
        if call.params.get("Tags"):
            yield "sagemaker:AddTags", resource
        if "RoleArn" in call.params:
            yield "iam:PassRole", call.params["RoleArn"]
        if call.operation == "CreateFunction":
            yield "iam:PassRole", call.params["Role"]


def assert_fits(policy, calls, unchecked=()):
    needed = set(needs(calls))
    grants = {
        (each["Sid"], action): {
            need
            for need in needed
            if fnmatchcase(need[0], action) and any(fnmatchcase(need[1], pattern) for pattern in each["Resource"])
        }
        for each in policy["Statement"]
        for action in each["Action"]
        if each["Sid"] not in unchecked
    }
    assert needed.difference(*grants.values()) == set(), "These calls are not allowed."
    assert [grant for grant, uses in grants.items() if not uses] == [], "These actions are not used."


@pytest.fixture
def role(local_sagemaker):
    """The jobs' role as the guide describes it."""
    iam = local_sagemaker.client("iam")
    arn = iam.create_role(RoleName="agentrft-job", AssumeRolePolicyDocument=json.dumps(TRUST))["Role"]["Arn"]
    managed = iam.create_policy(PolicyName="job", PolicyDocument=json.dumps(JOB))["Policy"]["Arn"]
    iam.attach_role_policy(RoleName="agentrft-job", PolicyArn=managed)
    iam.put_role_policy(RoleName="agentrft-job", PolicyName="job", PolicyDocument=json.dumps(JOB))
    local_sagemaker.calls.clear()
    return arn


def panel_of(run, task_id):
    """The tab of a task that has ended, as it would be while the task waits."""
    from airflow_agentrft.ui import store

    view = store.read_task(*store.find_iterations("iam", run.run_id, task_id, -1))
    return replace(view, row=replace(view.row, state="deferred"), now=view.status.updated_at, owns_job=True)


def test_airflow_and_the_api_server_are_allowed_what_they_call_and_no_more(run_dag, local_sagemaker_with_mlflow, role):
    service = local_sagemaker_with_mlflow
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
        sft = trainer(service, task_id="sft", role=role, training_dataset=data, stop_when=stop_file)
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
        running = trainer(service, "AgentRFT", task_id="held_for_panel", **unwatched)
        running >> rft.StopOrphanedJobsOperator(task_id="sweep")
        on_server = {"mlflow_resource_arn": service.mlflow_tracking_server_arn}
        for technique, options in (("DPO", on_server), ("AgentRFT", {})):
            held = trainer(service, technique, task_id=f"held_{technique}", **unwatched, **options)
            rft.StopJobOperator(task_id=f"stop_{technique}", job=held.output["job_arn"])
        instance = {"training_image": "verl", "instance_type": "ml.g5.xlarge", "model_package_group": service.group}
        rft.VERLOperator(task_id="verl", model="a/b", training_dataset=service.datasets["RLVR"], **instance, **shared)

    run = run_dag(dag)
    # All that a prompt search asks of AWS, beyond its state file.
    with tracking(service.mlflow_app_arn, session=boto3.Session(), experiment="e", name="n", tags={}) as tracker:
        tracker.end("FINISHED", {"stop_reason": "none"})

    assert {name: state for name, state in run.states.items() if state != "success"} == {"fails": "failed"}
    assert_fits(AIRFLOW, service.calls)

    service.calls.clear()
    agent = panel_of(run, "held_for_panel")
    actions.mlflow_url(agent, None, "someone")
    actions.mlflow_url(panel_of(run, "held_DPO"), None, "someone")
    actions.stop_and_keep(agent, agent.job.arn, "someone")

    assert_fits(API_SERVER, service.calls, unchecked={"EnterMlflow", "BrowseMlflow"})


def test_the_doctor_is_allowed_its_calls_and_passes_the_documented_role(local_sagemaker, role, capsys):
    groups = ["--model-package-group", local_sagemaker.group, "--checkpoint-package-group", "local-checkpoints"]

    assert agentrft(["doctor", "--role", role, *groups, "--json"]) == 0
    assert {check["status"] for check in json.loads(capsys.readouterr().out)["checks"]} == {"ok"}
    agentrft(["doctor", "-t", "SFT", "--mlflow-resource-arn", local_sagemaker.mlflow_tracking_server_arn])
    agentrft(["doctor", "--role", role, "--judge"])

    assert_fits(DOCTOR, local_sagemaker.calls)


def test_registering_evaluators_is_allowed_what_it_calls_and_no_more(local_sagemaker):
    service = local_sagemaker
    shared = {"name": "sums", "dataset": service.datasets["RLVR"], "s3_output_path": service.output_path}
    function = {
        "reward_function": lambda row, answer: 1,
        "lambda_role": service.create_role("agentrft-reward", ["lambda"]),
    }

    def register(**source):
        operator = rft.RegisterEvaluatorOperator(task_id="register", aws_conn_id=None, **shared, **source)
        operator.render_template_fields({})
        operator.execute({})

    register(**function)
    register(judge_prompt="Score {{ response }}")
    register(lambda_arn=service.calls_to("Invoke")[0].params["FunctionName"])

    assert_fits(REWARDS, service.calls)


def test_every_action_exists_and_is_granted_on_a_resource_that_it_takes():
    """cfn-lint, which comes with moto, carries AWS's list of actions: a source apart from ours."""
    services = json.loads((files("cfnlint") / "data/AdditionalSpecs/Policies.json").read_text())

    def resource_types(action):
        prefix, name = action.split(":")
        service = services[prefix]
        matches = [entry for known, entry in service["Actions"].items() if fnmatchcase(known, name.lower())]
        assert matches, f"IAM has no action {action}."
        kinds = {kind for entry in matches for kind in entry.get("Resources", ())}
        return [form for kind in kinds for form in service["Resources"][kind]["ARNFormats"]]

    mentioned = re.findall(r"`([a-z3-]+:[A-Z]\w+)`", GUIDE)
    assert mentioned
    for action in mentioned:
        resource_types(action)
    for statement in (each for policy in (AIRFLOW, API_SERVER, DOCTOR, JOB, REWARDS) for each in policy["Statement"]):
        for action in statement["Action"]:
            forms = [re.sub(r"\$\{\w+\}", "[^:]*", form) for form in resource_types(action)]
            granted = [f"{arn}:log-stream:any" if ":logs:" in arn else arn for arn in statement["Resource"]]
            fits = any(re.fullmatch(form, arn) for form in forms for arn in granted)
            assert fits or granted == ["*"], (action, forms)


def test_the_guide_names_the_examples_variables_and_the_quota_codes():
    examples = "".join(path.read_text() for path in (ROOT / "dags").glob("*.py"))
    table = GUIDE.partition("## Variables")[2].partition("## Permissions")[0]

    assert set(re.findall(r"`(agentrft_\w+)`", table)) == set(re.findall(r"var\.value\.(?:get\(')?(\w+)", examples))
    assert set(re.findall(r"L-\w{8}", GUIDE)) == {
        quota.code for kind in KINDS for quota in api_of(kind).quotas.values()
    }
