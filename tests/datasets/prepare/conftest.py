import json

import pytest

from airflow_agentrft.datasets.prepare.options import read_options
from airflow_agentrft.datasets.prepare.preparation import Target, prepared


@pytest.fixture
def save(tmp_path):
    """Saves rows, text or bytes under raw/."""

    def run(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / "raw" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return run


@pytest.fixture
def prepare(tmp_path):
    """From raw/ to out/, unless told otherwise. Returns the report."""

    def run(s3=None, nova=None, sequence_tokens=None, **given):
        usual = {"sources": tmp_path / "raw", "technique": "SFT", "destination": tmp_path / "out"}
        with prepared(read_options(**usual | given), Target(nova, sequence_tokens), s3) as preparation:
            if preparation.report.rows_digest:
                preparation.publish()
        return preparation.report

    return run
