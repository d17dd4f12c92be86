"""Requests that write at the same moment, on the demo's SQLite."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from airflow_agentrft.local.airflow.stack import AirflowStack

DAG = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

with DAG("paused"):
    EmptyOperator(task_id="nothing")
"""


@pytest.mark.examples
@pytest.mark.timeout(600)
def test_a_paused_dag_is_triggered_as_the_ui_does_it(tmp_path, airflow_template_database):
    (tmp_path / "paused.py").write_text(DAG)
    with AirflowStack(tmp_path / "paused.py", template_database=airflow_template_database) as stack:
        stack.unpause("paused")
        url, login = f"{stack.url}/api/v2/dags/paused", {"Authorization": f"Bearer {stack.admin.token}"}
        # Not the stack's own client, which would try again.
        with httpx.Client(headers=login, timeout=60, trust_env=False) as browser, ThreadPoolExecutor() as threads:
            for gap in range(30):
                browser.patch(url, json={"is_paused": True}).raise_for_status()
                trigger = threads.submit(browser.post, f"{url}/dagRuns", json={"logical_date": None})
                time.sleep(gap * 0.002)  # One of these gaps falls between the trigger's first write and its commit.
                unpause = threads.submit(browser.patch, url, json={"is_paused": False})
                assert (unpause.result().status_code, trigger.result().status_code) == (200, 200)
        assert len(stack.admin.runs("paused")) == 30
