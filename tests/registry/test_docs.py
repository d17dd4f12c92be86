"""The DAGs of docs/guides/promotion.md do what the page says."""

import pendulum

from airflow_agentrft.testing import Outcome
from tests.docs.pages import ROOT
from tests.docs.test_pages import run_python


def test_a_reader_promotes_rolls_back_and_hears_of_a_rejection(run_dag, service, monkeypatch):
    service.create_role("agentrft-job")
    service.create_group("support")
    service.put("s3://acme/sft/2026-01-05.jsonl", service.read(service.datasets["SFT"]))
    first = service.add_package(group="support", approval="Approved", quality=0.5)
    service.script(Outcome(steps=1, quality=0.8), kind="SFT")
    monkeypatch.setattr("airflow_agentrft.operators.base.JobOperator._interval", lambda _: 0.05)
    pages = (ROOT / f"docs/guides/{name}.md" for name in ("promotion", "rollback"))
    dags = {dag.dag_id: dag for page in pages for dag in run_python(page, monkeypatch)}

    promote = run_dag(dags["retrain"], logical_date=pendulum.datetime(2026, 1, 5)).check()["promote"]
    back = run_dag(dags["roll_back"]).check()["back"]

    assert [task.asset_events[-1]["model_in_use"] for task in (promote, back)] == [promote.output, first]
    assert run_dag(dags["on_any_change"]).check()["in_use"].output == first
    assert run_dag(dags["check_the_base_model"]).check()["tell"].state == "success"
