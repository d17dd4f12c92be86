"""Cuts the test process off from the network, the user's AWS account and the user's Airflow."""

import atexit
import os
import shutil
import signal
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from hypothesis import HealthCheck, settings

GUARD = str(Path(__file__).parent / "support" / "loopback")
sys.path.insert(0, GUARD)
import_module("loopback_guard")

# Container images often forbid bytecode files, and then every run and every child process compiles the code again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A run started in the background ignores Ctrl-C, and so would the children that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

HOME = Path(tempfile.mkdtemp(prefix="agentrft-tests-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
(HOME / "sagemaker.yaml").write_text(
    "SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n"
)

for name in [name for name in os.environ if name.startswith(("AWS_", "AIRFLOW", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(
    PYTHONPATH=GUARD,
    AIRFLOW_HOME=str(HOME / "airflow"),
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-west-2",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    SAGEMAKER_USER_CONFIG_OVERRIDE=str(HOME / "sagemaker.yaml"),
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="true",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The environments of `make test-oldest` and `make test-newest` lack these packages, and the SDK needs Python 3.11.
NEEDING = {
    "sagemaker": ["jobs/requests/sdk", "docs/test_sagemaker_sdk.py", "local/service/test_sagemaker_sdk.py"],
    "playwright": ["ui/browser"],
    "celery": ["chaos"],
}
collect_ignore = [path for package, paths in NEEDING.items() if not find_spec(package) for path in paths]

pytest_plugins = ["airflow_agentrft.testing", "tests.support.fixtures", "tests.support.speedups", "tests.support.slow"]
