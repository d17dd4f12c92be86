"""What the SageMaker SDK checks, and what any job of a task will read, is checked before the first job."""

import json
from datetime import UTC, datetime
from functools import partial

import boto3
import pytest
from botocore.model import ServiceModel

from airflow_agentrft import ModelEvaluationOperator, RLVROperator
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluation import model_evaluation_step_args
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.training import training_step_args
from airflow_agentrft.local.service.catalog.judges import FoundationModels, judge_list
from airflow_agentrft.runtime.template_fields import unless_misplaced
from tests.support.tasks import arguments, one_task

NOVA = "nova-textgeneration-lite-v2"
JUDGE = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"], "dataset": "Evaluation"}
SCALE = {"ratingScale": [{"definition": "Yes", "value": {"floatValue": 1}}]}
TONE = [{"customMetricDefinition": {"name": "Tone", "instructions": "Is {{prediction}} très polite?", **SCALE}}]


def reward(row, answer):
    return 1


@pytest.fixture
def aws(service):
    return AwsClients(boto3.Session())


@pytest.fixture
def evaluation(aws, service):
    def request(**given):
        shared = {"model": service.model, "role": service.role_arn, "s3_output_path": service.output_path}
        data = {"dataset": service.datasets.get(given.get("dataset"))}
        return model_evaluation_step_args(aws, Arguments(shared | given | data, aws.region)).request

    return request


@pytest.fixture
def training(aws, service):
    return lambda technique, **given: (
        training_step_args(aws, Arguments(arguments(service, technique, **given), aws.region), technique).body
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"benchmark": "mmlu", "subtasks": ["astronomyy"]}, "Did you mean 'astronomy'"),
        ({"benchmark": "math", "subtasks": "anatomy"}, "Choose from algebra"),
        ({"benchmark": "mmmu"}, "Nova models only"),
        ({"benchmark": "mmmu", "model": NOVA}, "no DeterministicMultiModalBenchmark recipe"),
        (JUDGE | {"model": NOVA}, "cannot evaluate a Nova model"),
        (JUDGE | {"evaluator_model": "gpt 4 please"}, "must be one of amazon.nova"),
        (JUDGE | {"builtin_metrics": ["Corectness"]}, "Did you mean 'Correctness'"),
        (JUDGE | {"custom_metrics": "s3://local-sagemaker/absent.json"}, "no file"),
        (JUDGE | {"custom_metrics": "s3://local-sagemaker"}, "no file"),
        ({"evaluator": reward, "dataset": "Evaluation"}, "RegisterEvaluatorOperator.*reward_function="),
    ],
)
def test_an_evaluation_is_refused(evaluation, given, words):
    with pytest.raises(InvalidInputError, match=words):
        evaluation(**given)


@pytest.mark.parametrize(
    ("given", "name", "sent"),
    [
        ({"subtasks": "ALL"}, "subtask", None),
        ({"subtasks": "Anatomy, anatomy"}, "subtask", "anatomy"),
        ({"benchmark": "strong_reject", "subtasks": "gcg"}, "subtask", "gcg"),
        ({"benchmark": "mmmu", "model": "nova-textgeneration-lite", "subtasks": "art"}, "subtask", "Art"),
        ({"hyperparameters": {"temperature": 0.7}}, "temperature", "0.7"),
        ({"hyperparameters": {"aggregation": "mean"}}, "aggregation", "mean"),
    ],
)
def test_an_evaluation_is_accepted(evaluation, given, name, sent):
    assert evaluation(**{"benchmark": "mmlu"} | given)["HyperParameters"].get(name) == sent


@pytest.mark.parametrize("content", ["", "[", "[]", '{"name": "Tone"}', '[{"customMetricDefinition": {"name": "a"}}]'])
def test_a_metrics_file_must_define_metrics(evaluation, service, content):
    with pytest.raises(InvalidInputError, match="custom_metrics: s3://acme/m"):
        evaluation(**JUDGE, custom_metrics=service.put("s3://acme/m.json", content))


@pytest.mark.parametrize("scale", [None, [], [{"definition": "Yes", "value": {"stringValue": "yes"}}], [1, 2]])
def test_a_judges_metric_needs_a_numeric_scale(evaluation, service, scale):
    metrics = [{"customMetricDefinition": TONE[0]["customMetricDefinition"] | {"ratingScale": scale}}]
    with pytest.raises(InvalidInputError, match="no numeric ratingScale for 'Tone'"):
        evaluation(**JUDGE, custom_metrics=service.put("s3://acme/m.json", json.dumps(metrics)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_judge_gets_a_metrics_file_in_utf_8_however_it_was_saved(task_in_memory, service, encoding):
    saved = service.put("s3://acme/m.json", json.dumps(TONE, ensure_ascii=False).encode(encoding))
    given = JUDGE | {"dataset": service.datasets["Evaluation"], "custom_metrics": saved}

    output = task_in_memory(ModelEvaluationOperator, **given).check()["task"].output

    used = service.jobs[1].request["HyperParameters"]["custom_metrics"]
    assert (json.loads(service.read(used).decode()), used == saved) == (TONE, encoding == "utf-8")
    assert {"Tone", "Correctness"} <= output.keys()


def test_a_judge_that_bedrock_has_retired_or_lacks_is_refused(evaluation, service, monkeypatch):
    service.put(judge_list(service.region)[0], "not a list")
    with pytest.raises(InvalidInputError, match="Bedrock has no model"):
        evaluation(**JUDGE | {"evaluator_model": "amazon.titan"})

    monkeypatch.setitem(
        service.api(FoundationModels).end_of_life, JUDGE["evaluator_model"], datetime(2025, 3, 1, tzinfo=UTC)
    )
    with pytest.raises(InvalidInputError, match=r"retired .* on 2025-03-01"):
        evaluation(**JUDGE)


def test_a_judge_that_cannot_be_checked_only_warns(evaluation, service, caplog):
    service.inject("access_denied", "GetFoundationModel")
    assert evaluation(**JUDGE)
    assert "still in service" in caplog.text


@pytest.mark.parametrize(
    ("technique", "given", "words"),
    [
        ("RLAIF", {"reward_model_id": "gpt 4 please"}, "must be one of openai.gpt-oss-120b"),
        ("RLAIF", {"reward_prompt": reward}, "cannot be a function"),
        ("RLVR", {"preset_reward_function": reward}, "custom_reward_function takes .* not a function"),
        ("RLVR", {"model": NOVA, "check_dataset": False}, "no preset rewards"),
        ("AgentRFT", {"agent_env": reward}, "not a function"),
        ("SFT", {"hyperparameters": {"name": "run+1"}}, r"name holds '\+'"),
    ],
)
def test_a_training_is_refused(training, technique, given, words):
    with pytest.raises(InvalidInputError, match=words):
        training(technique, **given)


def test_the_outputs_bucket_must_exist_as_far_as_airflow_can_tell(training, evaluation, service):
    absent = {"s3_output_path": "s3://absent/out"}
    for build in (partial(training, "SFT"), partial(training, "AgentRFT"), partial(evaluation, benchmark="gpqa")):
        with pytest.raises(InvalidInputError, match="there is no bucket absent"):
            build(**absent)
    service.inject("access_denied", "ListObjectsV2", service="s3")
    assert evaluation(benchmark="gpqa", **absent)["OutputDataConfig"]["S3OutputPath"] == "s3://absent/out"


def test_a_judge_for_rlaif_must_be_offered_in_the_region(service):
    given = arguments(service, "RLAIF", reward_model_id="qwen.qwen3-235b-a22b-2507-v1:0")
    with pytest.raises(InvalidInputError, match="in eu-west-1, not 'qwen"):
        training_step_args(AwsClients(boto3.Session(region_name="eu-west-1")), Arguments(given, "eu-west-1"), "RLAIF")


def test_a_judge_newer_than_our_list_can_still_be_chosen(training):
    settings = training("RLAIF", hyperparameters={"judge_model_id": "bedrock/new-v1:0"})["HyperParameters"]
    assert settings["judge_model_id"] == "bedrock/new-v1:0"


def test_an_evaluator_must_exist_and_be_of_the_type_that_the_job_uses(training, evaluation, service):
    function = service.add_evaluator("function", service.lambda_arn)
    prompt = service.add_evaluator("prompt", service.put("s3://acme/prompt.jinja", "Rate it."))
    uses = {
        "function": [
            lambda arn: training("RLVR", preset_reward_function=None, custom_reward_function=arn),
            lambda arn: evaluation(evaluator=arn, dataset="Evaluation"),
        ],
        "prompt": [lambda arn: training("RLAIF", reward_prompt=arn)],
    }
    mistakes = [
        ("function", prompt, "must be a reward function, but .* is a judge prompt"),
        ("function", function.replace("1.0.0", "2.0.0"), "does not exist"),
        ("function", service.lambda_arn, "lambda_arn="),
        ("prompt", function, "must be a judge prompt, but .* is a reward function"),
        ("prompt", service.add_evaluator("lost", "s3://acme/lost.jinja"), "no file s3://acme/lost"),
        ("prompt", service.add_evaluator("blank", service.put("s3://acme/blank.jinja", "\n")), "is empty"),
    ]
    for kind, arn, words in mistakes:
        for use in uses[kind]:
            with pytest.raises(InvalidInputError, match=words):
                use(arn)


def test_a_function_or_a_prompt_given_to_a_trainer_says_what_to_use(run_dag, service):
    with one_task(service, "RLAIF", reward_prompt="Is {{ response.text }} right?", retries=1) as dag:
        given = arguments(service, "RLVR", task_id="mapped", preset_reward_function=None)
        RLVROperator.partial(**given, custom_reward_function=reward).expand(accept_eula=[True])

    run = run_dag(dag)

    assert ("judge_prompt=" in str(run["train"].error), run["train"].tries) == (True, 1)
    assert "RegisterEvaluatorOperator(name=..., reward_function=" in str(run["mapped", 0].error)
    assert service.jobs == []


@pytest.mark.parametrize(
    "value",
    [
        "{{ params.prompt or 'cot' }}",
        " arn:{{ var.value.a }}/{{ ds }}\n",
        "{% if params.deep %} cot {% else %} summarize {% endif %}",
        lambda context, jinja_env: "cot",
    ],
)
def test_real_templates_are_still_rendered(value):
    assert unless_misplaced(value) is value


def test_a_package_keeps_the_version_of_its_base_model(training, evaluation, service, caplog):
    sagemaker, model = service.client(), {"HubContentType": "Model", "HubContentName": service.model}
    document = sagemaker.describe_hub_content(HubName="SageMakerPublicHub", **model)["HubContentDocument"]
    sagemaker.create_hub(HubName="ours", HubDescription="Our models")
    model |= {"HubName": "ours", "DocumentSchemaVersion": "2.4.0", "HubContentDocument": document}
    given = {"model": service.add_package(), "hub_name": "ours"}

    def versions():
        requests = [training("DPO", **given), evaluation(benchmark="gpqa", **given)]
        return {request["ServerlessJobConfig"]["BaseModelArn"].rpartition("/")[2] for request in requests}

    sagemaker.import_hub_content(HubContentVersion="2.0.0", **model)
    assert (versions(), "no longer has version 1.0.0" in caplog.text) == ({"2.0.0"}, True)
    sagemaker.import_hub_content(HubContentVersion="1.0.0", **model)
    assert versions() == {"1.0.0"}
    service.inject("access_denied", "DescribeHubContent")
    assert versions() == {"1.0.0"}


def test_an_argument_that_botocore_cannot_send_names_the_version(training, aws, monkeypatch):
    shapes = aws.client("sagemaker").meta.service_model._service_description["shapes"]
    monkeypatch.delitem(shapes["ServerlessJobConfig"]["members"], "SequenceLength")
    with pytest.raises(InvalidInputError, match=r"botocore 1\.43\.66 or later"):
        training("SFT", sequence_length="4K")


@pytest.mark.parametrize(("field", "words"), [("SequenceLength", r"1\.43\.66 or later"), ("Newer", "upgrade boto3")])
def test_so_does_a_field_of_ready_step_arguments(training, aws, monkeypatch, field, words):
    request, sagemaker = training("SFT"), aws.client("sagemaker")
    request["ServerlessJobConfig"][field] = "4K"
    monkeypatch.delitem(
        sagemaker.meta.service_model._service_description["shapes"]["ServerlessJobConfig"]["members"], "SequenceLength"
    )
    # A client keeps the shapes that it has used, so this takes a model of its own.
    monkeypatch.setattr(
        sagemaker.meta, "_service_model", ServiceModel(sagemaker.meta.service_model._service_description)
    )
    with pytest.raises(InvalidInputError, match=f"{field}.*{words}.*this is botocore"):
        StepArgs.training_job(request).check(sagemaker)
