"""The whole loop: `weekly_retraining` fills the registry, and `on_new_model` serves what it says."""

import json
import re
from unittest.mock import ANY

import pytest
from airflow.sdk import DAG, Asset

from airflow_agentrft import CustomizationHook, RollbackModelOperator
from airflow_agentrft.local.demo.examples import script_jobs
from airflow_agentrft.local.demo.weekly import add_day_of_chats
from airflow_agentrft.local.service import Outcome
from tests.support.registry import answering, statuses


@pytest.fixture
def week(run_example, service):
    """A run after another day of chats, whose model answers this share of them. With None, nothing is new."""
    days = iter(range(100, 200))

    def run(quality, **conf):
        if quality is not None:
            add_day_of_chats(service, next(days))
            service.script(Outcome(quality=quality), kind="DPO")
        return run_example("weekly_retraining.py", conf=conf).check()

    return run


def skipped(run):
    return {name for name, state in run.states.items() if state == "skipped"}


def questions_in(service, uri):
    return set(re.findall(rb"[Oo]rder (\d+)", service.read(uri)))


def test_five_weeks(week, run_example, run_dag, service):
    def answer_after(task):
        """Airflow starts the serving DAG on each event of the asset."""
        for _ in task.asset_events:
            run_example("on_new_model.py").check()
        return CustomizationHook().chat("approved-model", "Where is my order?")

    def from_model_of(run):
        return f"A simulated answer from {run['dpo'].output}."

    first = week(0.6)
    assert skipped(first) == set()
    assert "may fail" not in first["sft"].log + first["dpo"].log
    assert answer_after(first["promote"]) == from_model_of(first)

    better = week(0.95)
    assert skipped(better) == set()
    assert better["before"].output["reward"] == pytest.approx(0.6, abs=0.05)
    assert better["after"].output["reward"] == pytest.approx(0.95, abs=0.05)
    assert answer_after(better["promote"]) == from_model_of(better)
    assert "weekly_retraining: promoted" in better["summary"].log

    test, pairs = (
        questions_in(service, uri) for uri in (better["data"].output["test"], better["votes"].output["train"])
    )
    assert (len(test) > 30, len(pairs) > 100, test & pairs) == (True, True, set())
    assert b"cannot find" not in service.read(better["data"].output["train"])

    jobs_so_far = len(service.jobs)
    quiet = week(None)
    assert (skipped(quiet), len(service.jobs)) == (quiet.states.keys() - {"in_use", "summary"}, jobs_so_far)
    assert answer_after(quiet["promote"]) == from_model_of(better)
    assert "weekly_retraining: unchanged" in quiet["summary"].log
    assert list(quiet["summary"].output["skipped_data"]) == ["data"]
    assert "- data skipped: The run " in quiet["summary"].output["markdown"]

    worse = week(0.6)
    assert skipped(worse) == {"review", "promote"}
    assert answer_after(worse["promote"]) == from_model_of(better)
    assert "weekly_retraining: rejected" in worse["summary"].log

    with DAG("roll_back") as dag:
        RollbackModelOperator(task_id="back", model_package_group=service.group, outlets=[Asset("approved_model")])
    assert answer_after(run_dag(dag).check()["back"]) == from_model_of(first)

    assert (len(service.jobs), service.running) == (4 + 4 + 4, [])


def test_a_week_with_too_few_pairs_goes_on_with_the_sft_model_and_new_pairs_alone_are_trained_on(week, service):
    def log_only(votes):
        """The same good answers, of which the first `votes` get a rival that was voted down."""
        for uri, calls in logs.items():
            good = [call for call in calls if call.get("vote") != "down"]
            bad = [call for call in calls if call.get("vote") == "down"]
            service.put(uri, good + bad[:votes])

    listed = service.client("s3").list_objects_v2(Bucket=service.bucket, Prefix="chats/")["Contents"]
    uris = [f"s3://{service.bucket}/{each['Key']}" for each in listed]
    logs = {uri: list(map(json.loads, service.read(uri).splitlines())) for uri in uris}

    log_only(votes=0)
    service.script(Outcome(quality=0.7), kind="SFT")
    first = week(None)
    assert first["promote"].output == first["dpo"].output == first["sft"].output
    assert "has 0 rows, and a batch needs 16" in first["dpo"].xcom["not_trained"]
    assert "dpo had too few rows to train on" in first["summary"].output["markdown"]
    assert "DPO" not in [job.kind for job in service.jobs]

    log_only(votes=1)  # In each of seven files, so still less than a batch.
    same = week(None)
    assert (len(service.jobs), same["sft"].output) == (3, first["sft"].output)
    assert (same["summary"].output["outcome"], statuses(service)) == ("rejected", ["Approved"])
    assert f"- sft reused {service.group}/1" in same["summary"].output["markdown"]

    log_only(votes=30)
    service.script(Outcome(quality=0.98), kind="DPO")
    second = week(None)
    assert second["data"].xcom["report"]["rows_digest"] == first["data"].xcom["report"]["rows_digest"]
    assert second["promote"].output == second["dpo"].output != second["sft"].output
    assert [job.kind for job in service.jobs[3:]] == ["DPO", "Evaluation"]


def test_a_person_who_is_asked_has_the_last_word(week, service, monkeypatch):
    questions = answering(monkeypatch, "Reject")

    run = week(0.9, review=True)

    assert "| reward |" in questions[0]
    assert (run["gate"].output["passed"], run["promote"].state) == (True, "skipped")
    assert statuses(service) == [None, "Rejected"]  # The SFT stage's package is never judged.
    assert "reviewer rejected" in run["summary"].log

    questions = answering(monkeypatch, "Approve")
    run = run.clear("review", "promote").check()

    assert (run["promote"].output, statuses(service)) == (run["dpo"].output, [None, "Approved"])


def test_a_failed_job_fails_the_run_and_still_sends_the_message(run_example, service):
    service.script(Outcome(failure="ClientError: row 7 is too long"), kind="SFT")

    run = run_example("weekly_retraining.py")

    assert (run.state, run["promote"].state) == ("failed", "upstream_failed")
    assert [job.kind for job in service.jobs] == ["SFT"]
    assert "weekly_retraining: failed" in run["summary"].log


def test_the_demos_runs_are_a_promotion_a_rejection_and_a_review(run_example, service, monkeypatch):
    script_jobs(service)
    service.add_package(approval="Approved", quality=0.6)
    questions = answering(monkeypatch, "Approve")

    better = run_example("weekly_retraining.py").check()
    with monkeypatch.context() as patch:
        patch.setattr("airflow_agentrft.local.demo.weekly.WEAK_RUN", ANY)  # A test cannot choose its run's id.
        weak = run_example("weekly_retraining.py").check()
    assert (better["summary"].output["outcome"], weak["summary"].output["outcome"]) == ("promoted", "rejected")
    assert questions == []

    reviewed = run_example("weekly_retraining.py", conf={"review": True}).check()
    assert (len(questions), reviewed["promote"].state) == (1, "success")
