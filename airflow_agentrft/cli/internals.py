"""Checks that the installed Airflow, botocore and SageMaker SDK still have the private names that the provider uses.

A module that imports such names inside its functions lists them in `PRIVATE_NAMES`, each with the keyword arguments
that it passes. For a module that imports them at its top, importing it is the check.
"""

from __future__ import annotations

import gc
import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.local.airflow.settings import isolated_environment


def modules_to_check(*, sdk: bool) -> list[str]:
    compat = [path.stem for path in (Path(__file__).parents[1] / "runtime" / "compat").glob("[a-z]*.py")]
    # `dag_test` needs pytest, and any test that uses `run_dag` checks it.
    names = ["aws.clients", *(f"runtime.compat.{name}" for name in sorted(compat) if name != "dag_test")]
    if sdk and find_spec("sagemaker") and find_spec("sagemaker.train"):
        names += ["jobs.requests.sdk.capture", "jobs.requests.sdk.session"]
    return [f"airflow_agentrft.{name}" for name in names]


def missing_names(modules: Iterable[str]) -> Iterator[str]:
    for module in modules:
        try:
            declared = getattr(import_module(module), "PRIVATE_NAMES", {})
        except (ImportError, AttributeError) as error:
            yield f"{module} does not import ({error})"
            continue
        for name, keywords in declared.items():
            try:
                found = _resolve(name)
            except (ImportError, AttributeError):
                yield name
            else:
                yield from (f"{name}({each}=)" for each in keywords if each not in inspect.signature(found).parameters)


def _resolve(name: str) -> Any:
    """`boto3:Session()._session` is the attribute `_session` of a new `boto3.Session`."""
    module, _, path = name.partition(":")
    found: object = import_module(module)
    for part in path.split("."):
        attribute = getattr(found, part.removesuffix("()"))
        found = attribute() if part.endswith("()") else attribute
    return found


def missing_in_this_process() -> list[str]:
    """For a process that has imported Airflow anyway. It leaves out the SageMaker SDK, which takes seconds."""
    return list(missing_names(modules_to_check(sdk=False)))


def missing_in_this_installation() -> list[str]:
    """Runs in a process of its own, since importing Airflow writes to its home, and the SDK makes AWS clients."""
    with tempfile.TemporaryDirectory(prefix="agentrft-doctor-") as home:
        report, env = Path(home, "missing.json"), isolated_environment() | {"AIRFLOW_HOME": home}
        done = subprocess.run([sys.executable, "-m", __name__, report], env=env, capture_output=True, text=True)
        if done.returncode:
            raise AgentRFTError(f"Airflow does not import: {done.stderr.strip()[-300:]}")
        return list(json.loads(report.read_text()))


if __name__ == "__main__":
    gc.disable()  # This process only imports, so there is nothing to collect.
    Path(sys.argv[1]).write_text(json.dumps(list(missing_names(modules_to_check(sdk=True)))))
    gc.freeze()  # Nor as it exits.
