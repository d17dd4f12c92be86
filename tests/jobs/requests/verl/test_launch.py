"""The launch script as SageMaker starts it, with stand-ins for verl and Ray and loopback addresses for instances."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import hydra
import pytest

from airflow_agentrft.jobs.requests.verl import config, launch
from airflow_agentrft.jobs.requests.verl.overrides import overrides_of, read_config
from airflow_agentrft.jobs.requests.verl.request import METRIC_DEFINITIONS

STAND_INS = Path(__file__).parent / "stand_ins"


class Cluster:
    def __init__(self, folder):
        self.folder, self.record, self.processes = folder, folder / "record.json", []

    def start(self, count=1, *, steps=2, then="finish", arguments=(), overflow=(), files=("train/a.parquet",), **env):
        hosts = [f"127.0.0.{number + 1}" for number in range(count)]
        self.roots = [self.folder / f"instance {host}" for host in hosts]
        self.model = self.roots[0] / "model"
        (ray_log := self.folder / "ray.log").touch()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        plan = {"roots": self.roots, "record": self.record, "ray_log": ray_log, "steps": steps, "then": then}
        env |= {"PATH": str(STAND_INS), "STAND_IN": json.dumps(plan, default=str), "RAY_LOG": str(ray_log)}
        env |= {"PYTHONPATH": f"{STAND_INS}{os.pathsep}{os.environ['PYTHONPATH']}", "AGENTRFT_PORT": str(port)}
        for host, root in zip(hosts, self.roots, strict=True):
            for name in ("model", "output", "checkpoints", "input/config", "input/data/agentrft"):
                (root / name).mkdir(parents=True)
            for path in (root / "input/data" / name for name in files):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            (root / "input/config/resourceconfig.json").write_text(json.dumps({"current_host": host, "hosts": hosts}))
            (root / "input/data/agentrft" / launch.OVERFLOW).write_text(json.dumps(list(overflow)))
            shutil.copy(launch.__file__, root / "input/data/agentrft")
        # -S hides the installed packages, this one among them. Workers go first, and must wait for the head.
        self.processes = [
            subprocess.Popen([sys.executable, "-S", root / "input/data/agentrft/launch.py", *arguments], env=env)
            for root in reversed(self.roots)
        ][::-1]
        return self

    def stop_once_trained(self):
        deadline = time.monotonic() + 60
        while not self.record.exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        for process in self.processes:
            process.terminate()
        return self

    def exit_codes(self):
        return [process.wait(50) for process in self.processes]

    @property
    def trainer_saw(self):
        return json.loads(self.record.read_text())

    @property
    def merged(self):
        assert not (self.model / launch.INCOMPLETE).exists()
        return json.loads((self.model / "config.json").read_text())


@pytest.fixture
def cluster(tmp_path):
    yield (cluster := Cluster(tmp_path))
    for process in cluster.processes:
        process.kill()
        process.wait()


def shards(step, count):
    ranks = {f"model_world_size_{count}_rank_{n}.pt": [f"step {step} rank {n}", 99_999] for n in range(count)}
    return ranks | {"huggingface/config.json": ["{}", 1]}


def test_one_instance_trains_with_a_command_that_verl_composes(cluster, verl_configs):
    given = read_config({"actor_rollout_ref.model.trust_remote_code": True})
    arguments = overrides_of(config.with_defaults(given, "ml.g5.xlarge", 1, validates=True))
    data = ['train/a, "b".parquet', "train/sub/c.jsonl", "validation/v.json"]
    files = [*data, "train/_SUCCESS", "train/.hidden.json", "train/README.md", "model/config.json"]

    cluster.start(arguments=arguments, overflow=['actor_rollout_ref.model.custom_chat_template="a\nb"'], files=files)

    assert cluster.exit_codes() == [0]
    assert cluster.merged == {"files": shards(2, 1), "options": ["fsdp", True]}
    assert cluster.trainer_saw["ray"] == ""
    with hydra.initialize_config_dir(str(verl_configs), version_base=None):
        composed = hydra.compose("ppo_trainer", cluster.trainer_saw["overrides"])
    inputs = cluster.roots[0] / "input/data"
    assert [*composed.data.train_files, *composed.data.val_files] == [str(inputs / name) for name in data]
    assert composed.actor_rollout_ref.model.path == str(inputs / "model")
    assert composed.actor_rollout_ref.model.custom_chat_template == "a\nb"
    assert composed.trainer.default_local_dir == str(cluster.roots[0] / "checkpoints")


def test_several_instances_join_ray_first_and_pool_their_shards(cluster):
    assert cluster.start(3).exit_codes() == [0, 0, 0]

    head, *workers = cluster.trainer_saw["ray"].splitlines()
    assert head.startswith("start --head --node-ip-address=127.0.0.1 --port=6379")
    assert [line.split()[1] for line in workers] == [f"--address={cluster.trainer_saw['ray_address']}"] * 2
    assert cluster.merged["files"] == shards(2, 3)
    assert not any((cluster.roots[1] / "model").iterdir())


@pytest.mark.parametrize("count", [1, 2])
def test_a_stopped_job_merges_its_last_whole_checkpoint(cluster, count):
    assert cluster.start(count, steps=3, then="hang").stop_once_trained().exit_codes() == [0] * count

    assert cluster.merged["files"] == shards(3, count)


def test_a_job_stopped_before_its_first_checkpoint_says_that_it_has_no_model(cluster):
    assert cluster.start(2, steps=0, then="hang").stop_once_trained().exit_codes() == [0, 0]

    assert [path.name for path in cluster.model.iterdir()] == [launch.INCOMPLETE]


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"then": "crash"}, "verl exited with code 3"),
        ({"steps": 0}, "saved no checkpoint"),
        ({"then": "fail to merge"}, "Step 2 was saved"),
        ({"count": 1, "files": ["train/a.csv"]}, "holds no file"),
        ({"count": 1, "MLFLOW_TRACKING_URI": "arn:aws:sagemaker:app"}, "Install mlflow and sagemaker-mlflow"),
    ],
)
def test_the_head_fails_with_a_reason_and_the_workers_end(cluster, trouble, reason):
    head, *workers = cluster.start(**{"count": 2, **trouble}).exit_codes()

    assert (head, any(workers)) == (1, False)
    assert reason in (cluster.roots[0] / "output/failure").read_text()
    assert (cluster.model / launch.INCOMPLETE).exists()


def test_the_metric_definitions_read_verls_console_line():
    line = (
        "(TaskRunner pid=7) step:3 - actor/pg_loss:np.float64(-2.5e-05) - critic/rewards/mean:0.25"
        " - val-aux/gsm8k/reward/mean@1:0.1 - val-core/openai/gsm8k/acc/mean@1:np.float32(0.5) - training/global_step:3"
    )

    found = {each["Name"]: float(match[1]) for each in METRIC_DEFINITIONS if (match := re.search(each["Regex"], line))}

    assert found == {"actor/pg_loss": -2.5e-05, "critic/rewards/mean": 0.25, "val-core": 0.5, "training/global_step": 3}


@pytest.fixture
def tracking_server():
    """Just enough of MLflow's server for its real client to end a run."""
    updates = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            updates.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}", updates
        server.shutdown()


def test_a_stopped_job_ends_its_mlflow_run(cluster, tracking_server):
    url, updates = tracking_server
    cluster.start(then="hang", MLFLOW_TRACKING_URI=url, MLFLOW_RUN_ID="run1", MLFLOW_DISABLE_TELEMETRY="true")

    assert cluster.stop_once_trained().exit_codes() == [0]
    assert [(update["run_id"], update["status"]) for update in updates] == [("run1", "KILLED")]
    assert cluster.merged["files"] == shards(2, 1)
