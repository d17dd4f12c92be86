"""Parsing a DAG stays light, and Airflow finds the provider."""

import json
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from airflow.providers_manager import ProvidersManager
from airflow.sdk import DAG

from airflow_agentrft.operators.base import JobOperator
from airflow_agentrft.provider_info import get_provider_info

EXAMPLES = sorted((Path(__file__).parents[1] / "dags").glob("*.py"))
HEAVY = {"sagemaker", "mlflow", "boto3", "gepa", "hydra", "moto", "plotly", "pyarrow", "scipy", "torch"}
#: Our own modules that only a running task or a trigger needs.
RUN_TIME = (
    "airflow_agentrft.triggers.job",
    "airflow_agentrft.jobs.polling",
    "airflow_agentrft.jobs.submission.lifecycle",
)
PARSE = """
import json, runpy, sys
from airflow.sdk import DAG

sockets = []
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and sockets.append(event))
from airflow_agentrft import *
for path in sys.argv[1:]:
    runpy.run_path(path)
print(json.dumps({"modules": list(sys.modules), "sockets": sockets}))
"""


def test_parsing_the_examples_needs_no_network_and_no_heavy_import():
    seen = json.loads(subprocess.check_output([sys.executable, "-c", PARSE, *EXAMPLES]).splitlines()[-1])

    assert "airflow_agentrft.operators.training" in seen["modules"]
    assert (HEAVY & set(seen["modules"]), seen["sockets"]) == (set(), [])
    assert set(RUN_TIME) & set(seen["modules"]) == set()


def test_every_job_task_of_the_examples_has_retries(monkeypatch):
    dags, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: (dags.append(dag), enter(dag))[1])
    for path in EXAMPLES:
        runpy.run_path(path)

    jobs = [task for dag in dags for task in dag.tasks if issubclass(task.operator_class, JobOperator)]

    assert jobs
    assert [f"{task.dag_id}.{task.task_id}" for task in jobs if not task.retries] == []


def test_airflow_discovers_the_provider_and_all_that_it_lists():
    info = get_provider_info()

    assert ProvidersManager().providers["airflow-agentrft"].data.items() >= info.items()
    for section in ("operators", "sensors", "hooks", "triggers"):
        for module in info[section][0]["python-modules"]:
            import_module(module)


def test_a_trainer_does_not_load_airflows_decorators():
    program = "import sys; from airflow_agentrft import SFTOperator; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert "airflow_agentrft.operators.training" in modules
    assert "airflow.sdk.definitions.decorators" not in modules
