import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.jobs.cost.prices import PriceList
from airflow_agentrft.jobs.cost.report import cost_report
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.requests.step_args import tag_value
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.local.service import Outcome

DAY = 86400


@pytest.fixture
def hour_of_rlvr(service):
    """Makes a job that costs $80."""

    def make(dag_id, run_id, end="complete", days_ago=0, installation="ours"):
        tags = Owner(TaskInstanceId(dag_id, run_id, "train"), installation).tags() if dag_id else {}
        request = service.sample_request("RLVR", f"job-{len(service.jobs)}")
        service.script(Outcome(hold=True))
        service.clock_skew = -3600 - days_ago * DAY
        service.client().create_training_job(
            **request | {"Tags": [{"Key": k, "Value": tag_value(v)} for k, v in tags.items()]}
        )
        service.clock_skew += 3600
        if end:
            getattr(service.jobs[-1], end)()
        service.clock_skew = 0

    return make


def report(capsys, *arguments):
    capsys.readouterr()
    assert agentrft(["cost", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_job_counts_for_its_dag_run_and_period(hour_of_rlvr, capsys):
    hour_of_rlvr("weekly", "old", days_ago=40)
    for end in ("complete", "fail", "stop"):
        hour_of_rlvr("weekly", "one", end, days_ago=3)
    hour_of_rlvr("weekly", "two")
    hour_of_rlvr("other", "one")
    hour_of_rlvr(None, None)

    assert {dag["dag_id"]: round(dag["usd"]) for dag in report(capsys)["dags"]} == {"other": 80, "weekly": 320}
    runs = report(capsys, "--dag", "weekly", "--since", "8w")["runs"]
    assert {run["run_id"]: round(run["usd"]) for run in runs} == {"old": 80, "one": 240, "two": 80}
    assert round(report(capsys, "--since", "7d", "--until", f"{datetime.now(UTC) - timedelta(1):%F}")["usd"]) == 240
    one = report(capsys, "--dag", "weekly", "--run", "one")
    assert [job["status"] for job in one["jobs"]] == ["Completed", "Failed", "Stopped"]
    assert CustomizationHook(None).run_cost("weekly", "one") == one
    assert round(report(capsys, "--run", "old", "--prices", '{"RLVR/*": {"hour": 5}}')["usd"]) == 5


def test_a_sum_with_a_gap_is_shown_as_unknown(hour_of_rlvr, capsys):
    hour_of_rlvr("weekly", "one")
    hour_of_rlvr("weekly", "one", end=None)

    assert report(capsys)["usd"] is None
    for arguments in ([], ["--dag", "weekly"], ["--run", "one"]):
        assert agentrft(["cost", *arguments]) == 0
        shown = capsys.readouterr().out
        assert all(text in shown for text in ("unknown, at least $80.", "has not ended", "Judge models"))


def test_another_airflows_run_of_the_same_name_is_left_out(hour_of_rlvr):
    for installation in ("ours", "staging", None):
        hour_of_rlvr("weekly", "run #1", installation=installation)
    aws = CustomizationHook(None).aws

    found = cost_report(aws, PriceList(aws), run_id="run #1", installations=["ours"])

    assert [job["installation"] for job in found["jobs"]] == ["ours", None]


def test_a_generated_run_id_spares_the_calls_for_older_jobs(hour_of_rlvr, service):
    run_id = f"scheduled__{datetime.now(UTC).isoformat()}"
    hour_of_rlvr("weekly", "old", days_ago=5)
    hour_of_rlvr("weekly", run_id)

    assert round(CustomizationHook(None).run_cost("weekly", run_id)["usd"]) == 80
    assert len(service.calls_to("ListTags")) == 1


@pytest.mark.parametrize("arguments", [["--since", "lately"], ["--since", "nand"], ["--since", "1d", "--until", "2d"]])
def test_a_period_that_is_none_is_a_mistake(service, capsys, arguments):
    assert agentrft(["cost", *arguments]) == 2
    assert "--since" in capsys.readouterr().err


def test_jobs_are_added_up_by_a_tag(hour_of_rlvr, service, capsys):
    for customer in ("globex", "acme", "globex", None):
        hour_of_rlvr("weekly", "one")
        if customer:
            service.client().add_tags(ResourceArn=service.jobs[-1].arn, Tags=[{"Key": "customer", "Value": customer}])

    totals = report(capsys, "--by-tag", "customer")["tags"]

    assert [(each["value"], round(each["usd"])) for each in totals] == [("acme", 80), ("globex", 160), (None, 80)]
    assert agentrft(["cost", "--by-tag", "customer"]) == 0
    assert re.search(r"globex\s+2\s+\$160\..*\n.*not tagged", capsys.readouterr().out)
