import contextlib
import time
from email.utils import parsedate_to_datetime

import boto3
import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service import Outcome


@pytest.mark.parametrize(
    ("fault", "code", "status"),
    [
        ("throttle", "ThrottlingException", 400),
        ("server_error", "InternalFailure", 500),
        ("unavailable", "503", 503),
        ("expired_token", "ExpiredTokenException", 400),
        ("invalid_key", "UnrecognizedClientException", 400),
        ("access_denied", "AccessDeniedException", 400),
    ],
)
def test_a_refused_create_makes_no_job(service, api, fault, code, status):
    service.inject(fault, "Create*", times=1)

    with pytest.raises(ClientError) as caught:
        api.create("SFT")

    response = caught.value.response
    assert (response["Error"]["Code"], response["ResponseMetadata"]["HTTPStatusCode"]) == (code, status)
    assert service.jobs == []
    assert api.create("SFT").wait().status == "Completed"


@pytest.mark.parametrize(("fault", "jobs"), [("drop", 0), ("lost_reply", 1)])
def test_a_closed_connection_may_or_may_not_have_made_the_job(service, api, fault, jobs):
    service.inject(fault, "CreateJob")

    with pytest.raises(ConnectionClosedError):
        api.create("AgentRFT")

    assert len(service.jobs) == jobs


def test_boto3s_own_retry_after_a_lost_reply_meets_its_own_job(service, api):
    service.inject("lost_reply", "CreateTrainingJob", times=1)

    with api.refuses("ResourceInUse"):
        boto3.client("sagemaker").create_training_job(**service.sample_request("SFT", "job"))

    assert [call.code for call in service.calls] == ["lost_reply", "ResourceInUse"]


def test_a_malformed_reply_parses_as_empty(service, api):
    [job] = service.add_jobs(1)
    service.inject("malformed")

    assert api.call("describe", job).keys() == {"ResponseMetadata"}


def test_a_fault_keeps_to_its_job_and_key_until_cleared(service, api):
    first, second = service.add_jobs(2)
    fault = service.inject("access_denied", job=first.name, access_key="testing")

    api.describe(second)
    service.client(access_key="other").describe_training_job(TrainingJobName=first.name)
    with api.refuses("AccessDeniedException"):
        api.describe(first)
    fault.clear()
    api.describe(first)

    assert fault.hits == 1
    assert [(call.access_key, call.job_name, call.code) for call in service.calls] == [
        ("testing", second.name, "OK"),
        ("other", first.name, "OK"),
        ("testing", first.name, "AccessDeniedException"),
        ("testing", first.name, "OK"),
    ]


def test_a_timed_fault_ends_by_itself(service, api):
    began = time.monotonic()
    service.inject("server_error", seconds=0.2)

    while not service.calls or service.calls[-1].code != "OK":
        with contextlib.suppress(ClientError):
            api.client.list_training_jobs()

    assert time.monotonic() - began >= 0.2


def test_an_outage_spares_s3_unless_it_is_named(service, api):
    s3, sample = service.client("s3"), {"Bucket": service.bucket, "Key": "samples/sft.jsonl"}
    service.inject("server_error")
    assert s3.get_object(**sample)["Body"].read() == service.read(service.datasets["SFT"])

    service.inject("access_denied", "GetObject")
    service.inject("expired_token", service="sts")

    with api.refuses("AccessDenied"):
        s3.get_object(**sample)
    with api.refuses("ExpiredToken"):
        service.client("sts").get_caller_identity()


def test_callbacks_see_the_state_on_either_side_of_a_call(service, api):
    seen = []
    service.before("CreateJob", lambda call: seen.append((call.job_name, len(service.jobs))), times=1)
    service.after("CreateJob", lambda call: seen.append((call.code, len(service.jobs))), times=1)

    api.create("AgentRFT", "first")
    api.create("AgentRFT", "second")

    assert seen == [("first", 0), ("OK", 1)]


def test_rate_limits_allow_only_aws_rate(service, api):
    service.rate_limits = True

    for _ in range(30):
        with contextlib.suppress(ClientError):
            api.client.list_training_jobs()

    codes = [call.code for call in service.calls]
    assert set(codes) == {"OK", "ThrottlingException"}
    assert 2 <= codes.count("OK") <= 3 + 2 * (service.calls[-1].time - service.calls[0].time)


def test_clock_skew_shows_in_times_and_in_the_date_header(service, api):
    service.clock_skew = -7200

    reply = api.describe(api.create("SFT"))

    date = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
    assert date.timestamp() == pytest.approx(time.time() - 7200, abs=600)
    assert reply["CreationTime"].timestamp() == pytest.approx(time.time() - 7200, abs=600)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda service: service.inject("timeout"),
        lambda service: service.inject("throttle", "DescribeTraningJob"),
        lambda service: service.inject("throttle", "create_training_job"),
        lambda service: service.inject("throttle", "*Object"),  # A wildcard covers only SageMaker.
        lambda service: service.inject("throttle", service="S3"),
        lambda service: service.before("CreateJobs", print),
        lambda service: service.calls_to("CreateJob", service="s3"),
        lambda service: service.quotas.update(customisation=1),
        lambda service: setattr(service, "quotas", {"SFT": 1}),
        lambda service: service.script(Outcome(), kind="sft"),
        lambda _: Outcome(hold=True, failure="no"),
        lambda _: Outcome(metrics={"loss": []}),
        lambda service: service.put("data.jsonl"),
    ],
)
def test_a_script_that_could_never_apply_is_refused(service, mistake):
    with pytest.raises(InvalidInputError):
        mistake(service)
