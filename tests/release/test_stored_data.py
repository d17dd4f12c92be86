"""What a release stored about datasets opens in every later one. Never edit a sample: add one for the new format."""

import json
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_agentrft import PrepareDatasetOperator
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.errors import InvalidInputError

SAMPLE = json.loads((Path(__file__).with_name("stored") / "data-1.json").read_text())


@pytest.fixture
def weekly(tmp_path, monkeypatch):
    """The DAG that made the sample."""
    monkeypatch.chdir(tmp_path)
    Path("faq.csv").write_text(SAMPLE["source"], encoding="utf-8")

    def build(**changes):
        with DAG("weekly") as dag:
            given = {"sources": "faq.csv", "technique": "SFT", "destination": "out", "max_bad_share": 0.1}
            PrepareDatasetOperator(task_id="data", split={"train": 0.7, "test": 0.3}, **given | changes)
        return dag

    return build


@pytest.mark.parametrize(("kind", "name"), [("prepared", "train.jsonl"), ("clean copy", "data.jsonl")])
def test_a_stored_manifest_names_its_sources(tmp_path, kind, name):
    stored, manifest = SAMPLE["manifests"][kind], tmp_path / "manifest.json"
    manifest.write_text(json.dumps(stored))
    opened = read_manifest(str(tmp_path / name), None).to_json()
    assert opened["sources"] == stored["sources"] != []
    assert opened.keys() >= stored.keys()

    manifest.write_text(json.dumps(stored | {"version": 999}))
    with pytest.raises(InvalidInputError, match="format 999"):
        read_manifest(str(tmp_path / name), None)


def test_the_same_rows_get_the_stored_splits_names_and_report(weekly, run_dag):
    report = run_dag(weekly()).check()["data"].xcom["report"]

    assert report["splits"] == SAMPLE["report"]["splits"]
    assert report.keys() >= SAMPLE["report"].keys()


def test_data_that_a_stored_run_had_is_skipped(weekly, run_dag, monkeypatch):
    (last,) = SAMPLE["variables"].values()
    with monkeypatch.context() as patch:
        patch.setattr("airflow.models.DagRun.generate_run_id", lambda **_: last["run_id"])
        run_dag(weekly()).check()

    assert run_dag(weekly(skip_if_unchanged=True), variables=SAMPLE["variables"])["data"].state == "skipped"
