"""Runs the DAG files in docs/snippets, from which the manual takes its examples."""

import pytest

from tests.docs.pages import SNIPPETS


@pytest.fixture
def acme(local_sagemaker_with_mlflow):
    """The account that the manual speaks of."""
    service = local_sagemaker_with_mlflow
    service.create_role("agentrft-job")
    service.create_role("agentrft-reward", trusts=["lambda"])
    service.create_group("support")
    for technique, sample in service.datasets.items():
        service.put(f"s3://acme/{technique.lower()}.jsonl", service.read(sample))
    return service


@pytest.fixture
def run_snippet(run_dag, monkeypatch):
    # The snippets leave poll_interval at its default.
    monkeypatch.setattr("airflow_agentrft.operators.base.JobOperator._interval", lambda _: 0.05)
    return lambda file, dag_id=None, **options: run_dag(SNIPPETS / file, dag_id=dag_id, **options)
