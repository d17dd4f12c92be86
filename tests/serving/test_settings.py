"""A deployment changes only what it was asked to, and refuses beforehand what cannot succeed."""

import json

import pytest

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service.serving import catalog
from airflow_agentrft.local.service.serving.models import Models
from tests.serving.tasks import NOVA, QWEN, changes, config_of, edit_config, leftovers, public_changes, silent, trials

VPC = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}
CAPTURE = {
    "InitialSamplingPercentage": 100,
    "DestinationS3Uri": "s3://acme/audit",
    "CaptureOptions": [{"CaptureMode": "Input"}],
}
BY_HAND = {"KmsKeyId": "alias/support", "DataCaptureConfig": CAPTURE, "MetricsConfig": {"EnableEnhancedMetrics": True}}
ROUTING = {"RoutingConfig": {"RoutingStrategy": "RANDOM"}}
both_layouts = pytest.mark.parametrize("layout", [{}, {"model": NOVA}], ids=["component", "variant"])


def component(service):
    return service.endpoints["support"].components["support-model"]


def has_the_edits(service):
    config = config_of(service)
    return BY_HAND.items() <= config.items() and ROUTING.items() <= config["ProductionVariants"][0].items()


def scale(service, resource, dimension="sagemaker:inference-component:DesiredCopyCount"):
    service.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker", ResourceId=resource, ScalableDimension=dimension, MinCapacity=1, MaxCapacity=2
    )


@both_layouts
def test_settings_made_by_hand_outlive_every_outcome(service, tasks, layout):
    first = tasks.serving(**layout)
    edit_config(service, "by-hand", ROUTING, **BY_HAND)
    service.calls.clear()

    tasks.endpoint(first).run()
    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(service.add_package(**layout, answers=silent)).run()
    assert public_changes(service) == []
    trial = service.calls_to("CreateEndpointConfig")[0].params
    assert (trial["KmsKeyId"], "DataCaptureConfig" in trial) == ("alias/support", False)

    tasks.endpoint(package := service.add_package(**layout)).run()
    assert (service.endpoints["support"].serves, has_the_edits(service)) == ([package], True)


@both_layouts
@pytest.mark.parametrize("moment", ["Creating support-trial", "Updating support"])
@pytest.mark.parametrize("times_out", [False, True])
def test_an_edit_during_the_deployment_is_kept(service, tasks, layout, moment, times_out):
    earlier, package = tasks.serving(**layout), service.add_package(**layout)
    task = tasks.endpoint(package).until(moment)
    edit_config(service, "by-hand", ROUTING, **BY_HAND)

    if times_out:
        with pytest.raises(errors.DeploymentError, match="wait_timeout"):
            task.step(WaitOutcome.DEADLINE).run()
    else:
        task.run()

    assert (service.endpoints["support"].serves, has_the_edits(service)) == ([earlier if times_out else package], True)


def test_named_settings_are_applied_and_stay_when_they_are_left_out(service, tasks):
    tasks.serving()
    task = tasks.endpoint(
        service.add_package(),
        copies="3",
        networking={"security_group_ids": ["sg-1"], "subnets": ["subnet-1"]},
        kms_key_id="alias/support",
        tags={"team": "support"},
        environment={"HF_TOKEN": "hunter2", "OPTION_ASYNC_MODE": True, "OPTION_TENSOR_PARALLEL_DEGREE": None},
        request_overrides={
            "DataCaptureConfig": CAPTURE,
            "ProductionVariants": [ROUTING],
            "Specification": {"DataCacheConfig": {"EnableCaching": False}},
        },
    )
    assert "hunter2" not in json.dumps([task.step().store, task.xcom, task.trigger])
    task.run()

    tasks.endpoint(package := service.add_package()).run()

    endpoint, config, own = service.endpoints["support"], config_of(service), component(service)
    assert (endpoint.serves, own.copies, endpoint.variant["RoutingConfig"]) == ([package], 3, ROUTING["RoutingConfig"])
    assert (config["VpcConfig"], config["KmsKeyId"], config["DataCaptureConfig"]) == (VPC, "alias/support", CAPTURE)
    assert own.model.description["VpcConfig"] == VPC
    assert own.model.environment == {"HF_TOKEN": "hunter2", "OPTION_ASYNC_MODE": "true"}
    assert own.specifications[0]["DataCacheConfig"] == {"EnableCaching": False}
    assert service.account().tags[endpoint.arn]["team"] == "support"


def test_copies_that_autoscaling_set_stay(service, tasks):
    tasks.serving()
    edit_config(service, "by-hand", {"ManagedInstanceScaling": {"Status": "ENABLED", "MaxInstanceCount": 9}})
    service.client().update_inference_component_runtime_config(
        InferenceComponentName="support-model", DesiredRuntimeConfig={"CopyCount": 5}
    )

    tasks.endpoint(service.add_package(), alarms=["5xx"]).run()

    assert (component(service).copies, config_of(service)["EndpointConfigName"]) == (5, "by-hand")


@pytest.mark.parametrize("cut_off", [False, True])
def test_alarms_take_a_second_copy_only_for_the_update(service, tasks, cut_off):
    tasks.serving()
    task = tasks.endpoint(package := service.add_package(), alarms=["5xx"]).until("Scaling support-model")
    assert component(service).copies == 2

    (tasks.endpoint(package, alarms=["5xx"]) if cut_off else task).run()

    assert (service.endpoints["support"].serves, component(service).copies) == ([package], 1)
    assert {call.code for call in service.calls_to("Update*")} == {"OK"}


def test_the_service_refuses_a_rolling_update_of_one_copy(service, tasks):
    tasks.serving()
    policy = {"MaximumBatchSize": {"Type": "CAPACITY_PERCENT", "Value": 50}, "WaitIntervalInSeconds": 0}

    with pytest.raises(Exception, match="50% of the copy count, which is 1"):
        service.client().update_inference_component(
            InferenceComponentName="support-model",
            Specification=component(service).specifications[0],
            DeploymentConfig={"RollingUpdatePolicy": policy},
        )


def test_merged_weights_start_without_lora_and_with_time_to_load(service, tasks):
    tasks.serving()

    assert component(service).model.environment == {"OPTION_TENSOR_PARALLEL_DEGREE": "4"}
    assert set(component(service).specifications[0]["StartupParameters"].values()) == {1800}


@pytest.mark.parametrize(("cuda", "ami"), [("cu130", "al2023-ami-sagemaker-inference-gpu-4-1"), ("cu129", None)])
def test_only_a_cuda_13_image_gets_the_new_driver(service, tasks, cuda, ami):
    def with_image(parsed, **_):
        parsed["HubContentDocument"] = parsed["HubContentDocument"].replace(catalog._LMI_IMAGE[-5:], cuda)

    tasks.hook.client("sagemaker").meta.events.register("after-call.*.DescribeHubContent", with_image)

    tasks.serving()

    assert service.endpoints["support"].variant.get("InferenceAmiVersion") == ami


def test_a_config_that_aws_does_not_see_yet_is_waited_for(service, tasks, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    service.api(Models).stale_reads = 4

    package = tasks.serving()

    assert service.endpoints["support"].serves == [package]


@pytest.mark.parametrize("other", ["group", "base model"])
def test_another_group_needs_take_over(service, tasks, other):
    tasks.serving()
    model = service.add_package(service.create_group("sales")) if other == "group" else service.model

    with pytest.raises(errors.InvalidInputError, match=f"serves the group {service.group}.*take_over=True"):
        tasks.endpoint(model).run()
    assert changes(service) == []

    assert tasks.endpoint(model, take_over=True).run()["model_package_arn"] == model


def test_of_two_groups_that_race_for_a_new_name_one_keeps_it(service, tasks):
    first = tasks.endpoint(package := service.add_package()).until("Creating support-model")
    second = tasks.endpoint(service.add_package(service.create_group("sales")))
    first.run()

    with pytest.raises(errors.InvalidInputError, match="take_over"):
        second.run()
    assert service.endpoints["support"].serves == [package]


def test_a_base_model_serves_until_there_is_a_package_and_after_it_is_rejected(service, tasks, hook):
    assert "base model" in hook.chat(tasks.endpoint(service.model).run(), "Hello?")
    package = tasks.serving()
    assert package in hook.chat("support", "Hello?")

    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus="Rejected")

    assert "base model" in hook.chat(tasks.endpoint(service.model).run(), "Hello?")


def test_a_package_that_is_rejected_during_its_trial_never_serves(service, tasks):
    tasks.serving()
    task = tasks.endpoint(package := service.add_package(approval="Approved")).step()
    service.client().update_model_package(ModelPackageArn=package, ModelApprovalStatus="Rejected")

    with pytest.raises(errors.DeploymentFailedError, match="was rejected while this task deployed it"):
        task.run()

    assert public_changes(service) == trials(service) == []


def test_an_endpoint_whose_first_task_died_is_not_deleted_by_a_later_failure(service, tasks):
    tasks.endpoint(first := service.add_package()).until("Creating support-model")

    with pytest.raises(errors.SmokeTestError, match=f"the earlier package, {first}"):
        tasks.endpoint(service.add_package(answers=silent)).run()

    assert service.endpoints["support"].serves == [first]


def add_guest_adapter(service):
    loaded = {key: component(service).specifications[0][key] for key in ("BaseInferenceComponentName", "Container")}
    service.client().create_inference_component(
        InferenceComponentName="guest", EndpointName="support", Specification=loaded
    )


def scale_the_base(service):
    scale(service, f"inference-component/{component(service).base.name}")


def delete_the_weights(service):
    s3, prefix = service.client("s3"), component(service).specifications[0]["Container"]["ArtifactUrl"]
    for each in s3.list_objects_v2(Bucket=service.bucket, Prefix=prefix.split("/", 3)[3])["Contents"]:
        s3.delete_object(Bucket=service.bucket, Key=each["Key"])


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        (add_guest_adapter, "something else made are loaded on it: guest"),
        (scale_the_base, "registered for autoscaling"),
        (delete_the_weights, "no way back"),
        (lambda s: s.client().delete_model(ModelName=component(s).base.specifications[0]["ModelName"]), "no way back"),
    ],
)
def test_a_model_is_not_taken_down_for_a_change_that_is_blocked(service, tasks, obstacle, message):
    tasks.serving(merged=False)
    obstacle(service)
    service.calls.clear()

    with pytest.raises(errors.InvalidInputError, match=message):
        tasks.endpoint(service.add_package(model=QWEN), allow_downtime=True).run()

    assert changes(service) == []


def test_an_update_with_no_room_to_scale_is_refused_and_the_way_out_works(service, tasks):
    tasks.serving()
    edit_config(service, "by-hand", {"ManagedInstanceScaling": {"Status": "ENABLED", "MaxInstanceCount": 1}})
    package = service.add_package()

    with pytest.raises(errors.InvalidInputError, match="needs 2 instances") as caught:
        tasks.endpoint(package).run()

    tasks.endpoint(package, request_overrides=str(caught.value).split("request_overrides=")[1].rstrip(".")).run()
    assert service.endpoints["support"].serves == [package]


@both_layouts
def test_deleting_deregisters_what_autoscaling_holds(service, tasks, layout):
    tasks.serving(**layout)
    if layout:
        scale(service, "endpoint/support/variant/AllTraffic", "sagemaker:variant:DesiredInstanceCount")
    else:
        scale(service, "inference-component/support-model")

    tasks.delete().run()

    left = service.client("application-autoscaling").describe_scalable_targets(ServiceNamespace="sagemaker")
    assert leftovers(service) == left["ScalableTargets"] == []
