import re

import pytest
from airflow.sdk.exceptions import AirflowSkipException
from botocore import xform_name

from airflow_agentrft import errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service import DeploymentOutcome
from tests.serving.tasks import NOVA, QWEN, changes, leftovers, modelled, public_changes, silent, trials

LAYOUTS = {"merged": {}, "adapter": {"merged": False}, "nova": {"model": NOVA}}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
NO_CAPACITY = DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY)


@every_layout
def test_each_package_is_served_under_the_same_names(service, tasks, hook, layout):
    packages, results = [service.add_package(**layout) for _ in range(3)], []
    for package in packages:
        results.append(tasks.endpoint(package).run())
        assert package in hook.chat(results[0], "Hello?")
        assert package in hook.chat("support", [{"role": "user", "content": "Hello?"}])

    component = None if "model" in layout else "support-model"
    names = {"endpoint_name": "support", "inference_component_name": component}
    assert results == [{"model_package_arn": package, **names} for package in packages]
    assert modelled(service) == ([] if "merged" in layout else packages[1:])
    assert not {"DeleteEndpoint", "DeleteInferenceComponent"} & set(public_changes(service))


@every_layout
def test_a_package_that_is_served_already_changes_nothing(service, tasks, layout):
    package = tasks.serving(**layout)

    assert tasks.endpoint(package).run()["model_package_arn"] == package
    assert changes(service) == []
    assert len(service.calls_to("InvokeEndpoint")) == 1


@every_layout
def test_a_failed_smoke_test_leaves_the_earlier_package_untouched(service, tasks, layout):
    earlier, bad = tasks.serving(**layout), service.add_package(**layout, answers=silent)
    task = tasks.endpoint(bad)

    with pytest.raises(errors.SmokeTestError, match=rf"(?s)prompt 1 is empty.*serves the earlier package, {earlier}"):
        task.run()

    assert service.endpoints["support"].serves == [earlier]
    assert bad not in modelled(service)
    assert public_changes(service) == trials(service) == []
    assert (task.status["state"], task.status["serving_package_arn"]) == ("smoke_test_failed", earlier)


def test_the_way_back_needs_neither_the_registry_nor_the_run_that_was_cut_off(service, tasks):
    earlier = tasks.serving()
    service.client().delete_model_package(ModelPackageName=earlier)
    tasks.endpoint(abandoned := service.add_package()).until("Updating support-model")
    assert service.endpoints["support"].serves == [abandoned]

    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(service.add_package(answers=silent)).run()

    assert service.endpoints["support"].serves == [earlier]


@every_layout
@pytest.mark.parametrize("cause", ["smoke test", "container", "denied"])
def test_a_first_deployment_that_fails_leaves_nothing(service, tasks, layout, cause):
    package = service.add_package(**layout, answers=silent if cause == "smoke test" else None)
    if cause == "container":
        service.script_deployment(
            DeploymentOutcome(failure="CUDA OOM"), name="support" if "model" in layout else "-model"
        )
    elif cause == "denied":
        service.inject("access_denied", "InvokeEndpoint")

    with pytest.raises(errors.DeploymentFailedError, match="nothing of it bills") as caught:
        tasks.endpoint(package).run()

    assert leftovers(service) == []
    assert isinstance(caught.value, errors.SmokeTestError) == (cause == "smoke test")
    assert not caught.value.retryable


@pytest.mark.parametrize("layout", [{}, {"model": NOVA}], ids=["component", "variant"])
def test_a_rollback_by_an_alarm_is_a_failure_with_the_reason_and_the_log(service, tasks, layout):
    earlier = tasks.serving(**layout)
    service.script_deployment(*[DeploymentOutcome(alarm=True)] * 5)

    with pytest.raises(errors.DeploymentFailedError, match=r"(?s)rolled the update.*5xx, all went off.*log:\n  Loaded"):
        tasks.endpoint(service.add_package(**layout), alarms="5xx, all").run()

    assert service.endpoints["support"].serves == [earlier]
    assert [each.copies for each in service.endpoints["support"].components.values()] == ([] if layout else [1])


def test_the_alarms_do_not_undo_the_way_back(service, tasks):
    earlier = tasks.serving()
    task = tasks.endpoint(service.add_package(), alarms=["5xx"]).until("Updating support-model")
    service.script_deployment(DeploymentOutcome(alarm=True))

    with pytest.raises(errors.DeploymentError, match="wait_timeout"):
        task.step(WaitOutcome.DEADLINE).run()

    assert service.endpoints["support"].serves == [earlier]


@pytest.mark.parametrize("first", [True, False], ids=["create", "update"])
def test_a_lack_of_capacity_bills_nothing_new_and_is_retried(service, tasks, first):
    earlier = [] if first else [tasks.serving()]
    service.script_deployment(NO_CAPACITY)
    task = tasks.endpoint(package := service.add_package())

    with pytest.raises(errors.DeploymentError, match="InsufficientInstanceCapacity") as caught:
        task.run()
    assert caught.value.retryable
    assert [arn for endpoint in service.endpoints.by_name.values() for arn in endpoint.serves] == earlier

    task.run()
    assert service.endpoints["support"].serves == [package]


def test_a_quota_without_room_for_an_update_fails_with_the_fix(service, tasks):
    earlier = tasks.serving()
    service.quotas["endpoint instances"] = 1

    with pytest.raises(errors.DeploymentFailedError, match="room for the old model and the new"):
        tasks.endpoint(service.add_package()).run()

    assert service.endpoints["support"].serves == modelled(service) == [earlier]


@pytest.mark.parametrize(
    ("instances", "specifications"), [("ml.g5.12xlarge, ml.g6.12xlarge", 1), (["ml.g6.12xlarge", "ml.p5.48xlarge"], 2)]
)
def test_several_instance_types_become_pools_and_stay_for_the_next_package(service, tasks, instances, specifications):
    tasks.endpoint(service.add_package(model=QWEN), instance_type=instances).run()
    tasks.endpoint(package := service.add_package(model=QWEN)).run()

    endpoint = service.endpoints["support"]
    wanted = instances.split(", ") if isinstance(instances, str) else instances
    assert endpoint.variant["InstancePools"] == [{"InstanceType": t, "Priority": n} for n, t in enumerate(wanted, 1)]
    assert (endpoint.serves, len(endpoint.components["support-model"].specifications)) == ([package], specifications)


def test_the_instance_grows_and_goes_back_in_place(service, tasks):
    earlier = tasks.serving()

    task = tasks.endpoint(service.add_package(), instance_type="ml.p5.48xlarge").until("Updating support-model")

    with pytest.raises(errors.DeploymentError, match="wait_timeout"):
        task.step(WaitOutcome.DEADLINE).run()

    updates = [call.operation.removeprefix("Update") for call in service.calls_to("Update*")]
    assert updates == ["Endpoint", "InferenceComponent", "InferenceComponent", "Endpoint"]
    endpoint = service.endpoints["support"]
    assert (endpoint.serves, endpoint.instance_type) == ([earlier], "ml.g6e.12xlarge")


def test_an_endpoint_that_runs_the_base_takes_the_adapter_of_a_merged_package(service, tasks):
    tasks.serving(merged=False)

    tasks.endpoint(package := service.add_package()).run()

    assert service.endpoints["support"].serves == [package]
    assert public_changes(service) == ["UpdateInferenceComponent"]
    assert not service.calls_to("CreateEndpoint")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"merged": False}),
        ({"merged": False}, {"model": QWEN}),
        ({"merged": False}, {"model": QWEN, "merged": False}),
    ],
)
def test_a_component_is_replaced_only_if_downtime_is_allowed(service, tasks, hook, old, new):
    earlier, package = tasks.serving(**old), service.add_package(**new)
    with pytest.raises(errors.InvalidInputError, match="allow_downtime=True"):
        tasks.endpoint(package).run()
    assert changes(service) == []

    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(package, allow_downtime=True, smoke_test=lambda chat: False).run()
    assert earlier in hook.chat("support", "Hello?")
    assert public_changes(service) == []

    tasks.endpoint(package, allow_downtime=True).run()
    assert package in hook.chat("support", "Hello?")


def test_a_stuck_component_is_named_as_billing_and_the_retry_cleans_up(service, tasks):
    service.script_deployment(DeploymentOutcome(hold=True), kind="component")
    task = tasks.endpoint(service.add_package()).step().step().step(WaitOutcome.DEADLINE)
    assert task.status["state"] == "going_back"

    with pytest.raises(errors.DeploymentError, match="after wait_timeout"):
        task.step(WaitOutcome.DEADLINE)
    assert task.status["state"] == "unfinished"
    assert "bills while it exists" in task.status["note"]

    service.pending_changes[0].finish(DeploymentOutcome(failure="Timed out"))
    with pytest.raises(errors.DeploymentError, match="nothing of it bills"):
        task.run()
    assert leftovers(service) == []


def test_of_two_runs_the_later_prevails_and_the_other_says_so(service, tasks):
    tasks.serving()
    first = tasks.endpoint(service.add_package()).step()
    second = tasks.endpoint(package := service.add_package()).step()

    with pytest.raises(errors.DeploymentFailedError, match=f"A later run .serve/{second.run_id}. has taken support"):
        first.run()

    assert second.run()["model_package_arn"] == package
    assert service.endpoints["support"].serves == [package]


@pytest.mark.parametrize("own_is_bad", [True, False])
def test_no_verdict_is_given_on_another_runs_answers(service, tasks, own_is_bad):
    tasks.serving()
    own, other = (service.add_package(answers=silent if bad else None) for bad in (own_is_bad, not own_is_bad))

    def overtaken(chat):
        tasks.endpoint(other).step()
        return bool(chat("Hello?"))

    task = tasks.endpoint(own, smoke_test=overtaken)
    with pytest.raises(errors.DeploymentFailedError, match="A later run"):
        task.run()

    assert not task.store["agentrft_deployment"]["passed"]


def test_two_runs_of_one_package_both_succeed_with_one_endpoint(service, tasks):
    package = service.add_package()
    first, second = tasks.endpoint(package).step(), tasks.endpoint(package).step()

    assert first.run() == second.run()
    assert [public_changes(service).count(each) for each in ("CreateEndpoint", "CreateInferenceComponent")] == [1, 1]


@pytest.mark.parametrize("instances", [["ml.g6e.12xlarge"], ["ml.g6e.12xlarge", "ml.p5.48xlarge"]])
def test_a_run_that_loses_the_race_for_every_create_still_succeeds(service, tasks, instances):
    package, client, raced = service.add_package(), service.client(), []

    def get_in_first(call):
        if call.params not in raced:
            raced.append(call.params)
            getattr(client, xform_name(call.operation))(**call.params)

    for operation in ("CreateModel", "CreateEndpointConfig", "CreateEndpoint"):
        service.before(operation, get_in_first)

    assert tasks.endpoint(package, instance_type=instances).run()["model_package_arn"] == package
    assert service.endpoints["support"].serves == [package]
    assert sum("ModelName" in params for params in raced) == len(instances)


def test_refusals_of_two_different_calls_are_not_one_that_lasts(service, tasks):
    for operation in ("CreateModel", "CreateEndpoint"):
        service.inject("access_denied", operation, times=1)

    assert tasks.endpoint(package := service.add_package()).run()["model_package_arn"] == package


def test_a_retry_does_not_undo_a_later_run(service, tasks):
    tasks.serving()
    service.script_deployment(NO_CAPACITY)
    first = tasks.endpoint(service.add_package())
    with pytest.raises(errors.DeploymentError, match="Capacity"):
        first.run()
    later = tasks.serving()

    with pytest.raises(errors.DeploymentFailedError, match=f"(?s)A later run.*serves a later run's package, {later}"):
        first.run()

    assert service.endpoints["support"].serves == [later]


def test_plan_only_shows_the_requests_and_changes_nothing(service, tasks):
    task = tasks.endpoint(service.add_package(), plan_only="True")

    with pytest.raises(AirflowSkipException):
        task.run()

    assert task.xcom["plan"]["create_endpoint_config"][0]["ProductionVariants"][0]["InstanceType"] == "ml.g6e.12xlarge"
    assert "an hour" in task.xcom["plan"]["cost"]
    assert "max_run_cost do not cover endpoints" in task.xcom["plan"]["cost"]
    assert re.search(r"one ml.g6e.12xlarge, at about \$.*must have room for 1", task.xcom["plan"]["trial"])
    assert changes(service) == []


def test_many_deployments_stay_within_the_limit_on_tags(service, tasks):
    sizes = []
    for _ in range(4):
        tasks.serving()
        sizes.append(len(service.account().tags[service.endpoints["support"].arn]))

    assert sizes[0] < sizes[1] == sizes[2] == sizes[3]


def test_long_names_that_start_alike_stay_apart(service, tasks):
    names, packages = ["A" * 62 + end for end in "xy"], [service.add_package(merged=False) for _ in range(2)]
    for name, package in zip(names, packages, strict=True):
        tasks.endpoint(package, endpoint_name=name).run()

    tasks.delete(names[0]).run()

    assert [each.serves for each in service.endpoints.by_name.values()] == [packages[1:]]
    assert len(leftovers(service)) == 3


@pytest.mark.parametrize(
    ("package", "arguments", "message"),
    [
        ({}, {"model": "s3://acme/weights/"}, "must be a model package's ARN"),
        ({}, {"model": "no-such-model"}, "was not found"),
        ({}, {"model": "meta-textgeneration-llama-3-2-1b-instruct"}, "has a licence"),
        ({}, {"copies": 0}, "copies must be a whole number"),
        ({}, {"adapter_name": "None"}, "adapter_name must be"),
        ({}, {"tags": {"agentrft:target": "x"}}, "is reserved"),
        ({}, {"networking": {"subnets": ["subnet-1"]}}, "networking must be"),
        ({}, {"request_overrides": {"StoppingCondition": {}}}, "(?s)StoppingCondition.*request_overrides=None"),
        ({}, {"request_overrides": {"ProductionVariants": [{"InstanceType": "x"}]}}, "cannot set InstanceType"),
        ({}, {"model": "arn:aws:sagemaker:us-west-2:123456789012:model-package/none/1"}, "was not found"),
        ({}, {"model": "arn:aws:sagemaker:eu-west-1:123456789012:model-package/far/1"}, "Set region_name"),
        ({}, {"endpoint_name": "my_endpoint", "role": "admin"}, r"(?s)2 problems.*role.*endpoint_name"),
        ({}, {"instance_type": "ml.t2.medium"}, "or use: ml.g6e.12xlarge, "),
        ({}, {"alarms": [f"alarm{n}" for n in range(11)]}, "at most 10"),
        ({}, {"smoke_test": [{"text": "Hello?"}]}, "A prompt must be text"),
        ({}, {"wait_timeout": "soon"}, "wait_timeout must be"),
        ({"merged": False}, {"alarms": ["5xx"]}, "alarms cannot roll an adapter back"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(service, tasks, package, arguments, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        tasks.endpoint(**{"model": service.add_package(**package)} | arguments).run()

    assert changes(service) == []


def test_nova_and_open_weights_do_not_share_an_endpoint(service, tasks):
    tasks.serving()

    with pytest.raises(errors.InvalidInputError, match="Use another endpoint_name"):
        tasks.endpoint(service.add_package(model=NOVA), allow_downtime=True).run()


@every_layout
def test_deleting_removes_everything_and_can_be_repeated(service, tasks, layout):
    tasks.serving(**layout)
    tasks.serving(**layout)

    tasks.delete().run()
    assert leftovers(service) == []
    assert {call.code for call in service.calls_to("Delete*")} == {"OK"}

    service.calls.clear()
    tasks.delete().run()
    assert changes(service) == []


def test_deleting_waits_for_a_deployment_which_then_gives_way(service, tasks):
    service.script_deployment(DeploymentOutcome(hold=True))
    deploy, delete = tasks.endpoint(service.add_package()).step(), tasks.delete().step()
    assert delete.status["note"] == f"Waiting for {trials(service)[0]}, which is Creating."

    service.pending_changes[0].finish()
    delete.run()

    with pytest.raises(errors.DeploymentFailedError, match="was deleted while"):
        deploy.run()
    assert leftovers(service) == []


def test_what_lacks_our_tags_is_left_alone(service, tasks):
    package, client = tasks.serving(), service.client()
    endpoint = service.endpoints["support"]
    model = endpoint.components["support-model"].model.description
    copy = {key: model[key] for key in ("Containers", "ExecutionRoleArn")}
    client.create_model(ModelName="support-0123456789ab", **copy)
    client.create_endpoint(EndpointName="theirs", EndpointConfigName=endpoint.config["EndpointConfigName"])
    small = {"ModelName": "support-0123456789ab", "ComputeResourceRequirements": {"MinMemoryRequiredInMb": 128}}
    place = {"EndpointName": "support", "VariantName": "AllTraffic", "RuntimeConfig": {"CopyCount": 1}}
    client.create_inference_component(InferenceComponentName="guest", Specification=small, **place)

    for task in (tasks.endpoint(package, endpoint_name="theirs"), tasks.delete("theirs")):
        with pytest.raises(errors.InvalidInputError, match="something else made it"):
            task.run()
    with pytest.raises(errors.DeploymentFailedError, match="something else made: guest"):
        tasks.delete().run()
    assert list(endpoint.components) == ["support-model", "guest"]

    client.delete_inference_component(InferenceComponentName="guest")
    tasks.delete().run()
    assert leftovers(service) == ["theirs", "support-0123456789ab"]
