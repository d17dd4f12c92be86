"""The local Lambda, who may give it code, and how jobs call it."""

import json

import boto3
import psutil
import pytest
import urllib3
from botocore.config import Config
from botocore.exceptions import ClientError

from airflow_agentrft.evaluators.package import zipped
from airflow_agentrft.local.service import LocalService, Outcome

NOVA = "nova-textgeneration-lite-v2"
RESULTS = '[{"id": one["id"], "aggregate_reward_score": 0.125} for one in event]'


def function(service, body, name="f"):
    code = zipped({"code_under_test.py": f"import json, os\ndef handler(event, context):\n    {body}".encode()})
    settings = {"Runtime": "python3.13", "Role": service.role_arn, "Handler": "code_under_test.handler", "Timeout": 30}
    return {"FunctionName": name, "Code": {"ZipFile": code}, **settings}


def deploy(service, body):
    return service.client("lambda").create_function(**function(service, body))["FunctionArn"]


def invoke(service, name="f"):
    return json.load(service.client("lambda").invoke(FunctionName=name, Payload=b"{}")["Payload"])


def rlvr(service, arn, model=None, **outcome):
    request = service.sample_request("RLVR", "job") | {"HyperParameters": {}}
    request["ServerlessJobConfig"]["EvaluatorArn"] = service.add_evaluator("reward", arn)
    if model:
        request["ServerlessJobConfig"]["BaseModelArn"] = service.model_arn.replace(service.model, model)
        request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] = service.datasets["NovaRLVR"]
    service.script(Outcome(steps=1, **outcome))
    service.client().create_training_job(**request)
    return service.job("job").wait()


def stranger(service, name):
    keys = {"aws_access_key_id": service.env["AWS_ACCESS_KEY_ID"], "aws_secret_access_key": "testing"}
    return boto3.client(name, config=Config(retries={"total_max_attempts": 1}), **keys)


def test_only_the_holder_of_the_services_keys_may_give_it_code_or_call_it(service):
    deploy(service, "return 1")
    client = stranger(service, "lambda")
    calls = [
        lambda: client.create_function(**function(service, "return 2", "g")),
        lambda: client.update_function_code(FunctionName="f", **function(service, "return 2")["Code"]),
        lambda: client.invoke(FunctionName="f"),
        lambda: stranger(service, "batch").describe_job_queues(),  # moto would run its jobs in Docker.
    ]
    for call in calls:
        with pytest.raises(ClientError) as caught:
            call()
        assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == 403
    # Unsigned requests go on to moto, which picks one of its services by the start of the path.
    for name in ("lambda", "cloudformation"):
        unsigned = urllib3.request("POST", f"{service.url}/{name}_us-west-2/2015-03-31/functions", json={})
        assert (unsigned.status, unsigned.json()["__type"]) == (403, "InvalidSignatureException")

    assert [one["FunctionName"] for one in service.client("lambda").list_functions()["Functions"]] == ["f"]
    assert invoke(service) == 1
    assert service.secret_key != LocalService().secret_key


def test_a_signature_covers_the_code(service):
    def swap(request, **_):
        request.body = request.body.replace(b'"f"', b'"g"')

    client = service.client("lambda")
    client.meta.events.register("before-send", swap)
    with pytest.raises(ClientError, match="InvalidSignature"):
        client.create_function(**function(service, "return 1"))


def test_a_function_stays_warm_logs_what_it_prints_and_ends_with_a_reset(service):
    deploy(service, "print('hello'); return [os.getpid(), dict(os.environ)]")
    pid, environment = invoke(service)

    assert invoke(service)[0] == pid
    assert service.secret_key not in environment.values()
    events = service.client("logs").get_log_events(logGroupName="/aws/lambda/f", logStreamName="local")["events"]
    assert [event["message"] for event in events] == ["hello\n"] * 2
    service.reset()
    assert not psutil.pid_exists(pid)


def test_a_published_version_keeps_its_code(service):
    deploy(service, "return 1")
    client = service.client("lambda")
    version = client.publish_version(FunctionName="f")["FunctionArn"]
    client.update_function_code(FunctionName="f", **function(service, "return 2")["Code"])
    assert (invoke(service, version), invoke(service)) == (1, 2)


@pytest.mark.parametrize(
    ("model", "reply", "failure"),
    [
        (None, RESULTS, "takes a statusCode and a body"),
        (None, f'{{"statusCode": 200, "body": json.dumps({RESULTS})}}', None),
        (None, f'{{"statusCode": 200, "body": {RESULTS}}}', "body must be a JSON string"),
        (None, "[]", "must return each sample's id"),
        (NOVA, RESULTS, None),
        (NOVA, f'{{"statusCode": 200, "body": json.dumps({RESULTS})}}', "takes a bare list"),
    ],
)
def test_a_job_takes_the_replies_that_its_family_does(service, model, reply, failure):
    job = rlvr(service, deploy(service, f"return {reply}"), model)
    if failure:
        assert "InvalidLambdaResponseException" in job.failure_reason
        assert failure in job.failure_reason
    else:
        assert job.metrics["critic/rewards/mean"] == [(1, 0.125)]


def test_a_stub_evaluator_is_simulated(service):
    assert rlvr(service, service.lambda_arn).status == "Completed"


def test_a_deleted_function_is_no_stub(service):
    arn = deploy(service, f"return {RESULTS}")
    service.client("lambda").delete_function(FunctionName=arn)
    assert "Function not found" in rlvr(service, arn).failure_reason


def test_a_test_can_script_what_the_model_says_in_training(service):
    arn = deploy(service, "return " + RESULTS.replace("0.125", 'len(one["messages"][-1]["content"])'))
    assert rlvr(service, arn, NOVA, answers=lambda row: "abc").metrics["critic/rewards/mean"] == [(1, 3)]


def test_a_version_is_published_once_knows_its_name_and_is_deleted_alone(service):
    client = service.client("lambda")
    deploy(service, "return [context.function_name, context.function_version]")

    assert [client.publish_version(FunctionName="f")["Version"] for _ in range(2)] == ["1", "1"]
    assert invoke(service, "f:1") == ["f", "1"]

    client.delete_function(FunctionName="f", Qualifier="1")
    assert invoke(service) == ["f", "$LATEST"]
    assert client.publish_version(FunctionName="f")["Version"] == "2"
    with pytest.raises(ClientError, match="Function not found"):
        invoke(service, "f:1")


def test_an_event_and_a_reply_have_lambdas_limit(service):
    client, too_long = service.client("lambda"), 7 * 2**20
    deploy(service, f"return 'a' * {too_long}")

    assert invoke(service)["errorType"] == "Function.ResponseSizeTooLarge"
    with pytest.raises(ClientError, match="RequestEntityTooLarge"):
        client.invoke(FunctionName="f", Payload=json.dumps("a" * too_long))
