"""The entry point of each instance of a verl job: join Ray, train, and merge the last checkpoint into a model.

This file is uploaded and runs in the user's image, so it may use only the standard library of Python 3.10.

Instances share no disk, and verl leaves each rank's shard where the rank ran. So each worker keeps a line open to the
head, over which it says that it has joined Ray and later sends its shards. It ends when the head hangs up.
"""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

T = TypeVar("T")

#: Lies in the model folder until the model is whole. SageMaker uploads the folder however the job ends.
INCOMPLETE = "INCOMPLETE"
#: Beside this script: the overrides that do not fit into the request.
OVERFLOW = "overrides.json"
DATA_SUFFIXES = (".parquet", ".json", ".jsonl")

_RAY_PORT = 6379
_JOIN_SECONDS = 1800  # Instances start minutes apart, since each pulls the image for itself.
_CHUNK = 1 << 20
_END_RUN = "import sys, mlflow; mlflow.MlflowClient().set_terminated(*sys.argv[1:])"
_END_RUN_SECONDS = 30


class LaunchError(Exception):
    """Becomes the job's failure reason."""


def quoted(text: str) -> str:
    """In Hydra's grammar a backslash is special only before a quote, the closing one included."""
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and '\\"'), text) + '"'


def is_data(path: str) -> bool:
    name = PurePosixPath(path).name
    return name.endswith(DATA_SUFFIXES) and not name.startswith((".", "_")) and name != "dataset_info.json"


class Line:
    """JSON messages and files between the head and one worker."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream

    def say(self, message: Any) -> None:
        self._stream.write(json.dumps(message).encode() + b"\n")
        self._stream.flush()

    def hear(self) -> Any:
        if not (text := self._stream.readline()):
            raise ConnectionError("The other instance hung up.")
        return json.loads(text)

    def send_files(self, files: dict[str, Path]) -> None:
        self.say({name: path.stat().st_size for name, path in files.items()})
        for name in self.hear():
            with files[name].open("rb") as file:
                while chunk := file.read(_CHUNK):
                    self._stream.write(chunk)
        self._stream.flush()

    def receive_files(self, folder: Path) -> None:
        # A resumed job gives every instance the whole checkpoint, so the head may already have these files.
        wanted = {name: size for name, size in self.hear().items() if not (folder / name).exists()}
        self.say(list(wanted))
        for name, size in wanted.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                while left := size - file.tell():
                    if not file.write(self._stream.read(min(left, _CHUNK))):
                        raise ConnectionError(f"The other instance hung up while it sent {name}.")


class Instance:
    """`root` is /opt/ml."""

    def __init__(self, root: Path, overrides: Sequence[str]) -> None:
        resources = json.loads((root / "input/config/resourceconfig.json").read_text())
        self.root, self.overrides = root, list(overrides)
        self.hosts = sorted(resources["hosts"])
        self.is_head = resources["current_host"] == self.hosts[0]
        self.port = int(os.environ.get("AGENTRFT_PORT", 29400))
        self.stopping = False
        self._trainer: subprocess.Popen[bytes] | None = None
        self._run_ender: subprocess.Popen[bytes] | None = None
        for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            os.environ.setdefault(variable, resources.get("network_interface_name", "eth0"))

    def on_stop(self, *_: object) -> None:
        """SageMaker ends the container 120 seconds after SIGTERM. The merge needs that time, so kill verl at once."""
        self.stopping = True
        if self._trainer and self._trainer.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._trainer.pid, signal.SIGKILL)

    def lead(self) -> None:
        try:
            self._train_and_merge()
        except Exception:
            self._end_run("FAILED")
            raise
        finally:
            if self._run_ender:
                with suppress(subprocess.TimeoutExpired):
                    self._run_ender.wait(_END_RUN_SECONDS)
                self._run_ender.kill()

    def _train_and_merge(self) -> None:
        marker = self.root / "model" / INCOMPLETE
        marker.write_text("The job ended before it had merged a checkpoint into this folder.\n")
        command = ["verl.trainer.main_ppo", *self._paths(), *self.overrides]
        _check_image()
        with self._workers() as workers, tempfile.TemporaryDirectory() as gathered:
            self._train(command)
            if self.stopping:
                self._end_run("KILLED")
            for worker in workers:
                worker.say(None)
            step = max([self._last_step(), *(worker.hear() for worker in workers)])
            if not step and self.stopping:
                return
            if not step:
                raise LaunchError("verl saved no checkpoint. Check that the data fills at least one batch.")
            self._gather(step, workers, Path(gathered))
            self._merge(step, Path(gathered))
        marker.unlink()

    def follow(self) -> None:
        connection = _retrying(lambda: socket.create_connection((self.hosts[0], self.port), 10), "reach the head")
        connection.settimeout(None)
        # The connection is idle while verl trains, and a security group drops idle connections.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        # The head hangs up when it fails. A worker that failed too could replace the head's reason with its own.
        with suppress(ConnectionError), connection, connection.makefile("rwb") as stream:
            head = Line(stream)
            _ray("start", f"--address={connection.getpeername()[0]}:{_RAY_PORT}")
            head.say("joined")
            head.hear()
            head.say(self._last_step())
            head.send_files(self._shards(head.hear()))
            head.hear()

    def _end_run(self, status: str) -> None:
        """verl cannot close its MLflow run once it is killed. A process of its own does, while the merge goes on."""
        if (run_id := os.environ.get("MLFLOW_RUN_ID")) and self._run_ender is None:
            self._run_ender = subprocess.Popen([sys.executable, "-c", _END_RUN, run_id, status])

    @contextmanager
    def _workers(self) -> Iterator[list[Line]]:
        if len(self.hosts) == 1:  # verl starts Ray by itself.
            yield []
            return
        address = _retrying(lambda: socket.gethostbyname(self.hosts[0]), "find this instance's address")
        _ray("start", "--head", f"--node-ip-address={address}", f"--port={_RAY_PORT}", "--include-dashboard=false")
        os.environ["RAY_ADDRESS"] = f"{address}:{_RAY_PORT}"
        with ExitStack() as connections:
            workers: list[Line] = []
            with socket.create_server((address, self.port)) as server:
                server.settimeout(_JOIN_SECONDS)
                for _ in self.hosts[1:]:
                    try:
                        connection = connections.enter_context(server.accept()[0])
                    except TimeoutError:
                        raise LaunchError(
                            f"Only {len(workers) + 1} of {len(self.hosts)} instances connected."
                        ) from None
                    workers.append(Line(connections.enter_context(connection.makefile("rwb"))))
            for worker in workers:
                worker.hear()
            yield workers

    def _paths(self) -> list[str]:
        channels = self.root / "input/data"
        train, validation = (
            sorted(str(path) for path in (channels / name).rglob("*") if is_data(str(path)))
            for name in ("train", "validation")
        )
        if not train:
            raise LaunchError(f"training_dataset holds no file that ends in {', '.join(DATA_SUFFIXES)}.")
        paths = [
            f"data.train_files=[{','.join(map(quoted, train))}]",
            # verl loads a validation set even if it never validates, so a training file stands in for a missing one.
            f"data.val_files=[{','.join(map(quoted, validation or train[:1]))}]",
            f"trainer.default_local_dir={quoted(str(self.root / 'checkpoints'))}",
        ]
        if (channels / "model").is_dir():
            paths.append(f"actor_rollout_ref.model.path={quoted(str(channels / 'model'))}")
        return paths

    def _train(self, command: list[str]) -> None:
        self._trainer = subprocess.Popen([sys.executable, "-u", "-m", *command], start_new_session=True)
        if self.stopping:
            self.on_stop()
        if self._trainer.wait() and not self.stopping:
            raise LaunchError(f"verl exited with code {self._trainer.returncode}. The job's log has its error.")

    def _last_step(self) -> int:
        """verl notes a step once all ranks have saved it, on whichever instance its driver runs."""
        with suppress(OSError, ValueError):
            return int((self.root / "checkpoints/latest_checkpointed_iteration.txt").read_text())
        return 0

    def _shards(self, step: int) -> dict[str, Path]:
        actor = self.root / f"checkpoints/global_step_{step}/actor"
        files = (path for path in actor.rglob("*") if path.is_file() and not path.name.startswith("optim_"))
        return {str(path.relative_to(actor)): path for path in files}

    def _gather(self, step: int, workers: list[Line], folder: Path) -> None:
        for name, path in self._shards(step).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
        for worker in workers:
            worker.say(step)
            worker.receive_files(folder)

    def _merge(self, step: int, checkpoint: Path) -> None:
        print(f"Merging the checkpoint of step {step}.", flush=True)
        backend = "fsdp" if any(checkpoint.glob("model_world_size_*")) else "megatron"
        command = [sys.executable, "-u", "-m", "verl.model_merger", "merge", "--backend", backend]
        command += ["--local_dir", str(checkpoint), "--target_dir", str(self.root / "model")]
        if any(override.lstrip("+") == "actor_rollout_ref.model.trust_remote_code=true" for override in self.overrides):
            command.append("--trust-remote-code")
        if code := subprocess.call(command):
            raise LaunchError(f"Step {step} was saved to the job's checkpoints, but merging it exited with {code}.")


def _check_image() -> None:
    if not find_spec("verl"):
        raise LaunchError(f"{sys.executable} cannot import verl. Install verl in training_image.")
    # Without the plugin verl would train on, unlogged, and stop_when would never see a metric.
    if os.environ.get("MLFLOW_TRACKING_URI", "").startswith("arn:") and not find_spec("sagemaker_mlflow"):
        raise LaunchError(
            'Install mlflow and sagemaker-mlflow in training_image, or set trainer.logger to ["console"].'
        )


def _ray(*arguments: str) -> None:
    if code := subprocess.call(["ray", *arguments, "--disable-usage-stats"]):
        raise LaunchError(f"`ray {' '.join(arguments)}` exited with code {code}.")


def _retrying(call: Callable[[], T], purpose: str) -> T:
    """The user's image does not have the provider, so its retry helper cannot be imported here."""
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            return call()
        except OSError as error:
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"Could not {purpose}: {error}. The security group must allow traffic among its members."
                ) from None
            time.sleep(0.5)


def main() -> None:
    channel = Path(__file__).absolute().parent
    root = channel.parents[2]
    try:
        instance = Instance(root, [*sys.argv[1:], *json.loads((channel / OVERFLOW).read_text())])
        signal.signal(signal.SIGTERM, instance.on_stop)
        (instance.lead if instance.is_head else instance.follow)()
    except (LaunchError, OSError) as error:
        (root / "output/failure").write_text(str(error))
        sys.exit(str(error))


if __name__ == "__main__":
    main()
