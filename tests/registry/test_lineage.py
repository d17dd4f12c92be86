import json
from dataclasses import replace
from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_agentrft import CustomizationHook, PromoteModelOperator
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.local.service import Outcome
from airflow_agentrft.registry.origin import provenance
from tests.support.tasks import started, trainer


def etag(service, uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return service.client("s3").head_object(Bucket=bucket, Key=key)["ETag"].strip('"')


def test_a_model_leads_back_to_its_parents_jobs_and_data(run_dag, service, capsys):
    service.default_outcome = Outcome(steps=1)
    raw = f"s3://{service.bucket}/raw/chats.jsonl"
    service.put(raw, service.read(service.datasets["SFT"]).decode().encode("utf-16"))  # It needs a clean copy.
    versions = {"raw": etag(service, raw), "agent": etag(service, service.datasets["AgentRFT"])}
    with DAG("chain") as dag:
        sft = trainer(service, task_id="sft", training_dataset=raw)
        rft = trainer(service, "AgentRFT", task_id="rft", model=sft.output)
        PromoteModelOperator(task_id="promote", model=rft.output, scores={"f1": 0.8}, metadata={"ticket": "ML-7"})
    run = run_dag(dag).check()
    for uri in (raw, service.datasets["AgentRFT"]):
        service.put(uri, b"next week's data")

    model = CustomizationHook(None).lineage(run["rft"].output)

    (parent,), job = model["parents"], model["job"]
    assert (model["in_use"], model["scores"], model["metadata"]) == (True, {"f1": 0.8}, {"ticket": "ML-7"})
    assert model["promotion"]["dag_version"] is not None
    assert job["run"] == model["promotion"] | {"task_id": "rft", "run_id": run.run_id}
    assert (job["arn"], parent["job"]["arn"]) == (run["rft"].xcom["job_arn"], run["sft"].xcom["job_arn"])
    assert service.agent_arn in str(job["code"]["agent"])
    assert [(data["uri"], data["version"]) for data in job["data"]] == [
        (service.datasets["AgentRFT"], versions["agent"])
    ]
    assert parent["job"]["data"][0]["sources"] == [{"uri": raw, "version": versions["raw"]}]
    assert model["unknown"] == []
    # One step each: 800 tokens at $2 a million, and 25,600 that are read or written and then trained on.
    assert [each["cost"]["usd"] for each in (parent["job"], job, model)] == pytest.approx([0.0016, 0.01344, 0.01504])

    capsys.readouterr()
    assert agentrft(["models", "show", f"{service.group}/2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == model
    assert agentrft(["models", "show", service.group]) == 0
    shown = capsys.readouterr().out
    assert all(
        text in shown
        for text in ("Approved, in use", "ticket: ML-7", "parents: $0.0150", f"{raw} (version {versions['raw']})")
    )


def test_a_rolled_back_model_does_not_owe_its_status_to_its_promotion(run_in_memory, service, capsys):
    service.add_package(approval="Approved")
    with DAG("up") as dag:
        PromoteModelOperator(task_id="promote", model=service.add_package())
    run_in_memory(dag).check()
    assert agentrft(["models", "rollback", service.group]) == 0
    capsys.readouterr()

    assert agentrft(["models", "show", f"{service.group}/2"]) == 0

    shown = capsys.readouterr().out
    assert ("Promoted by" in shown, "Rolled back by" in shown, "Status set by" in shown) == (True, True, False)


def test_what_cannot_be_found_is_said_to_be_unknown(service):
    hook = CustomizationHook(None)
    imported = hook.lineage(service.add_package())
    assert (imported["job"], imported["in_use"], len(imported["unknown"])) == (None, False, 1)

    started(service).complete()
    outside = hook.lineage(service.packages()[-1].arn)
    assert (outside["job"]["name"], outside["job"]["run"], outside["job"]["data"][0]["version"]) == (
        "outside",
        None,
        None,
    )
    assert "The version of s3://" in outside["unknown"][0]
    assert (outside["cost"]["usd"], imported["cost"]["usd"]) == (None, None)

    service.inject("access_denied", "GetObject")
    assert "provenance of job outside could not be read" in hook.lineage(outside["package"])["unknown"][0]


def test_data_that_is_newer_than_the_job_is_not_taken_for_what_it_read(service):
    hook = CustomizationHook(None)
    job = hook.get_job(started(service).name)
    assert provenance.data_of(hook.aws, job)[0].version == etag(service, job.inputs["train"])
    assert provenance.data_of(hook.aws, replace(job, created_at=job.created_at - timedelta(1)))[0].version is None


def test_the_list_always_shows_the_model_in_use(service, capsys):
    for approval in ("Approved", "Rejected", None):
        service.add_package(approval=approval)
    assert agentrft(["models", "list", service.group, "--limit", "1"]) == 0
    out, err = capsys.readouterr()
    assert [line.split("  ")[0] for line in out.splitlines()] == ["Version", "3", "1"]
    assert ("Approved, in use" in out, "1 more" in err) == (True, True)


@pytest.mark.parametrize(
    ("model", "message"), [("{}", "no approved package"), ("{}/9", "was not found"), ("{}/v1", "GROUP/VERSION")]
)
def test_a_model_that_is_not_there_is_a_mistake(service, capsys, model, message):
    assert agentrft(["models", "show", model.format(service.group)]) == 2
    assert message in capsys.readouterr().err
