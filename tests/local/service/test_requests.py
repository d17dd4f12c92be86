import json
from functools import reduce

import pytest
import yaml

from airflow_agentrft.local.service.apis.hub import Hubs
from airflow_agentrft.local.service.catalog.recipes import MODELS

ACCOUNT = "arn:aws:sagemaker:us-west-2:123456789012:"
HUB = "arn:aws:sagemaker:us-west-2:aws:hub-content/SageMakerPublicHub/Model/"
EVALUATION_SETTINGS = ("EvaluationConfig", "HyperParameters")
DATA = ("InputDataConfig", 0, "DataSource", "S3DataSource", "S3Uri")


def setting(path, value):
    def edit(request):
        parent = reduce(lambda node, key: node[key], path[:-1], request)
        parent.pop(path[-1]) if value is None else parent.__setitem__(path[-1], value)

    return edit


@pytest.mark.parametrize(
    ("kind", "path", "value", "message"),
    [
        ("SFT", ("TrainingJobName",), "a_b", "regular expression"),
        ("SFT", ("TrainingJobName",), "a" * 64, "less than or equal to 63"),
        ("SFT", ("ServerlessJobConfig", "Peft"), "QLORA", "enum value set"),
        ("SFT", ("Tags",), [{"Key": "run", "Value": "a|b"}], "Tags.1.Value"),
        ("SFT", ("Tags",), [{"Key": "run", "Value": "a"}] * 2, "unique"),
        ("SFT", ("HyperParameters",), {str(n): "1" for n in range(101)}, "less than or equal to 100"),
        ("SFT", ("HyperParameters",), {"global_batch_size": "7"}, "global_batch_size"),
        ("SFT", ("HyperParameters",), {"learning_rate": "nan"}, "learning_rate"),
        ("SFT", ("HyperParameters",), {"merge_weights": "maybe"}, "merge_weights"),
        ("AgentRFTEvaluation", EVALUATION_SETTINGS, {"pass_k_values": "1,2"}, "pass_k_values"),
        ("SFT", ("RoleArn",), "arn:aws:iam::123456789012:role/nobody", "Could not assume role"),
        ("SFT", DATA, "s3://local-sagemaker/nothing", "No S3 objects"),
        ("SFT", ("OutputDataConfig", "S3OutputPath"), "s3://nowhere/out", "bucket"),
        ("SFT", ("ServerlessJobConfig", "BaseModelArn"), HUB + "unknown", "no hub content"),
        ("SFT", ("ServerlessJobConfig", "BaseModelArn"), HUB + "meta-textgeneration-llama-3-2-1b-instruct", "Eula"),
        ("SFT", ("ServerlessJobConfig", "SequenceLength"), "128K", "No recipe"),
        ("SFT", ("ServerlessJobConfig",), None, "AlgorithmSpecification"),
        ("SFT", ("ModelPackageConfig", "ModelPackageGroupArn"), ACCOUNT + "model-package-group/x", "does not exist"),
        ("SFT", ("ModelPackageConfig", "SourceModelPackageArn"), ACCOUNT + "model-package/x/1", "does not exist"),
        ("SFT", ("MlflowConfig", "MlflowResourceArn"), ACCOUNT + "mlflow-app/x", "does not exist"),
        ("RLVR", ("HyperParameters",), None, "preset_reward_function"),
        ("DPO", ("ServerlessJobConfig", "BaseModelArn"), HUB + "nova-textgeneration-lite-v2", "No recipe"),
        ("SFT", ("ServerlessJobConfig", "SequenceLength"), "16K", "No recipe"),
        ("Evaluation", ("HyperParameters",), {"task": "mmmu"}, "No recipe"),
        ("Evaluation", ("HyperParameters",), {"task": "mnlu"}, "mnlu"),
        ("Evaluation", ("HyperParameters",), {"task": "math", "subtask": "algebra,ALL"}, "ALL"),
        ("AgentRFT", ("TrainingConfig", "HyperParameters"), {"max_steps": 4}, "string"),
        ("AgentRFTEvaluation", EVALUATION_SETTINGS, {"batch": {"eval_group_size": "4"}}, "batch"),
        ("AgentRFTEvaluation", EVALUATION_SETTINGS, {"top_p": "1"}, "top_p"),
        ("AgentRFTEvaluation", EVALUATION_SETTINGS, {"eval_group_size": 4}, "string"),
        ("AgentRFT", ("TrainingConfig", "MlflowConfig"), None, "needs an MlflowConfig"),
        ("AgentRFT", ("AgentConfig",), {}, "AgentConfig"),
        ("AgentRFT", ("OutputDataConfig", "KmsKeyId"), "key", "KmsKeyId"),
        ("AgentRFT", ("InputDataConfig", 0, "DataSource"), None, "must not be null"),
        ("AgentRFT", ("InputDataConfig", 0, "ChannelName"), "evaluation", "channel 'train'"),
        ("AgentRFT", ("TrainingConfig", "BaseModelArn"), HUB + "nova-textgeneration-lite-v2", "Restricted"),
        (
            "AgentRFT",
            ("ModelPackageConfig", "OutputModelPackageGroupArn"),
            ACCOUNT + "model-package-group/local-checkpoints",
            "must differ",
        ),
    ],
)
def test_create_refuses_at_once_and_makes_no_job(service, api, kind, path, value, message):
    with api.refuses("ValidationException", message):
        api.create(kind, edit=setting(path, value))

    assert service.jobs == []


def test_the_job_api_needs_its_own_trust(service, api):
    role = service.create_role("training-only", trusts=["sagemaker"])

    api.client.create_training_job(**service.sample_request("SFT", "a") | {"RoleArn": role})
    with api.refuses("ValidationException", "job.sagemaker.amazonaws.com"):
        api.client.create_job(**service.sample_request("AgentRFT", "a") | {"RoleArn": role})


def test_a_source_package_must_be_of_the_same_base_model(service, api):
    with api.refuses("ValidationException", "was trained from"):
        api.create("DPO", source=service.add_package(model="huggingface-reasoning-qwen3-8b"))


def test_a_registered_dataset_and_evaluator_are_resolved(service, api):
    dataset = service.add_dataset("sums", service.datasets["RLVR"])
    evaluator = service.add_evaluator("exact", service.lambda_arn)

    def edit(request):
        request["InputDataConfig"][0]["DataSource"] = {"DatasetSource": {"DatasetArn": dataset}}
        request["ServerlessJobConfig"]["EvaluatorArn"] = evaluator

    job = api.create("RLVR", edit=edit).wait()

    assert (job.status, job.spec.evaluator["Reference"]) == ("Completed", service.lambda_arn)
    assert service.add_dataset("sums", service.datasets["SFT"]).endswith("/sums/2.0.0")


def test_an_agent_evaluation_takes_flat_settings(api):
    job = api.create("AgentRFTEvaluation", edit=setting(EVALUATION_SETTINGS, {"eval_group_size": "4"})).wait()

    assert "eval/reward/pass_at_4" in job.metrics


def test_tags_take_any_script_and_can_be_added_to(service, api):
    job = api.create("SFT", edit=setting(("Tags",), [{"Key": "équipe", "Value": "日本 1"}]))

    api.client.add_tags(ResourceArn=job.arn, Tags=[{"Key": "b", "Value": ""}])

    tags = api.client.list_tags(ResourceArn=job.arn)["Tags"]
    assert tags == [{"Key": "b", "Value": ""}, {"Key": "équipe", "Value": "日本 1"}]
    assert "Tags" not in api.describe(job)


@pytest.mark.parametrize("model", MODELS)
def test_each_recipe_has_a_spec_and_a_template_that_agree(service, api, model):
    content = api.client.describe_hub_content(
        HubName="SageMakerPublicHub", HubContentType="Model", HubContentName=model
    )
    recipes = json.loads(content["HubContentDocument"])["RecipeCollection"]

    assert recipes
    for recipe in recipes:
        spec = json.loads(service.read(recipe["SmtjOverrideParamsS3Uri"]))
        sections = yaml.load(service.read(recipe["SmtjRecipeTemplateS3Uri"]), yaml.SafeLoader).values()
        assert {value for section in sections for value in section.values()} == {f"{{{{{name}}}}}" for name in spec}
        for rules in spec.values():
            default = rules["default"]
            assert rules.get("min", default) <= default <= rules.get("max", default)
            assert default in ["", *rules.get("enum", [default])]


def test_the_job_schema_is_the_one_that_create_applies(service, api):
    import jsonschema

    schema = json.loads(api.client.describe_job_schema_version(JobCategory="AgentRFT")["JobConfigSchema"])
    validator = jsonschema.Draft202012Validator(schema)

    assert validator.is_valid(json.loads(service.sample_request("AgentRFT", "a")["JobConfigDocument"]))
    assert not validator.is_valid(json.loads(service.sample_request("AgentRFTEvaluation", "a")["JobConfigDocument"]))


def test_packages_are_approved_and_listed(service, api):
    arns = [service.add_package() for _ in range(12)]
    for arn in arns[1], arns[10]:
        api.client.update_model_package(
            ModelPackageArn=arn, ModelApprovalStatus="Approved", CustomerMetadataProperties={"a": "1", "b": "2"}
        )
    api.client.update_model_package(ModelPackageArn=arns[10], CustomerMetadataPropertiesToRemove=["a"])

    def listed(**filters):
        pages = api.client.get_paginator("list_model_packages").paginate(ModelPackageGroupName=service.group, **filters)
        return list(pages.search("ModelPackageSummaryList[].ModelPackageArn"))

    assert listed() == arns
    assert listed(ModelApprovalStatus="Approved", SortOrder="Descending") == [arns[10], arns[1]]
    assert api.client.describe_model_package(ModelPackageName=arns[10])["CustomerMetadataProperties"] == {"b": "2"}
    with api.refuses("ValidationException", "regular expression"):
        api.client.update_model_package(ModelPackageArn=arns[0], CustomerMetadataProperties={"a": "{}"})


def test_creating_a_package_again_with_its_token_makes_no_second_one(service, api):
    for token in ("a", "a", "b"):
        api.client.create_model_package(ModelPackageGroupName=service.group, ClientToken=token)

    assert len(service.packages()) == 2


def test_another_region_does_not_see_the_job(service, api):
    job = api.create("SFT")

    with api.refuses("ValidationException", "Requested resource not found."):
        service.client(region="us-east-1").describe_training_job(TrainingJobName=job.name)


def test_a_bad_token_and_an_unserved_call_are_refused(api):
    with api.refuses("ValidationException", "NextToken"):
        api.client.list_training_jobs(NextToken="e30x")
    with api.refuses("UnknownOperationException", "ListNotebookInstances"):
        api.client.list_notebook_instances()


@pytest.mark.parametrize(
    "statements", [[("Allow", "sts:AssumeRole")], [("Allow", "sts:*"), ("Deny", "sts:AssumeRole")]]
)
def test_naming_the_job_api_in_a_trust_policy_is_not_enough(service, api, statements):
    principal = {"Service": "job.sagemaker.amazonaws.com"}
    policy = [{"Effect": effect, "Action": action, "Principal": principal} for effect, action in statements]
    role = service.client("iam").create_role(
        RoleName="agent", AssumeRolePolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": policy})
    )

    with api.refuses("ValidationException", "sts:TagSession"):
        api.client.create_job(**service.sample_request("AgentRFT", "a") | {"RoleArn": role["Role"]["Arn"]})


def test_a_create_that_is_refused_for_its_tags_makes_nothing(service, api):
    twice, hub = [{"Key": "a", "Value": "1"}] * 2, service.api(Hubs).registry()
    content = {"HubName": hub, "HubContentType": "JsonDoc"}

    with api.refuses("ValidationException", "unique"):
        api.client.create_model_package(ModelPackageGroupName=service.group, Tags=twice)
    with api.refuses("ValidationException", "unique"):
        api.client.import_hub_content(
            **content, HubContentName="a", DocumentSchemaVersion="2.0.0", HubContentDocument="{}", Tags=twice
        )

    assert (service.packages(), api.client.list_hub_contents(**content)["HubContentSummaries"]) == ([], [])


def test_tags_go_with_what_is_deleted(service, api):
    api.client.create_model_package_group(ModelPackageGroupName="g", Tags=[{"Key": "a", "Value": "1"}])
    api.client.delete_model_package(ModelPackageName=(package := service.add_package("g")))
    api.client.delete_model_package_group(ModelPackageGroupName="g")

    assert api.client.list_tags(ResourceArn=service.create_group("g"))["Tags"] == []
    with api.refuses("ValidationException", "does not exist"):
        api.client.list_tags(ResourceArn=package)


def test_deleting_between_pages_skips_no_package(service, api):
    for _ in range(6):
        service.add_package()
    pages = api.client.get_paginator("list_model_packages").paginate(
        ModelPackageGroupName=service.group, SortBy="Name", PaginationConfig={"PageSize": 2}
    )

    for arn in pages.search("ModelPackageSummaryList[].ModelPackageArn"):
        api.client.delete_model_package(ModelPackageName=arn)

    assert service.packages() == []
