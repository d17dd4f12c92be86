"""Checks a dataset before a job is paid for, and writes a clean copy where SageMaker needs one."""

from airflow_agentrft.datasets.check import check_dataset
from airflow_agentrft.datasets.report import Report
from airflow_agentrft.datasets.rules.nova import is_nova
from airflow_agentrft.datasets.storage import AccessError, dataset_version

__all__ = ["AccessError", "Report", "check_dataset", "dataset_version", "is_nova"]
