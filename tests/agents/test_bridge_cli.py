import json
import os
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from airflow_agentrft.agents.bridge.package import HANDLER, lambda_zip
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.rollouts.driver import http_agent, play_rollouts
from airflow_agentrft.local.rollouts.policy import SimulatedPolicy
from airflow_agentrft.local.rollouts.runtime import Trajectory

JOB = "arn:aws:sagemaker:us-west-2:123456789012:job/AgentRFT/demo"
PROMPT = Task("boxes", "train-0").to_prompt()
REQUEST = {"prompt": PROMPT, "metadata": {"jobArn": JOB, "rolloutId": "r-1"}}
BRIDGE = [sys.executable, "-m", "airflow_agentrft.cli", "bridge"]

LAMBDA = """
import importlib.util, json, pkgutil, sys, types
import loopback_guard
assert not any(map(importlib.util.find_spec, ["airflow", "sagemaker", "pydantic"]))
context = types.SimpleNamespace(get_remaining_time_in_millis=lambda: int(sys.argv[2]))
print(json.dumps(pkgutil.resolve_name(sys.argv[1])(json.load(sys.stdin), context)))
"""


@pytest.fixture(scope="module")
def invoke(tmp_path_factory):
    """Runs the unpacked zip beside boto3 alone, whose botocore lacks the job runtime as Lambda's may."""
    root = tmp_path_factory.mktemp("lambda")
    (root / "prompts.json").write_text(json.dumps({"prompts": {"system": "Packed."}, "score": 1.0}))
    subprocess.run([*BRIDGE, "package", "-o", root / "bridge.zip", "--prompts", root / "prompts.json"], check=True)
    assert (root / "bridge.zip").read_bytes() == lambda_zip({"system": "Packed."})
    zipfile.ZipFile(root / "bridge.zip").extractall(root / "task")
    for name in ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "urllib3", "six"):
        source = Path(find_spec(name).origin)
        source = source.parent if source.name == "__init__.py" else source
        if name != "botocore":
            (root / "task" / source.name).symlink_to(source)
            continue
        (root / "task/botocore/data").mkdir(parents=True)
        for path in [*source.iterdir(), *(source / "data").iterdir()]:
            if path.name not in ("data", "sagemakerjobruntime"):
                (root / "task/botocore" / path.relative_to(source)).symlink_to(path)

    def run(event, milliseconds=900_000, **variables):
        command = [sys.executable, "-S", "-c", LAMBDA, HANDLER, str(milliseconds)]
        output = subprocess.check_output(
            command, input=json.dumps(event), text=True, cwd=root / "task", env=os.environ | variables
        )
        return json.loads(output)

    return run


def test_the_zip_plays_a_rollout_with_only_boto3_beside_it(invoke, sandbox, runtime):
    def agent(event):
        return invoke(event, AGENTRFT_SANDBOX_URL=sandbox.url, RFT_RUNTIME_ENDPOINT=runtime.url)

    [[trajectory]] = play_rollouts(runtime.api, agent, JOB, [PROMPT], SimulatedPolicy(1.0), max_retries=0)
    assert (trajectory.error, trajectory.reward) == (None, 1.0)
    assert trajectory.turns[0].messages[0]["content"].endswith("Packed.")
    assert sandbox.instances == {}


def test_the_function_settles_a_rollout_before_its_time_is_up(invoke, sandbox, runtime):
    runtime.always["/sample"] = "hang"
    with runtime.api.expecting(JOB, Trajectory("r-1", PROMPT, SimulatedPolicy(1.0))) as trajectory:
        reply = invoke(REQUEST, 1000, AGENTRFT_SANDBOX_URL=sandbox.url, RFT_RUNTIME_ENDPOINT=runtime.url)
    assert (reply["errorType"], trajectory.status, sandbox.instances) == ("InternalServerError", "failed", {})


def test_a_function_without_a_sandbox_says_what_to_set(invoke):
    assert "Set AGENTRFT_SANDBOX_URL" in invoke(REQUEST)["errorMessage"]


def test_serve_listens_on_loopback_and_releases_everything_on_sigterm(sandbox, runtime):
    command = [*BRIDGE, "serve", "--port", "0", "--sandbox-url", sandbox.url]
    sampling = threading.Event()
    runtime.always["/sample"] = lambda _: sampling.set() or "hang"
    environment = os.environ | {"RFT_RUNTIME_ENDPOINT": runtime.url}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            ThreadPoolExecutor().submit(http_agent(url), REQUEST)
            assert sampling.wait(120)
            assert len(sandbox.instances) == 1
        finally:
            server.terminate()
    assert (server.returncode, sandbox.instances) == (0, {})


def test_serve_needs_only_what_the_documented_image_installs():
    code = """
import sys
sys.modules.update(dict.fromkeys(["airflow", "sagemaker", "pendulum", "tenacity", "msgspec", "httpx"]))
from airflow_agentrft.cli import main
main()
"""
    command = [sys.executable, "-c", code, "bridge", "serve", "--port=0", "--sandbox-url=http://127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        first_line = server.stdout.readline()
        server.terminate()
    assert first_line.startswith("The bridge is listening")
