"""The DAG of the guide to the SageMaker SDK."""

import pytest

from tests.jobs.requests.sdk.conftest import quick_config_checks, sdk_on_loopback  # noqa: F401

pytestmark = pytest.mark.examples


def test_the_trainers_request_becomes_one_job_with_its_override(acme, run_snippet):
    sft = run_snippet("sagemaker_sdk.py").check()["sft"]

    (job,) = acme.jobs
    assert job.request["HyperParameters"]["max_epochs"] == "3"
    assert ":model-package/support/" in sft.output
