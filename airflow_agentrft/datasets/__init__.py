"""Reads, checks and prepares datasets.

A row passes `read` (bytes to JSON), `layouts` (JSON to the one model in `chat.py`), `rules` (is it fit to train on?)
and, unless a job takes it as it is, `write`.
`intake.py` runs those steps for both users of rows: `check`, which reports on a dataset before a job is paid for,
and `prepare`, which makes splits from raw files.
"""

from airflow_agentrft.datasets.check.checker import check_dataset
from airflow_agentrft.datasets.check.report import Report
from airflow_agentrft.datasets.rules.nova import is_nova
from airflow_agentrft.datasets.storage import AccessError, dataset_version

__all__ = ["AccessError", "Report", "check_dataset", "dataset_version", "is_nova"]
