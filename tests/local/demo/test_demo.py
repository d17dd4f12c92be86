"""`agentrft demo` as a user runs it, beside an Airflow home and AWS settings that it must leave alone."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import boto3
import httpx
import psutil
import pytest

from airflow_agentrft.cli import run
from airflow_agentrft.local.airflow.client import AirflowClient
from airflow_agentrft.local.airflow.reaper import is_alive
from airflow_agentrft.local.demo.examples import POOLS, example_connections, examples_folder, seed_examples

SOURCES = {"sft": None, "dpo": "sft", "rlvr": "dpo", "rlaif": "dpo", "agent_rft": "sft"}
# Reading any of these would be an error.
USERS_FILES = {"airflow/airflow.cfg": "not a config", ".aws/config": "not a config", ".aws/credentials": "no keys"}


class Demo:
    def __init__(self, folder, *arguments):
        self.home, self.scratch, self.log = folder / "home", folder / "tmp", folder / "output"
        self.scratch.mkdir()
        for name, text in USERS_FILES.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)
        self.seen = set()
        users_settings = {
            "HOME": str(self.home),
            "TMPDIR": str(self.scratch),
            "AIRFLOW_HOME": str(self.home / "airflow"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home}/airflow/airflow.db",
            "AIRFLOW_VAR_AGENTRFT_MODEL": "the-users-own-model",
            "AWS_PROFILE": "production",
            "AWS_CONFIG_FILE": str(self.home / ".aws/config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.home / ".aws/credentials"),
        }
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "airflow_agentrft.cli", "demo", *arguments]
            env = os.environ | users_settings
            self.process = psutil.Popen(command, env=env, cwd=self.home, stdout=log, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, condition):
        while True:
            assert self.process.poll() is None, self.output
            self.seen.update(self.process.children(recursive=True))
            if found := condition():
                return found
            time.sleep(0.25)

    def child(self, word):
        for child in self.process.children():
            with suppress(psutil.Error):
                if word in child.cmdline():
                    return child
        return None

    def check_it_left_nothing(self):
        files = {str(path.relative_to(self.home)): path.read_text() for path in self.home.rglob("*") if path.is_file()}
        assert files == USERS_FILES
        assert list(self.scratch.iterdir()) == []
        assert [child for child in self.seen if is_alive(child)] == []
        assert "Traceback" not in self.output


@pytest.fixture
def start_demo(tmp_path):
    started = []
    yield lambda *arguments: started.append(Demo(tmp_path, *arguments)) or started[-1]
    for demo in started:
        if demo.process.poll() is None:
            demo.process.kill()


@pytest.mark.stack
@pytest.mark.timeout(1500)
def test_five_techniques_hand_their_models_on_through_a_real_scheduler_and_triggerer(start_demo):
    demo = start_demo("--keep")
    demo.wait_for(lambda: "Press Ctrl-C" in demo.output)
    output = demo.output
    shown = dict(re.findall(r"^(Airflow|Login|MLflow|SageMaker) +(.*)", output, re.MULTILINE))
    arns = dict(re.findall(r"^  (\w+) +(arn:\S+)$", output, re.MULTILINE))
    assert arns.keys() == SOURCES.keys(), output

    sagemaker = boto3.client("sagemaker", endpoint_url=shown["SageMaker"].split()[0])
    with closing(AirflowClient(shown["Airflow"].partition("/dags")[0], *shown["Login"].split(" / "))) as airflow:
        [chain] = airflow.runs("customization_chain")
        assert (chain.state(), max(task["try_number"] for task in chain.tasks())) == ("success", 1)
        for task_id, source in SOURCES.items():
            name = chain.xcom(task_id, "job_arn").rpartition("/")[2]
            if task_id == "agent_rft":
                job = sagemaker.describe_job(JobName=name, JobCategory="AgentRFT")["JobConfigDocument"]
                assert f'"OutputModelPackageArn": "{arns[task_id]}"' in job
                assert f'"InputModelPackageArn": "{arns[source]}"' in job
            else:
                job = sagemaker.describe_training_job(TrainingJobName=name)
                assert job["OutputModelPackageArn"] == arns[task_id]
                assert job["ModelPackageConfig"].get("SourceModelPackageArn") == arns.get(source)
            assert chain.xcom(task_id) == arns[task_id]
        assert [len(airflow.runs(dag_id)) for dag_id in ("weekly_retraining", "learning_rate_sweep")] == [3, 1]
        assert airflow.get("importErrors")["import_errors"] == []
        parsed = {dag["relative_fileloc"] for dag in airflow.get_all("dags", "dags")}
        assert parsed == {path.name for path in examples_folder().glob("*.py")}
    assert len(sagemaker.list_training_jobs(NameContains="customization-chain")["TrainingJobSummaries"]) == 4
    assert httpx.get(f"{shown['MLflow']}/health").is_success
    assert re.search(r"^\w+ +deferred +Training +step \d+/\d+", output, re.MULTILINE)
    assert "AgentRFT played 64 episodes in the sandbox" in output
    assert f"Approved: {arns['agent_rft']}\n" in output
    assert f"It answered: A simulated answer from {arns['agent_rft']}." in output
    total, *each = map(float, re.findall(r"\$([\d.]+)", output.partition("would have cost")[2]))
    assert (len(each), min(each) > 0, total) == (6, True, pytest.approx(sum(each), abs=0.03))
    assert re.search(r"^Done in \d+ s\. Training and its metrics are simulated\.$", output, re.MULTILINE)

    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait() == 0
    demo.check_it_left_nothing()


@pytest.mark.stack
@pytest.mark.parametrize(
    ("event", "code", "message"),
    [("ctrl-c", 130, "error: Interrupted."), ("crash", 1, "error: migration exited with code -9")],
)
def test_an_early_end_leaves_nothing_behind(start_demo, event, code, message):
    demo = start_demo()
    migration = demo.wait_for(lambda: demo.child("migrate"))
    demo.seen.add(migration)
    if event == "crash":
        migration.kill()
    else:
        demo.process.send_signal(signal.SIGINT)
    assert (demo.process.wait(), message in demo.output) == (code, True), demo.output
    demo.check_it_left_nothing()


def first_job(demo):
    """A client of the demo's service, and the name of the job that its first task waits for."""
    scheduler = demo.wait_for(lambda: demo.child("scheduler"))
    sagemaker = boto3.client("sagemaker", endpoint_url=scheduler.environ()["AWS_ENDPOINT_URL"])
    [job] = demo.wait_for(lambda: sagemaker.list_training_jobs(StatusEquals="InProgress")["TrainingJobSummaries"])
    return sagemaker, job["TrainingJobName"]


@pytest.mark.examples
def test_a_failed_stage_is_reported_with_the_end_of_its_log(start_demo):
    demo = start_demo()
    sagemaker, name = first_job(demo)

    sagemaker.stop_training_job(TrainingJobName=name)

    assert demo.process.wait() == 1, demo.output
    packages, _, log = demo.output.partition("The end of sft's log:")
    assert dict(re.findall(r"^  (\w+) +none \((\w+)\)$", packages, re.MULTILINE)) == (
        dict.fromkeys(SOURCES, "upstream_failed") | {"sft": "failed"}
    )
    assert re.search(f"JobStoppedError.*{name}", log), log
    assert re.search(r"^Failed in \d+ s", log, re.MULTILINE)
    assert "It answered" not in log
    demo.check_it_left_nothing()


@pytest.mark.examples
def test_ctrl_c_in_the_middle_of_a_job_leaves_nothing_behind(start_demo):
    demo = start_demo()
    demo.wait_for(lambda: re.search(r"^sft +deferred +Training", demo.output, re.MULTILINE))

    demo.process.send_signal(signal.SIGINT)

    assert (demo.process.wait(), "error: Interrupted." in demo.output) == (130, True), demo.output
    demo.check_it_left_nothing()


def test_the_demo_has_every_variable_connection_and_pool_that_an_example_names(local_sagemaker):
    provided = {*seed_examples(local_sagemaker), *example_connections(local_sagemaker, "", "")}
    provided |= {pool["name"] for pool in POOLS}
    text = "\n".join(path.read_text() for path in examples_folder().glob("*.py"))
    assert set(re.findall(r"(?:var\.(?:value|json)\.|(?<!key=)[\"'])(agentrft_\w+)", text)) == provided - {
        "aws_default"
    }


def test_a_model_without_train_is_refused(capsys):
    assert run(["demo", "--model", "some/model"]) == 2
    assert "Add --train" in capsys.readouterr().err
