"""`make test-aws` itself, pointed at the local service. That shows that it runs, and settles nothing about AWS."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_agentrft.local.service import Outcome
from tests.serving.tasks import NOVA, leftovers

ROOT = Path(__file__).parents[2]


@pytest.fixture
def make_test_aws(local_sagemaker, tmp_path, monkeypatch):
    service = local_sagemaker
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(service, "region", "us-east-1")
        nova_package, in_us_east_1 = (
            service.add_package(service.create_group("nova"), model=NOVA),
            service.custom_models,
        )
    settings = {
        "AGENTRFT_ROLE_ARN": service.role_arn,
        "AGENTRFT_S3_ROOT": f"s3://{service.bucket}/checks",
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
        options = f"PYTEST_ARGS=-p no:cacheprovider --basetemp {tmp_path / 'replies'} -k {selection}"
        command = ["make", "-o", f"{sys.prefix}/.installed", f"DEV={sys.prefix}", options, "test-aws"]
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
    assert service.account().registry.groups.keys() == {service.group, service.checkpoint_group}
    assert service.storage.under(f"s3://{service.bucket}/checks") == []


def test_it_runs_the_documented_checks_and_cleans_up(make_test_aws, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    service.quotas = dict.fromkeys(["customization", "evaluation", "AgentRFT", "AgentRFTEvaluation"], 1)
    service.script(Outcome(hold=True), Outcome(hold=True), name="stopped")
    service.before("DescribeJob", lambda call: service.job(call.job_name).step(2), times=1).job = "agent-stopped"

    process = make_test_aws(f"{service.account_id}\nml.g5.12xlarge\nimport\nnova\n")
    output = process.communicate()[0]

    assert (process.returncode, "skipped" in output) == (0, False), output
    documented = re.findall(r"`(test_\w+)`", (ROOT / "docs/assumptions.md").read_text())
    assert set(re.findall(r"::(test_\w+)", output)) == set(documented)
    announced = sum(map(int, re.findall(r"^- (\d+) ", output, re.MULTILINE)))
    assert announced == sum(call.code == "OK" for call in service.calls_to("Create*Job", service="sagemaker"))
    assert "batch" not in output, "The dataset check warns that a split holds less than a batch."
    assert_clean(service)


def test_it_creates_nothing_without_the_accounts_number(make_test_aws, local_sagemaker):
    process = make_test_aws("yes\n")

    assert "Nothing was created" in process.communicate()[0]
    assert process.returncode
    assert [call.operation for call in local_sagemaker.calls] == ["GetCallerIdentity"]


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
