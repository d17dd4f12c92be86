"""The private names that the provider uses of Airflow, the Amazon provider, botocore and the SageMaker SDK."""

import ast
import inspect
import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

from airflow_agentrft.cli.internals import missing_names
from airflow_agentrft.runtime.compat import HAS_LOOPS, amazon, task_sdk

STATES = "airflow.sdk.execution_time.task_runner.RuntimeTaskInstance.get_task_states"


@pytest.mark.parametrize("module", [task_sdk, amazon])
def test_every_import_inside_a_function_is_listed(module):
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)]
    used = {f"{node.module}:{each.name}" for node in imports if node.col_offset for each in node.names}
    used = {name for name in used if HAS_LOOPS or "loop" not in name}
    listed = {name.split(":")[0] + ":" + name.split(":")[1].split(".")[0] for name in module.PRIVATE_NAMES}

    assert used == listed


def test_a_renamed_argument_is_reported(monkeypatch):
    monkeypatch.setattr(STATES, lambda dag_id, region_index, task_ids, run_ids: {})

    assert list(missing_names([task_sdk.__name__])) == [
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_task_states(map_index=)"
    ]


def test_a_module_whose_import_has_moved_is_reported(monkeypatch):
    name = import_module("airflow_agentrft.runtime.compat.database").__name__
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("airflow.models.task_state_store.TaskStateStoreModel")

    [problem] = missing_names([name])

    assert "TaskStateStoreModel" in problem


def test_the_doctor_finds_every_name_in_this_installation_and_leaves_airflows_home_alone(local_sagemaker, tmp_path):
    command = [sys.executable, "-m", "airflow_agentrft.cli", "doctor", "--json", "-t", "SFT"]
    done = subprocess.run(command, env=os.environ | {"AIRFLOW_HOME": str(tmp_path / "home")}, capture_output=True)

    [check] = [each for each in json.loads(done.stdout)["checks"] if each["check"] == "libraries"]
    assert check["status"] == "ok", check["message"]
    assert not (tmp_path / "home").exists()
