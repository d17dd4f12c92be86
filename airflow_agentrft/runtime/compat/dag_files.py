"""Reads a DAG file, and the connections and Variables that it names, outside any of Airflow's processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from airflow.dag_processing.dagbag import DagBag
from airflow.sdk import DAG

from airflow_agentrft.errors import InvalidInputError


def parse(path: Path) -> list[DAG]:
    if not path.is_file():
        raise InvalidInputError(f"There is no DAG file at {path}.")
    bag = DagBag(path.resolve(), safe_mode=False)
    if bag.import_errors:
        raise InvalidInputError(f"{file} does not import:\n{error}" for file, error in bag.import_errors.items())
    return [dag for dag in bag.dags.values() if isinstance(dag, DAG)]


@contextmanager
def reading_the_database() -> Iterator[None]:
    """Outside a task, Airflow looks for connections and Variables in its database only in a server's process."""
    with patch.dict(os.environ, _AIRFLOW_PROCESS_CONTEXT="server"):
        yield
