import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def verl_configs():
    """The config folder of verl's real wheel, which the Makefile unpacks beside the environment."""
    folder = Path(sys.prefix) / "verl/verl/trainer/config"
    assert folder.is_dir(), f"{folder} is missing. Run the tests with `make test`."
    return folder
