"""How many steps `NoImprovement` saves on a curve that flattens, and how far a job runs past the stopping point.

Simulated AgentRFT jobs on the local service log to a real MLflow server. A real scheduler and triggerer watch them, at
the default poll interval. Each job's reward is the same rising curve with its own seeded noise.
"""

import math
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from airflow_agentrft import History, NoImprovement
from airflow_agentrft.local.airflow.stack import AirflowStack
from airflow_agentrft.local.service import JobContext, LocalService, Outcome
from airflow_agentrft.local.service.jobs.simulated import SimulatedBackend
from airflow_agentrft.stopping import Point

REWARD = "rollout/reward/mean"
CONDITION = NoImprovement(REWARD, patience=5, min_delta=0.01)
PLANNED_STEPS = 100
STEP_SECONDS = (2, 4, 8)
SEEDS = range(4)
DAG_FILE = """
from airflow.sdk import DAG
from airflow_agentrft import AgentRFTOperator, NoImprovement

with DAG("early_stop", default_args={shared!r}):
    for name in {names!r}:
        AgentRFTOperator(task_id=name, stop_when={condition!r})
"""


class TimedBackend(SimulatedBackend):
    """Notes when each step ended."""

    def __init__(self) -> None:
        self.ended: dict[tuple[str, int], float] = {}

    def measure(self, job: JobContext, batch: Sequence[Any], step: int) -> dict[str, float]:
        self.ended[job.name, step] = time.time()
        return super().measure(job, batch, step)


def true_reward(step: int) -> float:
    return 0.8 - 0.6 * math.exp(-step / 5)


def curve(seed: int) -> list[float]:
    noise = random.Random(seed)
    return [true_reward(step) + noise.gauss(0, 0.01) for step in range(1, PLANNED_STEPS + 1)]


def first_held(values: list[float]) -> int:
    points = [Point(step, value) for step, value in enumerate(values, 1)]
    return next(p.step for p in points if CONDITION.reason(History(0, {REWARD: points[: p.step]})))


def task_id(seconds: int, seed: int) -> str:
    return f"every{seconds}seed{seed}"


def run_jobs(service: LocalService) -> None:
    names = []
    for seconds in STEP_SECONDS:
        for seed in SEEDS:
            names.append(task_id(seconds, seed))
            service.script(Outcome(metrics={REWARD: curve(seed)}, step_seconds=seconds), name=names[-1])
    shared = {
        "model": service.model,
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "checkpoint_package_group": service.checkpoint_group,
        "agent_env": service.lambda_arn,
        "training_dataset": service.datasets["AgentRFT"],
    }
    with tempfile.TemporaryDirectory() as folder:
        dag_file = Path(folder, "early_stop.py")
        dag_file.write_text(DAG_FILE.format(shared=shared, names=names, condition=CONDITION))
        with AirflowStack(dag_file, env=service.env, parallelism=2) as stack:
            state = stack.wait(stack.trigger("early_stop"), timeout=PLANNED_STEPS * max(STEP_SECONDS))
    assert state == "success", state


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{mean(values):.1f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(service: LocalService, backend: TimedBackend) -> None:
    held = [first_held(curve(seed)) for seed in SEEDS]
    print(f"{CONDITION!r} first holds at steps {held} of {PLANNED_STEPS}. Mean and range of {len(SEEDS)} jobs:\n")
    print("| Step length | Steps saved | Steps past the point | Seconds to the stop call | Reward given up |")
    print("|--:|--:|--:|--:|--:|")
    for seconds in STEP_SECONDS:
        saved, past, delays, lost = [], [], [], []
        for seed, step in zip(SEEDS, held, strict=True):
            job = service.wait_for_job(task_id(seconds, seed))
            assert job.status == "Stopped", job
            stopped_at = next(call.time for call in service.calls_to("StopJob") if call.job_name == job.name)
            saved.append(PLANNED_STEPS - job.current_step)
            past.append(job.current_step - step)
            delays.append(stopped_at - backend.ended[job.name, step])
            lost.append(true_reward(PLANNED_STEPS) - true_reward(job.current_step))
        print(f"| {seconds} s | {spread(saved)} | {spread(past)} | {spread(delays, 1)} | {mean(lost):.3f} |")


def main() -> None:
    backend = TimedBackend()
    with LocalService(mlflow=True, backend=backend) as service:
        run_jobs(service)
        report(service, backend)


if __name__ == "__main__":
    main()
