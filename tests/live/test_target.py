"""`make test-aws` itself, pointed at the local service. That shows that it runs, and settles nothing about AWS."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_agentrft.aws.stack import Stack, template
from airflow_agentrft.local.service import Outcome
from tests.live.conftest import anonymous
from tests.serving.tasks import NOVA, leftovers

ROOT = Path(__file__).parents[2]


def deploy_stack(service):
    """moto creates no MLflow app or group, so this stack has only outputs, which name the service's resources."""
    values = {
        "Role": service.role_arn,
        "LambdaRole": service.role_arn,
        "S3OutputPath": f"s3://{service.bucket}/checks",
        "ModelPackageGroup": service.group,
        "MlflowResourceArn": service.mlflow_app_arn,
    }
    assert values.keys() <= template(Stack(bucket="acme", group="support", endpoint="support"))["Outputs"].keys()
    body = {"Resources": {}, "Outputs": {key: {"Value": value} for key, value in values.items()}}
    service.client("cloudformation").create_stack(StackName="agentrft", TemplateBody=json.dumps(body))
    service.client("s3").put_bucket_versioning(Bucket=service.bucket, VersioningConfiguration={"Status": "Enabled"})
    service.calls.clear()


@pytest.fixture
def make_test_aws(local_sagemaker, tmp_path, monkeypatch):
    service = local_sagemaker
    deploy_stack(service)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(service, "region", "us-east-1")
        nova_package, in_us_east_1 = (
            service.add_package(service.create_group("nova"), model=NOVA),
            service.custom_models,
        )
    settings = {
        "AGENTRFT_REPORT": str(tmp_path / "report.md"),
        "AGENTRFT_POLL_SECONDS": "0.05",
        "AGENTRFT_BEDROCK_ROLE": service.role_arn,
        "AGENTRFT_NOVA_PACKAGE": nova_package,
        "AGENTRFT_INSTANCE_TYPE": "ml.g5.12xlarge",
        "AGENTRFT_AGENT_ENV": service.agent_arn,
        "AGENTRFT_AGENT_DATASET": service.put("s3://acme/prompts.jsonl", [{"prompt": f"Task {n}"} for n in range(64)]),
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    assert environment["AWS_ENDPOINT_URL"] == service.url
    started = []

    def start(answer, selection="test_"):
        options = f"PYTEST_ARGS=-o cache_dir={tmp_path / 'cache'} --basetemp {tmp_path / 'replies'} -k {selection}"
        command = ["make", "-o", f"{sys.prefix}/.installed", f"DEV={sys.prefix}", options, "test-aws"]
        command.append("STACK=agentrft")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=ROOT, env=environment | settings, process_group=0, **pipes))
        started[-1].stdin.write(answer)
        started[-1].stdin.flush()
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
    assert in_us_east_1.models + in_us_east_1.deployments == []


def assert_clean(service):
    assert leftovers(service) + service.imports.models == []
    assert [job for job in service.jobs if job.status != "Deleting"] == []
    assert service.registry.groups.keys() == {service.group, service.checkpoint_group}
    assert (
        service.client("s3")
        .list_object_versions(Bucket=service.bucket, Prefix="checks")
        .keys()
        .isdisjoint({"Versions"})
    )
    assert [each for each in service.client("lambda").list_functions()["Functions"] if "reward" in str(each)] == []


def test_it_runs_the_documented_checks_and_cleans_up(make_test_aws, local_sagemaker_with_mlflow, tmp_path):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(quality=0.7), Outcome(quality=1), name="loop", kind="SFT")
    service.quotas = dict.fromkeys(["customization", "evaluation", "AgentRFT", "AgentRFTEvaluation"], 1)
    service.script(Outcome(hold=True), Outcome(hold=True), name="stopped")
    service.before("DescribeJob", lambda call: service.job(call.job_name).step(2), times=1).job = "agent-stopped"

    process = make_test_aws(f"{service.account_id}\nml.g5.12xlarge\nml.g5.12xlarge\nimport\nnova\n")
    output = process.communicate()[0]

    assert (process.returncode, "skipped" in output) == (0, False), output
    documented = re.findall(r"`(test_\w+)`", (ROOT / "docs/reference/assumptions.md").read_text())
    assert set(re.findall(r"::(test_\w+)", output)) == set(documented)
    announced = sum(map(int, re.findall(r"^- (\d+) ", output, re.MULTILINE)))
    assert announced == sum(call.code == "OK" for call in service.calls_to("Create*Job", service="sagemaker"))
    assert "batch" not in output.replace("batch_size", ""), "The dataset check warns that a split is under a batch."
    assert re.search(r"The most that it can cost is \$[\d,]+:", output)
    assert set(re.findall(r"- passed: (test_\w+)", (tmp_path / "report.md").read_text())) == set(documented)
    assert_clean(service)


def test_it_creates_nothing_without_the_accounts_number(make_test_aws, local_sagemaker):
    process = make_test_aws("yes\n")

    assert "Nothing was created" in process.communicate()[0]
    assert process.returncode
    assert [call for call in local_sagemaker.calls if not call.operation.startswith(("Get", "Describe"))] == []


def test_the_report_names_nothing_of_the_account():
    said = "arn:aws:sts::210987654321:assumed-role/Admin/ann@acme.com may not read s3://acme-data/x or group Support-1"

    assert anonymous(said, {"support"}) == (
        "arn:aws:sts::ACCOUNT:assumed-role/NAME may not read s3://BUCKET/x or group NAME-1"
    )


def test_it_starts_no_instance_without_a_second_answer(make_test_aws, local_sagemaker):
    process = make_test_aws(f"{local_sagemaker.account_id}\nyes\n", "be_served")

    assert "1 skipped" in process.communicate()[0]
    assert local_sagemaker.calls_to("CreateEndpoint*") == []


def test_an_interruption_leaves_no_job_running(make_test_aws, local_sagemaker):
    local_sagemaker.script(Outcome(hold=True))
    process = make_test_aws(f"{local_sagemaker.account_id}\n", "finished_job")
    job = local_sagemaker.wait_for_job(timeout=300)

    os.killpg(process.pid, signal.SIGINT)
    process.communicate()

    assert job.stop_calls == 1
    assert_clean(local_sagemaker)
