"""An Airflow plugin that only imports. Workers are forked, so each task is spared seconds of the same imports."""

import airflow.providers.amazon.aws.hooks.base_aws  # noqa: F401

import airflow_agentrft.datasets.check.checker
import airflow_agentrft.operators.training
import airflow_agentrft.sensors.job  # noqa: F401
