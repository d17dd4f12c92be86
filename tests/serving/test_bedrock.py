import json
from contextlib import nullcontext

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft import DeleteBedrockOperator, errors
from airflow_agentrft.jobs.submission.events import WaitOutcome
from airflow_agentrft.local.service import DeploymentOutcome
from airflow_agentrft.serving import bedrock_plan
from tests.serving.tasks import NOVA, QWEN, changes, silent

both_kinds = pytest.mark.parametrize("model", [QWEN, NOVA], ids=["import", "nova"])
in_us_east_1 = pytest.mark.usefixtures("in_us_east_1")


def held(service):
    """The packages of which Bedrock holds a model, oldest first."""
    return [model.package.arn for model in (*service.imports.models, *service.custom_models.models)]


def deployed(service, tasks, model=QWEN, **arguments):
    return tasks.bedrock(service.add_package(model=model), **arguments).run()


@in_us_east_1
@both_kinds
def test_weekly_deployments_keep_two_models_and_each_answers(service, tasks, hook, model):
    results = [deployed(service, tasks, model) for _ in range(4)]

    packages, addresses = ([result[key] for result in results] for key in ("model_package_arn", "model_id"))
    assert held(service) == packages[2:]
    assert len(set(addresses)) == (1 if model == NOVA else 4)
    assert packages[-1] in hook.chat(results[-1], "Hello?")
    assert packages[-1] in hook.chat(addresses[-1], [{"role": role, "content": "Hi"} for role in ("system", "user")])


@in_us_east_1
@both_kinds
def test_a_package_that_is_served_already_changes_nothing(service, tasks, model):
    result = deployed(service, tasks, model)
    service.calls.clear()

    assert tasks.bedrock(result["model_package_arn"]).run() == result
    assert changes(service) == []


@in_us_east_1
@both_kinds
def test_a_rollback_needs_no_new_model_and_spares_it_from_pruning(service, tasks, model):
    old, _ = (deployed(service, tasks, model) for _ in range(2))
    service.calls.clear()

    assert tasks.bedrock(old["model_package_arn"]).run() == old
    assert service.calls_to("CreateCustomModel") == service.calls_to("CreateModelImportJob") == []

    new = deployed(service, tasks, model)
    assert held(service) == [old["model_package_arn"], new["model_package_arn"]]


@in_us_east_1
@both_kinds
@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
def test_a_failed_smoke_test_leaves_what_was_there(service, tasks, hook, model, first):
    earlier = [] if first else [deployed(service, tasks, model, keep=1)]

    with pytest.raises(errors.SmokeTestError):
        tasks.bedrock(service.add_package(model=model, answers=silent), keep=1).run()

    assert held(service) == [result["model_package_arn"] for result in earlier]
    assert all(result["model_package_arn"] in hook.chat(result, "Hello?") for result in earlier)
    assert len(service.custom_models.deployments) == (model == NOVA and not first)


@in_us_east_1
@pytest.mark.parametrize(("model", "kind"), [(QWEN, "import"), (NOVA, "custom model"), (NOVA, "deployment")])
@pytest.mark.parametrize("reason", ["The weights are damaged.", "Internal server error."])
def test_a_failure_gives_the_reason_and_another_try_can_succeed(service, tasks, hook, model, kind, reason):
    earlier = deployed(service, tasks, model)
    service.script_deployment(DeploymentOutcome(failure=reason), kind=kind)
    task = tasks.bedrock(package := service.add_package(model=model))

    with pytest.raises(errors.DeploymentError, match=reason) as caught:
        task.run()
    assert caught.value.retryable != ("damaged" in reason)
    assert earlier["model_package_arn"] in hook.chat(earlier, "Hello?")

    result = task.clear().run() if "damaged" in reason else task.run()
    assert package in hook.chat(result, "Hello?")


@in_us_east_1
@both_kinds
def test_lost_replies_make_nothing_twice(service, tasks, model):
    for operation in ("CreateModelImportJob", "CreateCustomModel", "CreateCustomModelDeployment"):
        service.inject("lost_reply", operation, times=1)

    result = deployed(service, tasks, model)

    assert held(service) == [result["model_package_arn"]]
    assert len(service.imports.jobs + service.custom_models.deployments) == 1


def test_an_import_queues_behind_another(service, tasks):
    service.script_deployment(DeploymentOutcome(hold=True))
    first = tasks.bedrock(service.add_package(model=QWEN), name="other").step()
    second = tasks.bedrock(service.add_package(model=QWEN)).step()
    assert second.trigger["job"]["name"] == first.trigger["job"]["name"]
    assert "Waiting for a slot" in second.status["note"]

    service.pending_changes[0].finish()

    assert [second.run()["model_package_arn"], first.run()["model_package_arn"]] == held(service)[::-1]


def test_a_clear_adopts_the_import_that_is_under_way(service, tasks):
    service.script_deployment(DeploymentOutcome(hold=True))
    task = tasks.bedrock(service.add_package(model=QWEN)).step().clear().step()
    service.pending_changes[0].finish()

    assert task.run()["model_id"] == service.imports.models[0].arn
    assert len(service.imports.jobs) == 1


def test_the_smoke_test_waits_through_a_cold_start(service, tasks):
    service.script_deployment(DeploymentOutcome(cold_start=1))

    deployed(service, tasks)

    assert [call.code for call in service.calls_to("InvokeModel")] == ["ModelNotReadyException", "OK"]


def test_a_model_that_never_loads_is_not_blamed_and_is_not_left_behind(service, tasks, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.serving.chat.COLD_START_SECONDS", 0)
    service.script_deployment(DeploymentOutcome(cold_start=1))
    task = tasks.bedrock(service.add_package(model=QWEN))

    with pytest.raises(errors.DeploymentError, match="could not reach") as caught:
        task.run()

    assert caught.value.retryable
    assert held(service) == []
    assert task.run()["model_id"] == service.imports.models[0].arn


def test_a_full_quota_costs_our_spare_model_and_never_one_that_serves(service, tasks):
    theirs = deployed(service, tasks, name="support-eu")["model_package_arn"]
    ours = [deployed(service, tasks)["model_package_arn"] for _ in range(3)]
    assert held(service) == [theirs, *ours[1:]]

    service.quotas["imported models"] = 2
    with pytest.raises(errors.DeploymentFailedError, match="raise the quota L-45B04988"):
        deployed(service, tasks)
    assert held(service) == [theirs, ours[2]]


@in_us_east_1
@both_kinds
def test_what_lacks_our_tags_is_not_pruned(service, tasks, model):
    first = deployed(service, tasks, model, keep=1)["model_package_arn"]
    (disowned,) = service.imports.models + service.custom_models.models
    service.account().tags[disowned.arn].clear()

    second = deployed(service, tasks, model, keep=1)["model_package_arn"]

    assert held(service) == [first, second]


@in_us_east_1
def test_a_nova_deployment_that_lacks_our_tags_is_left_alone(service, tasks):
    service.account().tags[deployed(service, tasks, NOVA)["model_id"]].clear()
    service.calls.clear()

    with pytest.raises(errors.InvalidInputError, match="something else made it"):
        deployed(service, tasks, NOVA, plan_only=True)
    assert changes(service) == []


@in_us_east_1
def test_a_restricted_nova_package_goes_by_its_arn(service, tasks, hook):
    package = service.add_package(service.create_group("closed", restricted=True), model=NOVA)

    assert package in hook.chat(tasks.bedrock(package).run(), "Hello?")
    (call,) = service.calls_to("CreateCustomModel")
    assert call.params["customModelDataSource"] == {"modelPackageArnDataSource": {"modelPackageArn": package}}


@in_us_east_1
def test_gpt_oss_is_planned_from_its_merged_weights(service, tasks):
    task = tasks.bedrock(package := service.add_package(), plan_only=True)

    with pytest.raises(AirflowSkipException):
        task.run()

    source = task.xcom["plan"]["create_model_import_job"][0]["modelDataSource"]["s3DataSource"]["s3Uri"]
    assert source == f"{service.registry.package(package).uri}checkpoints/hf_merged/"
    assert changes(service) == []


@pytest.mark.parametrize(
    ("package", "arguments", "message"),
    [
        ({}, {}, "GPT-OSS imports only in us-east-1, and the package is in us-west-2"),
        ({"model": NOVA}, {}, "only in us-east-1"),
        ({"model": QWEN, "merged": False}, {}, "imports only whole models"),
        ({"model": QWEN}, {"name": "my--model", "keep": 0}, r"(?s)2 problems.*single hyphens.*keep must be"),
    ],
)
def test_what_bedrock_cannot_take_is_refused_before_it_starts(service, tasks, package, arguments, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        tasks.bedrock(service.add_package(**package), **arguments).run()

    assert changes(service) == []


def test_the_architecture_is_read_from_the_weights(service, tasks):
    package = service.registry.package(service.add_package(model=QWEN))
    service.put(
        f"{package.uri}checkpoints/hf_merged/config.json", json.dumps({"architectures": ["Qwen3_5ForCausalLM"]})
    )

    with pytest.raises(
        errors.InvalidInputError, match=r"is Qwen3_5ForCausalLM, and Bedrock takes Llama.*DeployEndpoint"
    ):
        tasks.bedrock(package.arn).run()


@pytest.mark.parametrize(
    ("architecture", "region", "files", "problem"),
    [
        ("LlamaForCausalLM", "eu-west-1", {}, "imports only in us-east-1, us-east-2, us-west-2, eu-central-1"),
        ("LlamaForCausalLM", "us-west-2", {"model.bin": 1}, "lack *.safetensors"),
        ("LlamaForCausalLM", "us-west-2", {"a.safetensors": 200e9}, "less than 200"),
        ("MllamaForConditionalGeneration", "us-west-2", {"a.safetensors": 150e9}, "less than 100"),
    ],
)
def test_the_limits_of_an_import(architecture, region, files, problem):
    tokenizer = {"tokenizer.json": 1, "tokenizer_config.json": 1}

    assert problem in bedrock_plan._import_problem(architecture, region, tokenizer | files)


def test_the_retry_of_an_import_does_not_displace_a_later_runs_model(service, tasks, hook):
    service.script_deployment(DeploymentOutcome(failure="Internal server error."), kind="import")
    earlier = tasks.bedrock(service.add_package(model=QWEN), keep=1)
    with pytest.raises(errors.DeploymentError, match="Internal server error"):
        earlier.run()
    later = deployed(service, tasks, keep=1)

    with pytest.raises(errors.DeploymentFailedError, match="later run"):
        earlier.run()

    assert held(service) == [later["model_package_arn"]]
    assert later["model_package_arn"] in hook.chat(later, "Hello?")


@in_us_east_1
@pytest.mark.parametrize("passes", [True, False])
def test_callers_get_the_earlier_nova_model_until_the_new_one_has_passed(service, tasks, hook, passes):
    earlier, package, heard = deployed(service, tasks, NOVA), service.add_package(model=NOVA), []

    def smoke_test(chat):
        heard.extend([chat("Hello?"), hook.chat(earlier, "Hello?")])
        return passes

    with nullcontext() if passes else pytest.raises(errors.SmokeTestError):
        tasks.bedrock(package, smoke_test=smoke_test).run()

    assert package in heard[0]
    assert earlier["model_package_arn"] in heard[1]
    assert len(service.calls_to("UpdateCustomModelDeployment")) == passes
    assert [each.name for each in service.custom_models.deployments] == ["support"]


@in_us_east_1
@both_kinds
@pytest.mark.parametrize("then", ["clear", "deploy another", "delete"])
def test_a_worker_that_dies_at_any_step_leaves_nothing_for_good(service, tasks, hook, model, then):
    for steps in range(1, 5 if model == NOVA else 2):
        deployed(service, tasks, model, keep=1)
        task = tasks.bedrock(package := service.add_package(model=model), keep=1)
        for _ in range(steps):
            assert task.step().trigger

        if then == "delete":
            tasks.task(DeleteBedrockOperator, name="support").run()
            assert held(service) == service.custom_models.deployments == []
            continue
        if then == "deploy another":
            task = tasks.bedrock(package := service.add_package(model=model), keep=1)
        assert package in hook.chat(task.clear().run(), "Hello?")
        assert held(service) == [package]
        assert len(service.custom_models.deployments) == (model == NOVA)


def test_an_import_that_outlasts_the_timeout_is_deleted_when_it_ends(service, tasks):
    service.script_deployment(DeploymentOutcome(hold=True))
    task = tasks.bedrock(service.add_package(model=QWEN)).step().step(WaitOutcome.DEADLINE)
    service.pending_changes[0].finish()

    with pytest.raises(errors.DeploymentError, match="wait_timeout"):
        task.run()

    assert held(service) == []


@in_us_east_1
@both_kinds
def test_deleting_spares_other_names_and_can_be_repeated(service, tasks, model):
    theirs = deployed(service, tasks, model, name="support-eu")
    deployed(service, tasks, model)
    service.script_deployment(DeploymentOutcome(hold=True))
    tasks.bedrock(service.add_package(model=model)).step()

    deletion = tasks.task(DeleteBedrockOperator, name="support").step()
    service.pending_changes[0].finish()
    deletion.run()
    deletion.clear().run()

    assert held(service) == [theirs["model_package_arn"]]


@in_us_east_1
@pytest.mark.parametrize(("ours", "theirs"), [(QWEN, QWEN), (NOVA, NOVA), (QWEN, NOVA)])
def test_another_groups_model_needs_take_over(service, tasks, hook, ours, theirs):
    deployed(service, tasks, ours)
    other = service.add_package(service.create_group("billing"), model=theirs)
    service.calls.clear()

    with pytest.raises(errors.InvalidInputError, match="take_over=True"):
        tasks.bedrock(other).run()
    assert changes(service) == []

    assert other in hook.chat(tasks.bedrock(other, take_over=True).run(), "Hello?")


@in_us_east_1
@both_kinds
def test_a_new_model_keeps_the_key_the_network_and_the_tags(service, tasks, model):
    key = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
    network = {"subnets": ["subnet-1"], "security_group_ids": ["sg-1"]}
    deployed(service, tasks, model, kms_key_id=key, networking=network, tags={"team": "support", "tier": "1"})

    result = deployed(service, tasks, model, tags={"tier": "2"})

    newest = (service.imports.models + service.custom_models.models)[-1]
    assert newest.description["modelKmsKeyArn"] == key
    for arn in (newest.arn, result["model_id"]):
        assert service.account().tags[arn].items() >= {"team": "support", "tier": "2"}.items()
    if model == QWEN:
        vpc = service.imports.jobs[-1].description["vpcConfig"]
        assert vpc == {"subnetIds": ["subnet-1"], "securityGroupIds": ["sg-1"]}
