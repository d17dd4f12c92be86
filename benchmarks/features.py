"""Each feature through each of its interfaces, at the usual size and at ten times it. pytest only supplies fixtures.

python -m benchmarks.features

The figures are seconds of CPU, for one try. A command is a new process, so its imports count. An operator's `execute`
and a page run in this process, so the local service's work counts for them, and imports count only at the usual size.
The doctor reads each DAG's data, so at ten times it has ten DAGs, each with ten times the rows.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import pytest

from benchmarks.pages import browser  # noqa: F401

pytest_plugins = ["airflow_agentrft.testing"]

ROWS, PACKAGES, JOBS, DAGS = 1000, 200, 25, 1
DAG_FILE = """
from airflow.sdk import DAG

import airflow_agentrft as rft


def resolved(row, answer):
    return row["ground_truth"] in answer


for number in range({dags}):
    with DAG(f"retrain_{{number}}", default_args={shared}):
        data = rft.PrepareDatasetOperator(
            task_id="data", sources="s3://acme/chats.jsonl", technique="SFT", destination="s3://acme/prepared"
        )
        scorer = rft.RegisterEvaluatorOperator(task_id="scorer", name="resolved", reward_function=resolved)
        scoring = {{"evaluator": scorer.output, "dataset": "s3://acme/test.jsonl"}}
        before = rft.ModelEvaluationOperator(task_id="before", model="{baseline}", **scoring)
        after = rft.ModelEvaluationOperator(task_id="after", model="{candidate}", **scoring)
        gate = rft.QualityGateOperator(
            task_id="gate", scores=after.output, baseline=before.output, min_gain={{"reward": 0.01}}, slices=["area"]
        )
        gate >> rft.PromoteModelOperator(task_id="promote", model="{candidate}")
"""

#: By feature and interface, the seconds at each size.
spent: defaultdict[tuple[str, str], list[float]] = defaultdict(list)


@contextmanager
def timed(feature: str, interface: str) -> Iterator[None]:
    def seconds() -> float:
        now = os.times()
        return now.children_user + now.children_system if interface == "command" else now.user + now.system

    began = seconds()
    yield
    spent[feature, interface].append(seconds() - began)


def command(feature: str, *arguments: object, may_fail: bool = False) -> None:
    with timed(feature, "command"):
        done = subprocess.run([sys.executable, "-m", "airflow_agentrft.cli", *map(str, arguments)], capture_output=True)
    assert done.stdout or not done.returncode, done.stderr
    assert may_fail or not done.returncode, done.stderr


def time_operator(patch: pytest.MonkeyPatch, feature: str, operator: Any) -> None:
    execute = operator.execute
    patch.setattr(operator, "execute", timed(feature, "operator")(execute))


def fill_account(service: Any, scale: int) -> None:
    chats = [{"prompt": f"Where is order {n}?", "completion": f"Order {n} has left."} for n in range(ROWS * scale)]
    service.put("s3://acme/chats.jsonl", chats)
    service.put("s3://acme/test.jsonl", [chat | {"area": f"area {n % 3}"} for n, chat in enumerate(chats)])
    for number in range(PACKAGES * scale - 2):
        scores = {"score:reward": str(number / PACKAGES / scale), "agentrft:gate-metrics": "reward"}
        fields = {"ModelApprovalStatus": "Rejected", "CustomerMetadataProperties": scores}
        service.registry.add(service.registry.group(service.group), fields)
    for number, job in enumerate(service.add_jobs(JOBS * scale, finished=True)):
        ids = {"airflow:dag-id": "weekly", "airflow:run-id": f"run-{number}", "airflow:task-id": "sft"}
        job.account.tags[job.arn] = ids | {"airflow:map-index": "-1", "customer": f"customer-{number % 5}"}


@pytest.mark.parametrize("scale", [1, 10])
def test_features(
    scale: int,
    run_dag: Any,
    local_sagemaker: Any,
    browser: Callable[[], Any],  # noqa: F811
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    from airflow_agentrft import PrepareDatasetOperator, QualityGateOperator
    from airflow_agentrft.ui import readings

    service = local_sagemaker
    fill_account(service, scale)
    shared = {"role": service.role_arn, "lambda_role": service.role_arn, "s3_output_path": service.output_path}
    settings = {
        "shared": shared | {"model_package_group": service.group, "retries": 0},
        "baseline": service.add_package(quality=0.5, approval="Approved"),
        "candidate": service.add_package(quality=0.7),
    }
    (one := tmp_path / "one.py").write_text(DAG_FILE.format(dags=1, **settings))
    (many := tmp_path / "many.py").write_text(DAG_FILE.format(dags=DAGS * scale, **settings))
    prepare, gate, models = f"Prepare {ROWS:,} rows", f"Compare {ROWS:,} rows", f"List {PACKAGES} models"

    time_operator(monkeypatch, prepare, PrepareDatasetOperator)
    time_operator(monkeypatch, gate, QualityGateOperator)
    run = run_dag(one).check()
    assert run["promote"].state == "success"

    command(prepare, "prepare", "s3://acme/chats.jsonl", "-t", "SFT", "--destination", "s3://acme/by-hand")
    jobs = [run[task].xcom["job_arn"] for task in ("before", "after")]
    command(gate, "compare", *jobs, "--by", "area", "--html", tmp_path / "compare.html")
    command(models, "models", "list", service.group)
    command(f"Cost of {JOBS} jobs by tag", "cost", "--by-tag", "customer")
    command(f"Doctor on {DAGS} DAG", "doctor", many, may_fail=True)

    client = browser()
    readings.forget()
    monkeypatch.setattr(readings, "PATIENCE_SECONDS", 60)
    with timed(gate, "page"):
        client.get(
            f"/agentrft/dags/retrain_0/rows?{urlencode({'run_id': run.run_id, 'task_id': 'gate'})}"
        ).raise_for_status()
    with timed(models, "page"):
        assert f"Version {PACKAGES * scale}" in client.get(f"/agentrft/models/{service.group}").text


@pytest.fixture(scope="module", autouse=True)
def _table(request: pytest.FixtureRequest) -> None:
    def show() -> None:
        print("\n| Feature, at the usual size | Interface | Usual | Ten times |\n|---|---|--:|--:|")
        for (feature, interface), seconds in sorted(spent.items()):
            print(f"| {feature} | {interface} |", " | ".join(f"{each:.2f} s" for each in seconds), "|")

    request.config.add_cleanup(show)


if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__, "-q", "--disable-warnings", *sys.argv[1:]]))
