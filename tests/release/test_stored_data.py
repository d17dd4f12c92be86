"""What a release stored about datasets opens in every later one. Never edit a sample: add one for the new format."""

import json
import shutil
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_agentrft import PrepareDatasetOperator
from airflow_agentrft.cli import run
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

    added = {"asked_in_train": 0}
    assert report["splits"] == {name: split | added for name, split in SAMPLE["report"]["splits"].items()}
    assert report.keys() >= SAMPLE["report"].keys()


def test_data_that_a_stored_run_had_is_skipped(weekly, run_dag, monkeypatch):
    (last,) = SAMPLE["variables"].values()
    with monkeypatch.context() as patch:
        patch.setattr("airflow.models.DagRun.generate_run_id", lambda **_: last["run_id"])
        run_dag(weekly()).check()

    assert run_dag(weekly(skip_if_unchanged=True), variables=SAMPLE["variables"])["data"].state == "skipped"


def test_stored_history_keeps_its_rows_and_chats_in_train(tmp_path):
    """The sample is of the turns 0 and 1 of the chats 0 to 9, which all went to train."""

    def chat(n, turns):
        return [{"role": role, "content": f"{role} {n}.{turn}"} for turn in turns for role in ("user", "assistant")]

    rows = [{"n": n, "messages": chat(n, turns)} for n in range(20) for turns in [[0] if n % 2 else [1, 2]]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (history := tmp_path / "out/history").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("stored") / "history-1.keys", history / f"{'0' * 32}-0.keys")

    options = ["--destination", str(tmp_path / "out"), "--split", "train=0.1,test=0.9"]
    assert run(["prepare", str(tmp_path / "a.jsonl"), "-t", "SFT", *options]) == 0
    (test,) = tmp_path.glob("out/*/test.jsonl")
    assert min(json.loads(line)["n"] for line in test.read_text().splitlines()) >= 10
