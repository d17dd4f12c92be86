import json
import math

import boto3
import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import AgentEvaluationOperator, Job, JobSensor, ModelEvaluationOperator
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError, JobFailedError, MissingScoresError
from airflow_agentrft.jobs.results import scores
from airflow_agentrft.jobs.results.scores import read_scores
from airflow_agentrft.local.service import Outcome

JUDGE = {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Builtin.Correctness", "Helpfulness"]}


@pytest.fixture
def service(local_sagemaker):
    return local_sagemaker


def sdk_requests(template, service, **values):
    """The training steps of the pipeline that the SageMaker SDK would start."""
    from importlib.util import find_spec
    from pathlib import Path
    from runpy import run_path

    from jinja2 import Template

    # The file holds only strings, and importing the package around it takes seconds.
    folder = next(
        path for path in map(Path, find_spec("sagemaker").submodule_search_locations) if (path / "train").is_dir()
    )
    source = run_path(str(folder / "train/evaluate/pipeline_templates.py"))[template]
    request = service.jobs[0].request
    shared = {
        "role_arn": service.role_arn,
        "base_model_arn": request["ServerlessJobConfig"]["BaseModelArn"],
        "s3_output_path": service.output_path,
        "model_package_group_arn": service.group_arn,
    }
    steps = json.loads(Template(source).render(**shared, **values))["Steps"]
    return [step["Arguments"] for step in steps if step["Type"] == "Training"]


def sent(job):
    """A pipeline sets MLflow for all its steps at once, and names the jobs itself."""
    return {key: value for key, value in job.request.items() if key not in {"TrainingJobName", "Tags", "MlflowConfig"}}


SAMPLING = {"max_new_tokens": 8192, "temperature": 0, "top_k": -1, "top_p": 1.0}
RECIPE = SAMPLING | {"max_model_len": 12000, "postprocessing": False, "aggregation": ""}


def test_a_benchmark_of_a_package_is_the_sdks_request(task_in_memory, service):
    package = service.add_package(quality=0.75)
    run = task_in_memory(
        ModelEvaluationOperator,
        model=package,
        benchmark="MMLU",
        subtasks="anatomy, virology",
        hyperparameters={"top_k": "5"},
    )
    output = run.check()["task"].output
    assert (output["mmlu_accuracy"], output["accuracy"]) == (0.75, 0.75)
    assert "output_model_package_arn" not in run["task"].xcom
    assert [sent(job) for job in service.jobs] == sdk_requests(
        "DETERMINISTIC_TEMPLATE",
        service,
        source_model_package_arn=package,
        task="mmlu",
        strategy="zs_cot",
        evaluation_metric="accuracy",
        subtask="anatomy,virology",
        **RECIPE | {"top_k": 5},
    )


@pytest.mark.parametrize("preset", [True, False])
def test_a_scorer_on_a_base_model_is_the_sdks_request(task_in_memory, service, preset):
    evaluator = "prime_math" if preset else service.add_evaluator("exact", service.lambda_arn)
    dataset = service.datasets["Evaluation"]
    run = task_in_memory(ModelEvaluationOperator, evaluator=evaluator, dataset=dataset, accept_eula=True)
    assert run.check()["task"].output.keys() >= {"em", "em_stderr", "f1", "rougeL", "bleu"}
    own = {"evaluator_arn": evaluator, "postprocessing": "True", "aggregation": "mean"}
    assert [sent(job) for job in service.jobs] == sdk_requests(
        "CUSTOM_SCORER_TEMPLATE_BASE_MODEL_ONLY",
        service,
        task="gen_qa",
        strategy="gen_qa",
        evaluation_metric="all",
        dataset_uri=dataset,
        **RECIPE | ({"preset_reward_function": evaluator} if preset else own),
    )


def test_a_judge_scores_the_first_jobs_answers_and_a_retry_repeats_only_the_judging(task_in_memory, service):
    package = service.add_package(quality=0.6)
    dataset = service.put("s3://acme/test.jsonl", [{"query": f"{n}?", "response": f"{n}."} for n in range(20)])
    service.script(Outcome(), Outcome(failure=Outcome.CAPACITY))
    run = task_in_memory(ModelEvaluationOperator, model=package, dataset=dataset, retries=1, **JUDGE)
    error = pytest.approx(math.sqrt(0.6 * 0.4 / 19))
    assert run.check()["task"].output == {
        "Correctness": 0.6,
        "Correctness_stderr": error,
        "Helpfulness": 0.6,
        "Helpfulness_stderr": error,
    }
    answers, failed, judged = service.jobs
    assert (failed.status, run["task"].xcom["job_arn"]) == ("Failed", judged.arn)
    assert answers.name in judged.request["HyperParameters"]["inference_data_s3_path"]

    expected = sdk_requests(
        "LLMAJ_TEMPLATE",
        service,
        source_model_package_arn=package,
        dataset_uri=dataset,
        judge_model_id=JUDGE["evaluator_model"],
        llmaj_metrics='["Correctness", "Helpfulness"]',
        **SAMPLING,
    )
    for job, request in zip([answers, judged], expected, strict=True):
        ours = sent(job)
        from_earlier_steps = request["HyperParameters"].keys() & {"name", "inference_data_s3_path"}
        request["HyperParameters"] |= {name: ours["HyperParameters"][name] for name in from_earlier_steps}
        del request["TrainingJobName"]
        assert ours == request


def test_nothing_is_judged_if_the_model_gave_no_answers(task_in_memory, service):
    service.script(Outcome(failure="ClientError: bad row"))
    run = task_in_memory(ModelEvaluationOperator, dataset=service.datasets["Evaluation"], retries=1, **JUDGE)
    assert isinstance(run["task"].error, JobFailedError)
    assert len(service.jobs) == 1


def test_an_agent_evaluation_returns_its_mlflow_scores_and_so_does_a_sensor(
    task_in_memory, local_sagemaker_with_mlflow
):
    service = local_sagemaker_with_mlflow
    package = service.add_package(quality=0.5)
    settings = {"eval_group_size": 2, "rollout_timeout": 900}
    run = task_in_memory(
        AgentEvaluationOperator, model=package, dataset=service.datasets["AgentRFT"], hyperparameters=settings
    )
    output = run.check()["task"].output
    assert (output["eval/reward/mean"], output["eval/reward/pass_at_2"]) == (0.5, 0.75)
    (job,) = service.jobs
    assert job.document["EvaluationConfig"]["HyperParameters"] == {"eval_group_size": "2", "rollout_timeout": "900"}
    assert job.document["ModelPackageConfig"] == {"InputModelPackageArn": package}
    assert task_in_memory(JobSensor, job=job.arn).check()["task"].output == output


@pytest.mark.parametrize(
    "logged",
    [{}, {"eval/reward/mean": math.nan}],
)
def test_an_agent_evaluation_without_real_scores_fails(task_in_memory, local_sagemaker_with_mlflow, logged):
    local_sagemaker_with_mlflow.script(Outcome(scores=logged))
    task = task_in_memory(AgentEvaluationOperator, dataset=local_sagemaker_with_mlflow.datasets["AgentRFT"])["task"]
    assert isinstance(task.error, MissingScoresError)
    assert task.output is None


def test_a_retry_after_missing_scores_pays_for_no_second_job(task_in_memory, service):
    service.script(Outcome(scores={}))
    task = task_in_memory(ModelEvaluationOperator, benchmark="gpqa", retries=1)["task"]
    assert [type(error) for error in task.errors] == [MissingScoresError] * 2
    assert len(service.jobs) == 1


def test_scores_outlive_an_mlflow_outage(run_task, local_sagemaker_with_mlflow, monkeypatch):
    service = local_sagemaker_with_mlflow
    monkeypatch.setattr(scores, "RETRY_SECONDS", 0.1)
    outage = service.inject("unavailable", "*", service="mlflow")
    run = run_task(AgentEvaluationOperator, dataset=service.datasets["AgentRFT"])
    assert "HTTP 503" in str(run["task"].error)
    outage.clear()
    assert "eval/reward/mean" in run.clear("task").check()["task"].output
    assert len(service.jobs) == 1


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        ({}, ["This task has none"]),
        ({"benchmark": "mmlu", "evaluator": "prime_math"}, ["benchmark and evaluator"]),
        (
            {"benchmark": "mnlu", "dataset": "s3://a/b", "role": "me"},
            ["one of mmlu", "dataset has no effect", "IAM role"],
        ),
        (
            {"benchmark": "gpqa", "subtasks": ["x"], "hyperparameters": {"top_p": "high", "lr": 1}},
            ["no subtasks", "must be a number", "no 'lr'"],
        ),
        ({"evaluator": "mine", "max_runtime": 10**8}, ["prime_math", "dataset is empty", "28 days"]),
        ({"evaluator_model": "judge", "dataset": "SFT"}, ["needs builtin_metrics", "one of amazon.nova"]),
        ({**JUDGE, "dataset": "Evaluation", "custom_metrics": "[]"}, ["custom_metrics must be an S3 URI"]),
        ({**JUDGE, "dataset": "Evaluation", "wait_for_completion": False}, ["wait_for_completion=True"]),
    ],
)
def test_mistakes_are_listed_before_any_job(task_in_memory, service, arguments, messages):
    if arguments.get("dataset") in service.datasets:
        arguments = arguments | {"dataset": service.datasets[arguments["dataset"]]}
    error = task_in_memory(ModelEvaluationOperator, **arguments)["task"].error
    assert isinstance(error, InvalidInputError)
    assert [message for message in messages if message not in str(error)] == []
    assert not service.jobs


def test_an_agent_evaluation_needs_somewhere_to_put_its_scores(task_in_memory, service):
    service.inject("access_denied", "ListMlflowApps")
    settings = {"eval_group_size": 0, "top_p": 1}
    error = task_in_memory(AgentEvaluationOperator, dataset="", hyperparameters=settings)["task"].error
    assert all(part in str(error) for part in ["only in MLflow", "dataset is empty", "at least 1", "no 'top_p'"])
    assert not service.jobs


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "results_1.json",
            {"results": {"a": {"acc": 1}, "all": {"acc": 0.5, "note": "x", "f1": math.nan}}},
            {"acc": 0.5},
        ),
        ("results_1.json", {"results": {"all": {}, "custom|gen_qa|0": {"em": 0}}}, {"em": 0}),
        ("results_1.json", {"results": {"a": {"acc": 1}, "b": {"acc": 0}}}, {"a/acc": 1, "b/acc": 0}),
        ("results_1.json", {"results": {"all": {"acc": None}}}, "no finite score"),
        ("results_1.json", ["results"], "not an evaluation's results"),
        ("details.json", {"results": {"all": {"acc": 1}}}, "left no results"),
        (
            "bedrock_llm_judge_results.json",
            {
                "results": {
                    "Builtin.A": {"score": 0.5},
                    "B": {"std_deviation": 0},
                    "C": {"score": 0, "total_evaluations": 0},
                }
            },
            {"A": 0.5},
        ),
        ("results_1.json", {"results": {"a": {"accuracy": 0.9}, "b": {}}}, {"a/accuracy": 0.9}),
    ],
)
def test_result_files(service, name, content, expected):
    service.put(f"{service.output_path}/job/output/output/None/eval_results/{name}", json.dumps(content))
    service.put(f"{service.output_path}/job-2/output/output/results_9.json", '{"results": {"all": {"other": 1}}}')
    job = Job("job", "TrainingJob", "", "Completed", technique="Evaluation", output_path=f"{service.output_path}/")
    if isinstance(expected, dict):
        assert read_scores(AwsClients(boto3.Session()), job) == expected
    else:
        with pytest.raises(MissingScoresError, match=expected):
            read_scores(AwsClients(boto3.Session()), job)


def test_a_clear_redoes_an_evaluation_that_left_no_scores(run_task, service):
    service.script(Outcome(scores={}))

    again = run_task(ModelEvaluationOperator, benchmark="gpqa").clear("task").check()

    assert (bool(again["task"].output), len(service.jobs)) == (True, 2)


def test_a_weak_model_has_scores_and_each_is_an_xcom(run_in_memory, local_sagemaker_with_mlflow):
    service = local_sagemaker_with_mlflow
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "poll_interval": 0.05}
    with DAG("scores", default_args=shared) as dag:
        score = AgentEvaluationOperator(
            task_id="score",
            agent_env=service.agent_arn,
            model=service.add_package(quality=0.4),
            dataset=service.datasets["AgentRFT"],
            hyperparameters={"success_threshold": 2},
        )
        task(lambda *values: values, task_id="read")(
            *(score.output[f"eval/reward/{name}"] for name in ("mean", "succeeded_rollouts"))
        )
    assert list(run_in_memory(dag).check()["read"].output) == [0.4, 0]


def test_a_scorers_metric_never_replaces_one_of_the_tasks_own_xcoms(task_in_memory, service):
    service.script(Outcome(scores={"job": 3, "resolved": 0.5}))
    result = task_in_memory(
        ModelEvaluationOperator, evaluator="prime_math", dataset=service.datasets["Evaluation"]
    ).check()["task"]
    assert (result.output["job"], result.xcom["resolved"], result.xcom["job"]["status"]) == (3, 0.5, "Completed")
