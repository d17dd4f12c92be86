"""For the same package, `DeployEndpointOperator` and the SDK's `ModelBuilder` put the same requests on the wire.

Both really deploy to the local service. Only these intended differences are taken out first:

- Our names are derived from the content, so that a repeat finds its resource. The tags differ too.
- We set `ManagedInstanceScaling` to 1 to 2 instances. A component fills its instance, so an update needs another.
- For merged weights we drop the hub's LoRA variables, and allow 30 minutes each to download and to start, since they
  have been reported to start slowly.
- We name the adapter's folder that holds `adapter_config.json`. The SDK's has `model/` twice, and does not exist.
- We send `AcceptEula` only for a gated base model, whose licence the package's job has accepted.
"""

import json

import boto3
import pytest

from airflow_agentrft import CustomizationHook
from tests.serving.tasks import NOVA, QWEN, Tasks

CREATES = ("CreateModel", "CreateEndpointConfig", "CreateEndpoint", "CreateInferenceComponent")
GATED = "meta-textgeneration-llama-3-2-1b-instruct"


def package_for(service, case):
    """As a job leaves it, so that it names a recipe of the hub."""
    model = {"qwen": QWEN, "gated-adapter": GATED, "nova": NOVA}.get(case, service.model)
    group = service.create_group("closed", restricted=True) if case == "nova" else None
    arn = service.add_package(group, model=model, merged="adapter" not in case)
    container = service.registry.package(arn).description["InferenceSpecification"]["Containers"][0]
    hub = service.client().describe_hub_content(
        HubName="SageMakerPublicHub", HubContentType="Model", HubContentName=model
    )
    recipes = json.loads(hub["HubContentDocument"])["RecipeCollection"]
    container["BaseModel"]["RecipeName"] = next(
        each["Name"] for each in recipes if each.get("Peft") and each.get("CustomizationTechnique") == "SFT"
    )
    if "adapter" in case:
        del container["IsCheckpoint"]  # Otherwise the SDK takes the merged weights, whether or not they exist.
    return arn


def sent(service):
    """The creates since the last time. Each resource's name is replaced by its place among them."""
    calls = [call for call in service.calls if call.operation in CREATES]
    service.calls.clear()
    names = {}

    def plain(value, key=""):
        if isinstance(value, dict):
            return {key: plain(each, key) for key, each in value.items() if key != "Tags"}
        if isinstance(value, list):
            return [plain(each) for each in value]
        if key.endswith("Name") and key != "ModelPackageName":
            return names.setdefault((key.removeprefix("Base"), value), len(names))
        return value

    return [(call.operation, plain(dict(sorted(call.params.items())))) for call in calls]


def with_the_sdk(service, package, instance_type):
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.core.resources import ModelPackage
    from sagemaker.serve import ModelBuilder

    builder = ModelBuilder(
        model=ModelPackage.get(package),
        role_arn=service.role_arn,
        instance_type=instance_type,
        sagemaker_session=Session(boto3.Session(), default_bucket=service.bucket),
    )
    builder.accept_eula = True
    builder.build(model_name="theirs")
    builder.deploy(endpoint_name="theirs")


@pytest.mark.parametrize(
    ("case", "instance_type"),
    [
        ("merged", None),
        ("qwen", "ml.p5.48xlarge"),
        ("adapter", None),
        ("gated-adapter", None),
        ("nova", "ml.p5.48xlarge"),
    ],
)
def test_the_requests_are_the_same(service, case, instance_type):
    package = package_for(service, case)
    Tasks(service, CustomizationHook(None)).endpoint(package, instance_type=instance_type, smoke_test=None).run()
    ours = sent(service)
    with_the_sdk(service, package, instance_type)
    theirs = sent(service)

    for (_, our), (_, their) in zip(ours, theirs, strict=True):
        for variant in our.get("ProductionVariants", ()):
            variant.pop("ManagedInstanceScaling", None)
        if case in {"merged", "qwen"}:
            our.get("Specification", {}).pop("StartupParameters", None)
            for container in their.get("Containers", ()):
                del container["Environment"]["OPTION_ENABLE_LORA"]
        if adapter := their.get("Specification", {}).get("Container"):
            assert "/model/model/" in adapter["ArtifactUrl"]
            adapter["ArtifactUrl"] = adapter["ArtifactUrl"].replace("/model/model/", "/model/")
        if case == "adapter" and "Containers" in their:
            del their["Containers"][0]["ModelDataSource"]["S3DataSource"]["ModelAccessConfig"]
    assert ours == theirs != []
