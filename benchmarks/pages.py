"""The CPU time that the API server spends on a page, in one process on SQLite. pytest only supplies the fixtures.

python -m benchmarks.pages
"""

from __future__ import annotations

import gc
import json
import random
import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import pytest

pytest_plugins = ["airflow_agentrft.testing"]

TASKS = 1000
METRICS = ("rollout/reward/mean", "val/reward/mean", "rollout/turns/mean", "training/total_tokens")


def cpu_seconds(act: Callable[[], object], times: int = 13) -> str:
    spent = []
    for _ in range(times):
        began = time.process_time()
        act()
        spent.append(time.process_time() - began)
    median, mean = statistics.median(spent[1:]), statistics.mean(spent[1:])  # The mean shows the rare full collections.
    return f"{spent[0]:.2f} s of CPU at first, then a median of {median:.2f} s and a mean of {mean:.2f} s"


@pytest.fixture
def browser(run_dag: Any, monkeypatch: pytest.MonkeyPatch) -> Callable[[], Any]:
    """Call it once the DAGs have run. It gives a client of Airflow's real API app, logged in as an admin."""

    def log_in() -> Any:
        from airflow.api_fastapi.app import create_app, get_auth_manager
        from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
        from fastapi.testclient import TestClient

        monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "server")
        app = create_app("core")
        token = get_auth_manager().generate_jwt(SimpleAuthManagerUser(username="admin", role="admin"))
        client = TestClient(app, cookies={"_token": token})
        client.get("/agentrft/dags/none/run?run_id=none")  # Imports the panel, which a server does only once.
        gc.unfreeze()  # The fixtures hide what is imported from the collector. A server's collector walks it all.
        gc.collect()
        return client

    return log_in


def test_a_runs_tab(run_dag: Any, local_sagemaker: Any, browser: Callable[[], Any], capsys: Any) -> None:
    """One simulated job's XComs are copied to 1,000 tasks, each with a job of its own and four curves of 200 points."""
    from airflow.sdk import DAG

    from airflow_agentrft import AgentRFTOperator

    def dag_of(dag_id: str, tasks: int) -> DAG:
        with DAG(dag_id) as dag:
            for number in range(tasks):
                AgentRFTOperator(
                    task_id=f"trial_{number:04}",
                    model=local_sagemaker.model,
                    training_dataset=local_sagemaker.datasets["AgentRFT"],
                    agent_env=local_sagemaker.agent_arn,
                    checkpoint_package_group=local_sagemaker.checkpoint_group,
                    model_package_group=local_sagemaker.group,
                    role=local_sagemaker.role_arn,
                    s3_output_path=local_sagemaker.output_path,
                    poll_interval=0.05,
                )
        return dag

    _store_run(dag_of("wide", TASKS), run_dag(dag_of("one", 1)).check()["trial_0000"].xcom)
    client, url = browser(), "/agentrft/dags/wide/run?run_id=wide"
    spent = cpu_seconds(lambda: client.get(url).raise_for_status())
    assert sum(client.get(f"{url}&page={page}").text.count('<tr id="row/') for page in range(1, 6)) == TASKS
    with capsys.disabled():
        print(f"\nA run's tab, {TASKS:,} tasks: {spent}")


def _store_run(dag: Any, xcoms: dict[str, Any]) -> None:
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.utils.state import DagRunState
    from airflow.utils.types import DagRunTriggeredByType, DagRunType

    from airflow_agentrft.runtime.compat import dag_test, panel_store

    dag_test.register([dag])
    stored: Any = SerializedDagModel.get_dag(dag.dag_id)
    run = stored.create_dagrun(
        run_id=dag.dag_id,
        run_after=datetime.now(UTC),
        run_type=DagRunType.MANUAL,
        triggered_by=DagRunTriggeredByType.TEST,
        state=DagRunState.RUNNING,
    )
    _succeed(run)
    rng, job = random.Random(0), xcoms["agentrft_status"]["job"]
    for number, row in enumerate(panel_store.instances(dag.dag_id, dag.dag_id)):
        for key in ("agentrft_status", "cost"):
            text = json.dumps(xcoms[key]).replace(job["name"], f"job-{number}")
            value = json.loads(
                text.replace(job["output_model_package_arn"], f"{job['output_model_package_arn']}{number}")
            )
            if "curves" in value:
                value["curves"] = {name: [[float(step), rng.random()] for step in range(200)] for name in METRICS}
            panel_store.set_xcom(row, key, value)


def _succeed(run: Any) -> None:
    from airflow.utils.session import create_session

    with create_session() as session:
        for ti in run.get_task_instances(session=session):
            ti.state, ti.try_number, ti.end_date = "success", 1, datetime.now(UTC)


if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__, "-q"]))
