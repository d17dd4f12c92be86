"""An API is added without a change to the service's own files, and a Job category without any change."""

import json
import math
from typing import ClassVar

import pytest

from airflow_agentrft.local.service import Outcome
from airflow_agentrft.local.service.account import Api, operation
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.gateway import Gateway
from airflow_agentrft.local.service.http.wire import Server


class Layers(Api):
    """Speaks for a few calls that cover each place where `rest-json` puts a value."""

    closed: ClassVar[list] = []

    def __init__(self, account):
        super().__init__(account)
        self.zips = []

    @operation("lambda", rate=1)
    def publish_layer_version(self, params):
        if len(self.zips) >= self.account.api(Quotas).limit("layers"):
            raise ApiError("TooManyRequestsException", "Full", 429, Reason="CallerRateLimitExceeded")
        self.after(self.account.cloud.phase_seconds, lambda: self.zips.append(params["Content"]["ZipFile"]))
        return {"Description": params["LayerName"]}

    @operation("lambda")
    def list_layers(self, params):
        return {"NextMarker": repr(params)}

    @operation("lambda")
    def invoke(self, params):
        return {"StatusCode": 202, "FunctionError": params["LogType"], "Payload": params["Payload"][::-1]}

    def close(self):
        self.closed.append(self)


@pytest.fixture
def gateway(service):
    gateway = Gateway(service, service.account)
    gateway.serve(Layers)
    return gateway


@pytest.fixture
def client(service, gateway, monkeypatch):
    server = Server(0, gateway.answer)
    with monkeypatch.context() as patch:
        patch.setattr(service, "url", f"http://127.0.0.1:{server.server_port}")
        client = service.client("lambda")
    yield client
    server.close()


def test_values_travel_in_the_path_the_query_the_headers_and_the_body(service, client, gateway):
    name = "arn:aws:lambda:us-west-2:123456789012:layer:a"
    assert client.publish_layer_version(LayerName=name, Content={"ZipFile": b"\xff\0"})["Description"] == name
    assert service.api(Layers).zips == [b"\xff\0"]
    assert client.list_layers(MaxItems=3)["NextMarker"] == "{'MaxItems': 3}"
    reply = client.invoke(FunctionName="f", LogType="Tail", Payload=b"abc")
    assert (reply["StatusCode"], reply["FunctionError"], reply["Payload"].read()) == (202, "Tail", b"cba")
    assert [call.operation for call in gateway.calls] == ["PublishLayerVersion", "ListLayers", "Invoke"]


def test_a_new_api_is_checked_limited_timed_and_reset(service, api, client, monkeypatch):
    with api.refuses("ValidationException", "MaxItems"):
        client.list_layers(MaxItems=5000)
    with api.refuses("UnknownOperationException", "GetAccountSettings"):
        client.get_account_settings()
    service.phase_seconds = math.inf
    client.publish_layer_version(LayerName="a", Content={"ZipFile": b"late"})
    layers = service.api(Layers)
    assert layers.zips == []
    monkeypatch.setitem(service.quota_codes, "layers", None)
    service.quotas["layers"] = 0
    with pytest.raises(client.exceptions.TooManyRequestsException) as caught:
        client.publish_layer_version(LayerName="a", Content={"ZipFile": b"x"})
    assert caught.value.response["Reason"] == "CallerRateLimitExceeded"
    service.reset()
    assert layers in Layers.closed
    assert service.api(Layers) is not layers


def test_a_category_is_taken_as_a_raw_document_once_botocore_knows_it(service, api, tmp_path, monkeypatch):
    category = "DataQualityEvaluation"
    request = service.sample_request("AgentRFT", "raw") | {"JobCategory": category, "JobConfigDocument": '{"A": 1}'}
    with api.refuses("ValidationException", "enum value set"):
        api.client.create_job(**request)
    folder = tmp_path / "sagemaker" / "2017-07-24"
    folder.mkdir(parents=True)
    extras = {"version": 1.0, "merge": {"shapes": {"JobCategory": {"enum": ["AgentRFT", category]}}}}
    (folder / "service-2.sdk-extras.json").write_text(json.dumps(extras))
    monkeypatch.setenv("AWS_DATA_PATH", str(tmp_path))

    with api.refuses("ValidationException", "not a JSON object"):
        api.client.create_job(**request | {"JobConfigDocument": "[]"})
    assert service.job(api.client.create_job(**request)["JobArn"]).wait().status == "Completed"
    assert api.client.describe_job(JobName="raw", JobCategory=category)["JobConfigDocument"] == '{"A": 1}'

    service.script(Outcome(hold=True), kind=category)
    api.client.create_job(**request | {"JobName": "held"})
    api.client.stop_job(JobName="held", JobCategory=category)
    listed = api.client.list_jobs(JobCategory=category)["JobSummaries"]
    assert [job["JobStatus"] for job in listed] == ["Stopped", "Completed"]
    assert service.packages() == []


def test_jobs_and_packages_list_their_tags(service, api):
    tags = [{"Key": "team", "Value": "a"}]
    training = api.client.create_training_job(**service.sample_request("SFT", "one"), Tags=tags)["TrainingJobArn"]
    agent = api.client.create_job(**service.sample_request("AgentRFT", "two", max_steps=1), Tags=tags)["JobArn"]
    package = service.job("one").wait().package_arn
    api.client.add_tags(ResourceArn=package, Tags=tags)
    for arn in (training, agent, package):
        assert api.client.list_tags(ResourceArn=arn)["Tags"] == tags
