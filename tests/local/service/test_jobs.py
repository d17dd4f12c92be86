import io
import json
import math
import tarfile
import threading
from datetime import UTC, datetime, timedelta

import pytest

from airflow_agentrft.local.service import JobFailed, Outcome, SimulatedBackend
from airflow_agentrft.local.service.errors import LocalServiceError
from airflow_agentrft.local.service.jobs.simulated_scores import benchmark_evaluation
from tests.support.real_replies import reply_like

both_apis = pytest.mark.parametrize("kind", ["SFT", "AgentRFT"])
HOLD = Outcome(hold=True)


def statuses(reply):
    return [transition["Status"] for transition in reply["SecondaryStatusTransitions"]]


@pytest.mark.parametrize("kind", ["SFT", "DPO", "RLVR", "RLAIF", "AgentRFT"])
def test_a_job_completes_with_a_package_and_says_everywhere_that_it_is_simulated(service, api, kind):
    reply = api.describe(api.create(kind).wait())

    assert statuses(reply) == ["Starting", "Pending", "Downloading", "Training", "Uploading", "Completed"]
    package = api.client.describe_model_package(ModelPackageName=reply["OutputModelPackageArn"])
    container = package["InferenceSpecification"]["Containers"][0]
    assert container["BaseModel"]["HubContentName"] == service.model
    assert not {"ModelApprovalStatus", "ModelPackageName"} & package.keys()
    group = "/aws/sagemaker/Job/AgentRFT" if kind == "AgentRFT" else "/aws/sagemaker/TrainingJobs"
    events = service.client("logs").filter_log_events(logGroupName=group, logStreamNamePrefix="job/")["events"]
    assert len(events) > 2
    texts = [event["message"] for event in events] + [t["StatusMessage"] for t in reply["SecondaryStatusTransitions"]]
    texts.append(package["ModelPackageDescription"])
    texts.append(service.read(container["ModelDataSource"]["S3DataSource"]["S3Uri"] + "local-service.json").decode())
    assert [text for text in texts if "simulated" not in text] == []


@pytest.mark.parametrize(
    ("recording", "kind", "outcome"),
    [
        ("sft-completed", "SFT", Outcome()),
        ("dpo-completed", "DPO", Outcome()),
        ("rlaif-completed", "RLAIF", Outcome()),
        ("nova-sft-failed", "SFT", Outcome(failure="ClientError: no", package=True)),
    ],
)
def test_replies_have_the_fields_of_real_ones(service, api, recording, kind, outcome):
    real = reply_like(recording)
    service.script(outcome)

    reply = api.describe(api.create(kind, learning_rate=1e-5).wait())

    assert real.keys() - reply.keys() == set()
    assert ("ModelArtifacts" in reply) == ("ModelArtifacts" in real)
    assert real["OutputDataConfig"].keys() == reply["OutputDataConfig"].keys()
    assert reply["status"] == real["TrainingJobStatus"]


@both_apis
def test_steps_move_progress_but_not_the_modified_time(service, api, kind):
    service.script(HOLD)
    job = api.create(kind)
    before = api.describe(job)
    service.clock_skew = 100

    job.step(3)
    during = api.describe(job)
    job.complete()

    assert not before.get("ProgressInfo")
    assert during["ProgressInfo"]["CurrentStep"] == 3
    assert during["LastModifiedTime"] == before["LastModifiedTime"]
    assert api.describe(job)["LastModifiedTime"] >= before["LastModifiedTime"] + timedelta(seconds=100)


def test_progress_counts_steps_within_the_epoch(api):
    single_turn = api.describe(api.create("SFT", max_epochs=3).wait())["ProgressInfo"]
    agent = api.describe(api.create("AgentRFT", max_epochs=2, global_batch_size=32).wait())["ProgressInfo"]

    assert single_turn == {"CurrentEpoch": 3, "MaxEpoch": 3, "CurrentStep": 10, "TotalStepCountPerEpoch": 10}
    assert agent == {"CurrentEpoch": 2, "MaxEpoch": 2, "CurrentStep": 5, "StepsPerEpoch": 5, "BatchSize": 32}


@both_apis
def test_a_stopping_job_keeps_its_quota_slot(service, api, kind):
    service.quotas = {"customization": 1, "AgentRFT": 1}
    service.script(Outcome(hold=True, stop_seconds=math.inf))
    job = api.create(kind)

    api.call("stop", job)
    api.call("stop", job)

    assert api.describe(job)["status"] == "Stopping"
    with api.refuses("ResourceLimitExceeded"):
        api.create(kind, "second")
    job.finish_stopping()
    assert api.describe(job)["status"] == "Stopped"
    assert api.create(kind, "second").wait().status == "Completed"


def test_quotas_are_apart_and_can_be_zero(service, api):
    service.quotas["customization"] = 0

    with api.refuses("ResourceLimitExceeded"):
        api.create("DPO")
    assert api.create("Evaluation").wait().status == "Completed"
    quota = service.client("service-quotas").get_service_quota(ServiceCode="sagemaker", QuotaCode="L-92BDBBEF")
    assert quota["Quota"]["Value"] == 0


@pytest.mark.parametrize(("kind", "unknown"), [("SFT", "ValidationException"), ("AgentRFT", "ResourceNotFound")])
def test_error_codes_over_a_jobs_life(service, api, kind, unknown):
    service.script(HOLD)
    job = api.create(kind)

    with api.refuses("ResourceInUse"):
        api.create(kind)
    with api.refuses("ResourceInUse"):
        api.call("delete", job)
    job.complete()
    with api.refuses("ValidationException", r"is in status Completed\.$"):
        api.call("stop", job)
    api.call("delete", job)
    for verb in ("describe", "stop"):
        with api.refuses(unknown):
            api.call(verb, job)
    assert api.create(kind) is not job


@both_apis
def test_deletion_takes_a_phase(service, api, kind):
    job = api.create(kind).wait()
    service.phase_seconds = 600

    api.call("delete", job)

    assert api.describe(job)["status"] == "Deleting"


@both_apis
@pytest.mark.parametrize(
    ("outcome", "status", "has_package"),
    [
        (Outcome(failure=Outcome.CAPACITY), "Failed", False),
        (Outcome(failure="ClientError: bad row", package=True), "Failed", True),
        (Outcome(package=False), "Completed", False),
    ],
)
def test_scripted_endings(service, api, kind, outcome, status, has_package):
    service.script(outcome)

    reply = api.describe(api.create(kind).wait())

    assert (reply["status"], reply.get("FailureReason")) == (status, outcome.failure)
    assert ("OutputModelPackageArn" in reply) == has_package


@both_apis
def test_optional_fields_can_be_left_out(service, api, kind):
    service.script(Outcome(omit=["ProgressInfo", "MlflowDetails", "SecondaryStatusTransitions"]))

    trimmed, whole = (api.describe(api.create(kind, name).wait()) for name in ("trimmed", "whole"))

    assert whole.keys() - trimmed.keys() == {"ProgressInfo", "MlflowDetails", "SecondaryStatusTransitions"}


def test_scripts_go_to_matching_jobs_in_order(service, api):
    service.script(Outcome(failure="first"), Outcome(failure="second"), name="tune", kind="DPO")
    order = [("SFT", "tune-0"), ("DPO", "other"), ("DPO", "tune-1"), ("DPO", "tune-2"), ("DPO", "tune-3")]

    reasons = [api.create(kind, name).wait().failure_reason for kind, name in order]

    assert reasons == [None, None, "first", "second", None]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"prompt": "a", "completion": "b"}\n' * 5, "Number of samples 5 out of bounds between 8"),
        ('{"question": "a"}\n' * 8, "sample 1 needs completion and prompt or messages"),
        ('\ufeff{"prompt": "a", "completion": "b"}\n' * 8, "could not be read"),
        ("[1]\n" * 8, "must be an object"),
    ],
)
def test_bad_data_is_accepted_and_fails_late(service, api, content, reason):
    service.put(service.datasets["SFT"], content)

    reply = api.describe(api.create("SFT").wait())

    assert statuses(reply)[-3:] == ["Training", "Uploading", "Failed"]
    assert reason in reply["FailureReason"]


@pytest.mark.parametrize(
    ("name", "content"), [("p.csv", "task\r\n" + '"a\nb"\r\n' * 64), ("p.json", json.dumps([{"prompt": "a"}] * 64))]
)
def test_agent_data_comes_in_other_formats(service, api, name, content):
    service.datasets = service.datasets | {"AgentRFT": service.put(f"s3://data/{name}", content)}

    assert api.create("AgentRFT", global_batch_size=32).wait().current_step == 2


def test_the_runtime_cap_stops_a_job(service, api):
    service.step_seconds = 600

    job = api.create("SFT", edit=lambda request: request.update(StoppingCondition={"MaxRuntimeInSeconds": 1}))

    reply = api.describe(job.wait())
    assert (reply["status"], reply["SecondaryStatus"]) == ("Stopped", "MaxRuntimeExceeded")


@pytest.mark.parametrize(
    ("kind", "checkpoints", "promoted"), [("AgentRFT", True, True), ("AgentRFT", False, False), ("SFT", True, False)]
)
@pytest.mark.parametrize("hold", [True, False])
def test_only_an_agent_job_with_a_checkpoint_leaves_a_model_when_stopped(
    service, api, kind, checkpoints, promoted, hold
):
    service.script(Outcome(hold=hold, steps=100_000, step_seconds=0.01, checkpoints=checkpoints))
    job = api.create(kind).wait(step=2)

    api.call("stop", job)

    reply = api.describe(job.wait())
    assert (reply["status"], "OutputModelPackageArn" in reply) == ("Stopped", promoted)


def test_a_job_resumes_from_a_checkpoint_at_the_next_step(service, api):
    service.script(Outcome(steps=5, failure=Outcome.INTERNAL, at_step=3), Outcome(steps=5), Outcome(steps=5))
    failed = api.describe(api.create("AgentRFT", "first").wait())
    saved = service.packages(service.checkpoint_group)
    assert [(package.step, package.is_checkpoint) for package in saved[-2:]] == [(3, True), (3, False)]

    with api.refuses("ValidationException", "not a resumable"):
        api.create("AgentRFT", source=saved[-1].arn)
    with api.refuses("ValidationException", "must be unchanged"):
        api.create("AgentRFT", source=failed["ResumableCheckpoint"], group_size=4)
    resumed = api.create("AgentRFT", "resumed", source=failed["ResumableCheckpoint"]).wait()
    fresh = api.create("AgentRFT", "fresh", source=failed["OutputModelPackageArn"]).wait()

    assert [step for step, _ in resumed.metrics["rollout/reward/mean"]] == [4, 5]
    assert [step for step, _ in fresh.metrics["rollout/reward/mean"]] == [1, 2, 3, 4, 5]


def test_scores_repeat_and_rise_along_a_chain(service, api):
    def score(source):
        job = api.create("AgentRFTEvaluation", f"eval-{len(service.jobs)}", source=source).wait()
        return job.metrics["eval/reward/mean"][0][1]

    sft = api.create("SFT").wait().package_arn
    rft = api.create("AgentRFT", source=sft).wait().package_arn
    service.script(Outcome(quality=0.1))
    worse = api.create("AgentRFT", "worse", source=sft).wait().package_arn

    assert score(worse) < score(None) < score(sft) == score(sft) < score(rft)


def test_single_turn_scores_are_a_file_in_s3(service, api):
    service.script(Outcome(scores={"f1": 0.75}))
    api.create("Evaluation").wait()

    rows, uri = sorted(service.storage.under(f"{service.output_path}/job/output/output/"))

    assert "/details/" in rows
    assert uri.rpartition("/")[2].startswith("results_")
    assert list(json.loads(service.read(uri))["results"].values()) == [{"f1": 0.75}]


def test_the_judge_needs_the_answers_of_an_inference_job(service, api):
    def judge(name):
        answers = f"{service.output_path}/answers/output/output/run/eval_results/inference_output.jsonl"
        return api.create(
            "Evaluation",
            name,
            lambda request: request["ServerlessJobConfig"].update(EvaluationType="LLMAJEvaluation"),
            inference_data_s3_path=answers,
            llmaj_metrics='["Helpfulness", "Correctness"]',
        ).wait()

    assert "does not exist" in judge("early").failure_reason
    api.create("Evaluation", "answers", lambda r: r["HyperParameters"].update(name="run", task="inference_only")).wait()
    assert judge("judge").status == "Completed"
    [uri] = service.storage.under(f"{service.output_path}/judge/")
    assert json.loads(service.read(uri))["results"].keys() == {"Helpfulness", "Correctness"}


def test_an_ordinary_job_writes_an_archive_and_no_package(service, api):
    reply = api.describe(api.create("Training").wait())

    with tarfile.open(fileobj=io.BytesIO(service.read(reply["ModelArtifacts"]["S3ModelArtifacts"]))) as archive:
        assert "SIMULATED.txt" in archive.getnames()
    assert "OutputModelPackageArn" not in reply


@pytest.mark.parametrize(("steps", "package", "uploaded"), [(1, None, True), (0, None, False), (1, False, False)])
def test_a_stopped_ordinary_job_uploads_what_it_has_saved(service, api, steps, package, uploaded):
    service.script(Outcome(hold=True, package=package))
    job = api.create("Training")
    job.step(steps)

    job.stop()

    assert ("ModelArtifacts" in api.describe(job)) == uploaded
    assert bool(service.storage.under(f"{service.output_path}/job/")) == uploaded


def test_a_back_end_hands_files_down_a_chain(service, api):
    class Appending:
        label = "appended"

        def run(self, job):
            job.save_model(
                {"weights": job.source_files().get("weights", b"") + f"{job.kind}{len(job.rows())}".encode()}
            )

    service.backend = Appending()
    api.create("DPO", "second", source=api.create("SFT").wait().package_arn).wait()

    assert service.read(service.packages()[-1].uri + "weights") == b"SFT80DPO160"


@pytest.mark.parametrize(("error", "reason"), [(JobFailed("mine"), "mine"), (KeyError("bug"), "InternalServerError")])
def test_an_exception_in_a_back_end_fails_the_job(service, api, error, reason):
    class Breaking(SimulatedBackend):
        def measure(self, job, batch, step):
            raise error

    service.backend = Breaking()

    assert api.describe(api.create("AgentRFT").wait())["FailureReason"].startswith(reason)


def test_a_model_that_cannot_be_written_fails_the_job(service, api):
    class Texting(SimulatedBackend):
        def run(self, job):
            job.save_model({"weights": "not bytes"})

    service.backend = Texting()

    assert "TypeError" in api.create("Training").wait().failure_reason


def test_an_ended_job_cannot_be_controlled(service):
    [job] = service.add_jobs(1, finished=True)

    with pytest.raises(LocalServiceError, match="already Completed"):
        job.fail()


def test_held_jobs_take_no_threads(service):
    before = threading.active_count()

    service.add_jobs(500)

    assert len(service.running) == 500
    assert threading.active_count() <= before + 1


def test_the_status_filter_of_training_jobs_applies_after_paging(service, api):
    for kind in ("SFT", "AgentRFT"):
        service.add_jobs(3, kind, finished=True, age=60)
        service.add_jobs(1, kind)
    options = {"StatusEquals": "InProgress", "MaxResults": 3, "SortOrder": "Ascending"}

    first = api.client.list_training_jobs(**options)
    second = api.client.list_training_jobs(**options, NextToken=first["NextToken"])

    assert (len(first["TrainingJobSummaries"]), len(second["TrainingJobSummaries"])) == (0, 1)
    assert "NextToken" not in second
    assert len(api.client.list_jobs(JobCategory="AgentRFT", **options)["JobSummaries"]) == 1


@pytest.mark.parametrize("order", ["Ascending", "Descending"])
@pytest.mark.parametrize("by", ["Name", "CreationTime"])
def test_pages_cover_each_job_once_while_others_come_and_go(service, api, by, order):
    jobs = service.add_jobs(25, finished=True, age=60)
    seen = []

    for page in api.client.get_paginator("list_training_jobs").paginate(SortBy=by, SortOrder=order):
        seen += [summary["TrainingJobName"] for summary in page["TrainingJobSummaries"]]
        api.client.delete_training_job(TrainingJobName=seen[-1])

    assert seen == sorted((job.name for job in jobs), reverse=order == "Descending")


def test_a_listing_by_modified_time_finds_an_old_job_that_just_ended(service, api):
    service.add_jobs(20, finished=True, age=3600)
    old = service.add_jobs(5, age=3600)[2]
    old.complete()

    reply = api.client.list_training_jobs(LastModifiedTimeAfter=datetime.now(UTC) - timedelta(minutes=10))

    assert [summary["TrainingJobArn"] for summary in reply["TrainingJobSummaries"]] == [old.arn]


@pytest.mark.parametrize(("task", "metric"), [("math", "math_exact_match"), ("strong_reject", "deflection")])
def test_a_benchmark_reports_only_its_own_metric(task, metric):
    assert set(benchmark_evaluation({"task": task}, 0.5)[0]) == {metric, f"{metric}_stderr"}
