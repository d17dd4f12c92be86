"""What the task's and the run's page show."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import DAG, task
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_agentrft import AgentRFTOperator, DPOOperator, JobSensor, MaxTokens, SFTOperator, Timeout
from airflow_agentrft.testing import Outcome
from tests.ui.reading import main_of, text_of, until

MARKUP = "<img src=x onerror=\"alert('x')\"></code></script>{{ 7 * 7 }}"


def test_a_finished_job(client, run_dag, local_sagemaker_with_mlflow, arguments, task_at):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(metrics={"rollout/reward/mean": [0.1, 0.25, 0.625]}))
    with DAG("panel") as dag:
        AgentRFTOperator(task_id="train", **arguments("AgentRFT", hyperparameters={"learning_rate": 3e-5}))
    run = run_dag(dag).check()
    service.calls.clear()
    page = client("viewer").get(task_at("panel", run.run_id, "train").url().replace("=-1", "={MAP_INDEX}"))
    text = text_of(page)
    tokens = run["train"].xcom["job"]["billed_tokens"]
    for expected in ["AgentRFT Completed", "Step 3 of 3", "100%", "learning_rate 3e-05", f"Billed tokens {tokens:,}"]:
        assert expected in text
    assert "step 1: 0.1 step 2: 0.25 step 3: 0.625" in text
    assert f"Data: train {service.datasets['AgentRFT']} Agent {service.agent_arn}" in text
    assert f'data-copy="{run["train"].output}"' in page.text
    assert 'data-live="false"' in page.text
    assert client("viewer").get("/agentrft/dags/panel/run", params={"run_id": run.run_id}).status_code == 200
    assert not service.calls


def test_a_job_shows_only_the_unit_that_it_is_billed_in(client, waiting_task):
    task = waiting_task("SFT")
    status = task.xcom()
    for tokens, seconds, shown in [(1200, 0, "Billed tokens 1,200"), (0, 90, "Billed time 90 s")]:
        task.set_xcom(status | {"job": status["job"] | {"billed_tokens": tokens, "billed_seconds": seconds}})
        for route in ("task", "run"):
            assert re.findall(r"Billed (?:tokens \S+|time \S+ s)", task.text(client(), route)) == [shown]


def test_a_plan_shows_the_agent_and_the_limits(client, run_dag, local_sagemaker, arguments, task_at):
    with DAG("panel", default_args={"plan_only": True}) as dag:
        AgentRFTOperator(task_id="rft", **arguments("AgentRFT", stop_when=Timeout("5400") | MaxTokens(10**6)))
        SFTOperator(task_id="sft", **arguments("SFT", max_runtime=7200))
    text = task_at("panel", run_dag(dag).check().run_id, "rft").text(client(), "run")
    assert "Stops after 90 min or after 1,000,000 tokens" in text
    assert f"Agent {local_sagemaker.agent_arn}" in text
    assert "Time limit 2 h 0 min" in text


def test_a_curve_catches_up_without_waiting_for_the_next_step(run_dag, local_sagemaker_with_mlflow, arguments, task_at):
    service = local_sagemaker_with_mlflow
    service.script(Outcome(hold=True, steps=10))
    outage = service.inject("access_denied", service="mlflow")
    with DAG("panel") as dag:
        AgentRFTOperator(task_id="train", **arguments("AgentRFT"))

    def watch():
        job = service.wait_for_job(timeout=300)
        try:
            status = task_at("panel", job.tags["airflow:run-id"], "train").xcom
            until(status)
            job.step(3)
            until(lambda: (status()["job"]["progress"] or {}).get("step") == 3)
            outage.clear()
            return until(lambda: status()["curves"].get("rollout/reward/mean"))
        finally:
            job.complete()

    with ThreadPoolExecutor() as pool:
        curve = pool.submit(watch)
        run_dag(dag).check()
    assert [step for step, _ in curve.result()] == [1, 2, 3]


def test_markup_stays_text(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.script(Outcome(failure=f"AlgorithmError: {MARKUP}"))
    with DAG("panel") as dag:
        SFTOperator(task_id="train", **arguments("SFT"))
    failed = task_at("panel", run_dag(dag).run_id, "train")
    assert f"The job failed AlgorithmError: {MARKUP}" in text_of(client().get(failed.url()))

    status = failed.xcom()
    texts = ["name", "arn", "status", "technique", "base_model_arn", "output_model_package_arn", "output_path"]
    status["job"] |= dict.fromkeys(texts, MARKUP) | {
        "hyperparameters": {MARKUP: [MARKUP]},
        "transitions": [{"status": MARKUP, "message": MARKUP}],
    }
    failed.set_xcom(status | {"curves": {MARKUP: [[1, 1]]}, "stop_reason": MARKUP, "note": MARKUP})
    pages = [client().get(failed.url(route)) for route in ("task", "run")]
    pages.append(client().get(task_at("panel", MARKUP, MARKUP).url()))
    for page in pages:
        assert MARKUP in text_of(page)
        assert not re.search('<img|</script|onerror="', main_of(page), re.I)


def test_tasks_without_a_job_say_why(client, run_dag, local_sagemaker, arguments, task_at):
    with DAG("panel") as dag:
        plan = SFTOperator(task_id="planned", **arguments("SFT", plan_only=True))
        plan >> SFTOperator(task_id="after", **arguments("SFT"))
        task(lambda: None, task_id="other")()
    run_id = run_dag(dag).run_id
    planned, after, other = (task_at("panel", run_id, name) for name in ("planned", "after", "other"))
    assert "Not a fine-tuning task" in text_of(client().get(other.url()))
    assert "after was skipped planned only made a plan" in after.text(client())
    assert client().get(planned.url("mlflow")).status_code == 404
    after.set_state("scheduled")
    assert "No job yet" in after.text(client())


def test_a_task_that_waits_for_quota_shows_the_refusal(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.quotas["customization"] = 1
    local_sagemaker.add_jobs(1, kind="SFT")
    with DAG("panel") as dag:
        SFTOperator(task_id="train", **arguments("SFT", quota_timeout=0.1))
    queued = task_at("panel", run_dag(dag).run_id, "train")
    queued.set_state("deferred")
    for route in ("task", "run"):
        assert "Waiting for a slot of the account's quota" in text_of(client().get(queued.url(route)))


def test_a_wrong_address_gets_a_page_that_says_so(client):
    for query, status, message in [
        ("task?run_id=r&task_id=t", 404, "no such instance"),
        ("task?run_id=r&task_id=t&map_index=" + "9" * 30, 404, "no such instance"),
        ("task?run_id=r&task_id=t&map_index=first", 400, "whole number"),
        ("task?run_id=r", 400, "task_id: Field required"),
        ("run?run_id=r", 404, "has no run r"),
    ]:
        reply = client().get(f"/agentrft/dags/panel/{query}")
        assert (reply.status_code, message in text_of(reply)) == (status, True), query


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list) and path[-1:] not in [("hyperparameters",), ("training_config",)]:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


def test_no_edit_of_the_xcom_breaks_a_page(client, waiting_task):
    waiting, browser = waiting_task(), client()
    status = waiting.xcom() | {"curves": {"loss": [[1, 0.5]]}}
    status["job"]["progress"] = {"step": 1, "total_steps": 4, "epoch": 1, "total_epochs": 2}
    status["job"]["transitions"] = [{"status": "Training", "started_at": status["updated_at"], "ended_at": None}]
    odd = [None, "", "\ud800", -1, 0, 10**400, 1e308, [], {}, "2026-01-01T00:00:00", "0001-01-01T00:00:00+09:00"]

    @settings(max_examples=150)
    @given(st.sampled_from(list(places_in(status))), st.sampled_from(odd))
    def check(path, value):
        edited = place = [copy.deepcopy(status)]
        *parents, last = (0, *path)
        for key in parents:
            place = place[key]
        place[last] = value
        waiting.set_xcom(edited[0])
        assert [browser.get(waiting.url(route)).status_code for route in ("task", "run")] == [200, 200]

    check()

    waiting.set_xcom(status | {"version": 2})
    assert "Install the same airflow-agentrft" in waiting.text(browser)


@pytest.fixture
def object_storage_xcom(monkeypatch, tmp_path):
    from airflow.providers.common.io.xcom import backend

    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", tmp_path.as_uri())
    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD", "0")

    def switch_on():
        monkeypatch.setenv("AIRFLOW__CORE__XCOM_BACKEND", f"{backend.__name__}.XComObjectStorageBackend")
        return backend.XComObjectStorageBackend

    yield switch_on
    backend._get_base_path.cache_clear()
    backend._get_threshold.cache_clear()


def test_a_custom_xcom_backend_is_read_and_written(client, waiting_task, object_storage_xcom, tmp_path):
    waiting = waiting_task()
    backend = object_storage_xcom()
    waiting.set_xcom(backend.serialize_value(waiting.xcom(), **waiting.id.to_json()))
    assert waiting.xcom().startswith("file:")
    assert waiting.job.name in text_of(client().get(waiting.url()))
    assert waiting.stop(client()).status_code == 204
    assert waiting.xcom("agentrft_stop").startswith("file:")
    assert "Stopping alice stopped it" in text_of(client().get(waiting.url()))

    for file in tmp_path.rglob("*"):
        if file.is_file():
            file.unlink()
    assert "cannot be read" in text_of(client().get(waiting.url()))


def test_the_run_shows_the_chain_and_counts_each_job_once(client, run_dag, local_sagemaker, arguments, task_at):
    local_sagemaker.script(Outcome(failure="AlgorithmError: diverged", package=True), name="broken")
    with DAG("panel") as dag:
        sft = SFTOperator(task_id="sft", **arguments("SFT"))
        dpo = DPOOperator(task_id="dpo", **arguments("DPO", model=sft.output))
        rft = AgentRFTOperator(task_id="rft", **arguments("AgentRFT", model=dpo.output))
        broken = SFTOperator(task_id="broken", **arguments("SFT", model=sft.output))
        rft >> broken >> DPOOperator(task_id="never", **arguments("DPO"))
        JobSensor(task_id="watch", job=sft.output["job_arn"])
        task(lambda: None, task_id="unrelated")()
    run = run_dag(dag)
    page = client().get(task_at("panel", run.run_id, "").url("run"))
    rows = re.findall(r'data-depth="(\d)".*?back=true">(\w+)', page.text, re.S)
    assert rows == [("0", "sft"), ("1", "dpo"), ("2", "rft"), ("1", "broken"), ("0", "watch")]
    text = text_of(page)
    tokens = sum(run[name].xcom["job"]["billed_tokens"] or 0 for name in ("sft", "dpo", "rft", "broken"))
    assert f"Jobs ended 4 of 4 Billed tokens {tokens:,}" in text
    assert f"From {local_sagemaker.model}" in text
    assert "Upstream failed, with no job: never" in text
    assert "unrelated" not in text
    assert run["rft"].output in page.text
    assert run["broken"].xcom["agentrft_status"]["job"]["output_model_package_arn"] not in page.text


def test_each_mapped_task_has_its_own_page_tries_and_stop(client, run_dag, local_sagemaker, arguments, task_at):
    """Airflow 3.4 keeps a mapped task's state in a region."""
    local_sagemaker.default_outcome = Outcome(hold=True, steps=10)
    with DAG("panel") as dag:
        trials = AgentRFTOperator.partial(task_id="sweep", **arguments("AgentRFT", wait_for_completion=False))
        trials.expand(hyperparameters=[{"max_steps": 7}, {"max_steps": 8}])
    first = run_dag(dag).check()
    replaced = local_sagemaker.job(first["sweep", 1].xcom["job_arn"])
    for job in local_sagemaker.jobs:
        job.fail("AlgorithmError: diverged")
    run = first.clear("sweep").check()
    tasks = [
        task_at("panel", run.run_id, "sweep", index, local_sagemaker.job(run["sweep", index].xcom["job_arn"]))
        for index in (0, 1)
    ]
    assert [f"max_steps {7 + each.map_index}" in each.text(client()) for each in tasks] == [True, True]
    assert [f"Try 1 {replaced.name}" in each.text(client()) for each in tasks] == [False, True]

    tasks[1].set_state("deferred")
    assert tasks[1].stop(client()).status_code == 204
    assert [each.job.stop_calls for each in tasks] == [0, 1]
    assert [bool(each.xcom("agentrft_stop")) for each in tasks] == [False, True]
