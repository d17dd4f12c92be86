"""A stand-in for SageMaker model customization that speaks its wire protocol on loopback.

It is written from AWS's documentation and SDK, apart from the provider's own reading of them, and has not been
compared with a live account. Comments that start with `Guess:` mark what those sources leave open.

A test holds the class in `service.py`, and fills its account through `contents.py`. A request enters through `http/`,
which hands it to an operation in `apis/` or `serving/`. `jobs/` runs the jobs, and `catalog/` says what may be asked
for. One region's state is in `account.py`. What all regions share is in `cloud.py`, `storage.py` and
`mlflow_server.py`.

To add an AWS API, subclass `Api` from `account.py`, mark its handlers with `@operation`, and list it in
`served_apis.py`. Faults, callbacks and the call log then cover it. Its state goes in its own attributes.
"""

from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.faults import Call, Fault
from airflow_agentrft.local.service.http.wire import Request, Response
from airflow_agentrft.local.service.jobs.backend import Backend, JobContext
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.outcomes import Outcome
from airflow_agentrft.local.service.jobs.simulated import SimulatedBackend
from airflow_agentrft.local.service.service import LocalService
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome

__all__ = [
    "Backend",
    "Call",
    "DeploymentOutcome",
    "Fault",
    "JobContext",
    "JobFailed",
    "LocalJob",
    "LocalService",
    "Outcome",
    "Request",
    "Response",
    "SimulatedBackend",
]
