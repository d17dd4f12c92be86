"""From a function or a prompt to an evaluator that jobs call, through real Airflow and the local service."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest
from airflow.sdk import DAG, task

from airflow_agentrft import (
    ModelEvaluationOperator,
    RegisterEvaluatorOperator,
    RLAIFOperator,
    RLVROperator,
    SFTOperator,
)
from airflow_agentrft.errors import AgentRFTError, InvalidInputError, JobFailedError
from airflow_agentrft.evaluators.package import zipped
from airflow_agentrft.testing import Outcome

PROMPT = 'Reply {"score": 0 to 1}.\n{{ prompt }}\n{% if ground_truth %}{{ ground_truth }}{% endif %}\n{{ response }}\n'
OWN_LAMBDA = """
def handler(event, context):
    return [{"id": one["id"], "aggregate_reward_score": int(one["model_response"] == one["response"])} for one in event]
"""


def exact(row, answer):
    return answer == row["ground_truth"]


def graded(row, answer):
    return {"reward": 0.5 + 0.5 * exact(row, answer), "length": len(answer)}


def broken(row, answer):
    raise RuntimeError("no grader")


@pytest.fixture
def register(service):
    def execute(**arguments):
        shared = {"name": "sums", "lambda_role": service.role_arn, "s3_output_path": service.output_path}
        operator = RegisterEvaluatorOperator(task_id="register", aws_conn_id=None, **shared | arguments)
        operator.render_template_fields({})
        return operator.execute({})

    return execute


@pytest.fixture
def shared(service):
    return {
        "role": service.role_arn,
        "lambda_role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "poll_interval": 0.05,
    }


def reference_of(service, arn):
    hub, kind, name, version = arn.split("/")[1:]
    described = service.client().describe_hub_content(
        HubName=hub, HubContentType=kind, HubContentName=name, HubContentVersion=version
    )
    return json.loads(json.loads(described["HubContentDocument"])["JsonContent"])["Reference"]


def writes(service):
    return [
        call.operation for call in service.calls if call.operation.startswith(("Create", "Import", "Put", "Update"))
    ]


def deploy_own(service, code):
    settings = {"Runtime": "python3.12", "Role": service.role_arn, "Handler": "own.handler"}
    code = {"ZipFile": zipped({"own.py": code.encode()})}
    return service.client("lambda").create_function(FunctionName="own", Code=code, **settings)["FunctionArn"]


def test_one_function_of_the_dag_file_trains_and_scores(run_in_memory, service, shared):
    right = service.add_package(answers=lambda row: row["response"])
    service.script(Outcome(steps=3, quality=0.75), kind="RLVR")
    with DAG("reward", default_args=shared) as dag:
        data = service.datasets
        reward = RegisterEvaluatorOperator(task_id="reward", name="sums", reward_function=graded, dataset=data["RLVR"])
        rlvr = RLVROperator(
            task_id="rlvr", model=service.model, training_dataset=data["RLVR"], custom_reward_function=reward.output
        )
        for name, model in (("trained", rlvr.output), ("right", right)):
            ModelEvaluationOperator(task_id=name, model=model, evaluator=reward.output, dataset=data["Evaluation"])

    run = run_in_memory(dag).check()

    curve = [value for _, value in service.wait_for_job(kind="RLVR").metrics["critic/rewards/mean"]]
    assert 0.5 < curve[0] < curve[-1] < 1
    assert (run["trained"].output["reward"], run["right"].output["reward"]) == (0.875, 1)
    lengths = [len(json.loads(line)["response"]) for line in service.read(data["Evaluation"]).splitlines()]
    assert run["right"].output["length"] == pytest.approx(sum(lengths) / len(lengths))
    assert "graded and the values that it uses, from test_evaluator.py" in run["reward"].log
    assert "line 1: the ground truth scores 1, and a wrong answer scores 0.5" in run["reward"].log
    assert "NO HIGHER" not in run["reward"].log
    assert "ocal only" not in run["right"].log


def test_a_reward_that_raises_fails_its_task_or_else_the_jobs_that_call_it(run_in_memory, service, shared):
    with DAG("broken", default_args=shared | {"retries": 1}) as dag:
        data, function = service.datasets, {"name": "broken", "reward_function": broken}
        RegisterEvaluatorOperator(task_id="tried", dataset=data["RLVR"], **function)
        arn = RegisterEvaluatorOperator(task_id="untried", **function).output
        RLVROperator(task_id="rlvr", model=service.model, training_dataset=data["RLVR"], custom_reward_function=arn)
        ModelEvaluationOperator(task_id="score", model=service.model, evaluator=arn, dataset=data["Evaluation"])

    run = run_in_memory(dag)

    assert run.states == {"tried": "failed", "untried": "success", "rlvr": "failed", "score": "failed"}
    assert run["tried"].tries == 1
    for part in ("rlvr.jsonl, line 1", "What is 2 + 3?", "in broken\n", "RuntimeError: no grader"):
        assert part in str(run["tried"].error)
    assert "not tried on any row" in run["untried"].log
    assert isinstance(run["rlvr"].error, JobFailedError)
    assert "RuntimeError: no grader" in str(run["rlvr"].error)
    scoring = service.wait_for_job(kind="Evaluation")
    assert (scoring.status, "reward" in scoring.metrics) == ("Completed", False)
    assert scoring.metrics["byoc_failure_count"][0][1] == len(service.read(data["Evaluation"]).splitlines())


def test_a_failed_trial_registers_nothing(register, service):
    with pytest.raises(AgentRFTError, match="no grader"):
        register(reward_function=broken, dataset=service.add_dataset("sums", service.datasets["Evaluation"]))
    assert service.calls_to("ImportHubContent") == []


def test_a_reward_that_outlasts_its_timeout_fails_with_the_row(register, service):
    with pytest.raises(AgentRFTError, match=r"(?s)line 1.*timed out after 3"):
        register(reward_function=lambda row, answer: time.sleep(60), lambda_timeout=3, dataset=service.datasets["RLVR"])


def test_reuse_trains_again_only_for_a_changed_reward(run_in_memory, service, shared):
    def train(function):
        service.script(Outcome(steps=1), kind="RLVR")
        with DAG("reuse", default_args=shared) as dag:
            arn = RegisterEvaluatorOperator(task_id="reward", name="sums", reward_function=function).output
            data = service.datasets["RLVR"]
            RLVROperator(
                task_id="rlvr", model=service.model, training_dataset=data, custom_reward_function=arn, reuse=True
            )
        return run_in_memory(dag).check()["rlvr"].output

    first, again, changed = map(train, (exact, exact, graded))

    assert first == again != changed
    assert len(service.jobs) == 2


def test_versions_follow_content(register, service):
    first = register(reward_function=exact)
    function = service.client("lambda").get_function_configuration(FunctionName=reference_of(service, first))
    second = register(reward_function=graded)
    service.calls.clear()

    assert (register(reward_function=exact), register(reward_function=graded)) == (first, second)
    assert writes(service) == []
    assert [arn.rpartition("/")[2][:2] for arn in (first, second)] == ["1.", "2."]
    assert reference_of(service, first) == function["FunctionArn"] != reference_of(service, second)
    assert register(reward_function=exact, lambda_timeout="120") not in (first, second)


def test_the_right_version_is_found_after_lost_replies_and_among_rivals(register, service):
    for operation in ("CreateFunction", "CreateHub", "ImportHubContent"):
        service.inject("lost_reply", operation, times=1)
    first = register(reward_function=exact)
    assert [call.code for call in service.calls_to("ImportHubContent")] == ["lost_reply", "ResourceInUse"]

    rival = []
    with ThreadPoolExecutor(1) as pool:
        service.before(
            "ImportHubContent", lambda _: rival.append(pool.submit(register, reward_function=broken).result()), times=1
        )
        second = register(reward_function=graded)

    assert len({reference_of(service, arn) for arn in (first, second, *rival)}) == 3
    assert register(reward_function=graded) == second


def test_a_pruned_function_comes_back_and_an_edited_one_is_refused(register, service):
    arn = register(reward_function=exact)
    client, function = service.client("lambda"), reference_of(service, arn)
    client.delete_function(FunctionName=function)
    assert register(reward_function=exact) == arn

    client.update_function_code(FunctionName=function, ZipFile=zipped({"other.py": b""}))
    with pytest.raises(InvalidInputError, match="was edited after it was registered"):
        register(reward_function=exact)


def test_a_lambda_of_ones_own_is_tried_and_its_new_code_is_a_new_version(register, service):
    own = deploy_own(service, OWN_LAMBDA)
    first = register(lambda_arn=own, dataset=service.datasets["Evaluation"])
    assert (reference_of(service, first), register(lambda_arn=own)) == (f"{own}:1", first)

    code = zipped({"own.py": b"def handler(event, context): return {'score': 1}"})
    service.client("lambda").update_function_code(FunctionName=own, ZipFile=code)

    assert register(lambda_arn=f"{own}:1", dataset=service.datasets["Evaluation"]) == first != register(lambda_arn=own)
    with pytest.raises(AgentRFTError, match=r"(?s)line 1.*must return each sample's id.*returned \{'score': 1\}"):
        register(lambda_arn=own, dataset=service.datasets["Evaluation"])


def test_a_lambda_that_may_not_be_published_is_registered_as_it_is(register, service):
    own = deploy_own(service, OWN_LAMBDA)
    service.inject("access_denied", "PublishVersion")
    assert reference_of(service, register(lambda_arn=own)) == own


@pytest.mark.parametrize("with_rows", [True, False])
def test_a_score_that_differs_in_lambda_fails_the_task(register, service, with_rows):
    arguments = {"reward_function": lambda row, answer: random.random()}
    arguments["dataset"] = service.datasets["RLVR"] if with_rows else None
    with pytest.raises(AgentRFTError, match=r"scores \{'reward': .*\} in Lambda, but .* set repeatable=False"):
        register(**arguments)
    assert service.calls_to("ImportHubContent") == []
    assert register(**arguments, repeatable=False)


def test_a_variable_that_lambda_lacks_is_refused_even_where_no_sample_reads_it(register, monkeypatch):
    monkeypatch.setenv("LONG_MARK", "0.9")
    with pytest.raises(InvalidInputError, match="reads the environment variable LONG_MARK"):
        register(reward_function=lambda row, answer: len(answer) > 999 and float(os.getenv("LONG_MARK", "0")))


NOVA = "nova-textgeneration-lite-v2"


def reply_to_training(service, arn):
    event = json.dumps([{"id": "1", "messages": [{"role": "assistant", "content": "4"}], "reference_answer": "4"}])
    return json.load(service.client("lambda").invoke(FunctionName=reference_of(service, arn), Payload=event)["Payload"])


def test_the_reply_follows_the_trainer_downstream_or_else_model(run_in_memory, register, service, shared):
    with DAG("forms", default_args=shared, params={"model": NOVA}) as dag:
        planned = {"training_dataset": service.datasets["RLVR"], "plan_only": True}
        sft = SFTOperator(task_id="sft", model="{{ params.model }}", **planned)
        for name, models in {"nova": [sft.output], "open": [service.model], "both": [NOVA, service.model]}.items():
            reward = RegisterEvaluatorOperator(task_id=name, name="sums", reward_function=exact, model=service.model)
            for number, model in enumerate(models):
                RLVROperator(task_id=f"{name}{number}", model=model, custom_reward_function=reward.output, **planned)

    run = run_in_memory(dag)

    assert reply_to_training(service, run["nova"].output)[0]["aggregate_reward_score"] == 1
    assert reply_to_training(service, run["open"].output)["statusCode"] == 200
    assert "Register it in two tasks" in str(run["both"].error)
    assert register(reward_function=exact, model=NOVA) == run["nova"].output


def test_the_wrong_form_is_refused_if_ours_and_fails_the_job_if_not(run_in_memory, register, service, shared):
    own = "def handler(event, context): return [{'id': one['id'], 'aggregate_reward_score': 1} for one in event]"
    rewards = {
        "ours": register(reward_function=exact, model=NOVA),
        "own": register(lambda_arn=deploy_own(service, own)),
    }
    with DAG("wrong", default_args=shared | {"model": service.model}) as dag:
        for name, arn in rewards.items():
            RLVROperator(task_id=name, training_dataset=service.datasets["RLVR"], custom_reward_function=arn)

    run = run_in_memory(dag)

    assert "replies in the form for Nova" in str(run["ours"].error)
    assert "takes a statusCode and a body" in str(run["own"].error)
    assert len(service.jobs) == 1


def test_a_plan_creates_nothing_and_the_trainers_still_plan(run_in_memory, service, shared):
    own, data = deploy_own(service, OWN_LAMBDA), service.datasets
    service.calls.clear()
    with DAG("plan", default_args=shared | {"plan_only": True, "model": service.model}) as dag:
        arn = RegisterEvaluatorOperator(task_id="function", name="sums", reward_function=exact).output
        scorer = RegisterEvaluatorOperator(task_id="lambda", name="own", lambda_arn=own).output
        judge = RegisterEvaluatorOperator(task_id="prompt", name="judge", judge_prompt=PROMPT).output
        RLVROperator(task_id="rlvr", training_dataset=data["RLVR"], custom_reward_function=arn)
        RLAIFOperator(task_id="rlaif", training_dataset=data["RLAIF"], reward_prompt=judge)
        ModelEvaluationOperator(task_id="score", evaluator=scorer, dataset=data["Evaluation"])
        RLVROperator(task_id="real", training_dataset=data["RLVR"], custom_reward_function=arn, plan_only=False)

    run = run_in_memory(dag)

    assert [run.states[name] for name in ("rlvr", "rlaif", "score")] == ["skipped"] * 3
    assert "was only planned" in str(run["real"].error)
    assert writes(service) + service.calls_to("PublishVersion") == []


@pytest.mark.parametrize(
    ("arguments", "hyperparameters", "agree"),
    [
        ({"reward_model_id": "openai.gpt-oss-120b-1:0"}, {"judge_model_id": "bedrock/qwen.qwen3-32b-v1:0"}, False),
        ({"reward_model_id": "openai.gpt-oss-120b-1:0"}, {"judge_model_id": "bedrock/openai.gpt-oss-120b-1:0"}, True),
        ({"reward_prompt": "summarize"}, {"judge_prompt_template": "/opt/ml/code/verl/cot.jinja"}, False),
    ],
)
def test_an_argument_and_a_hyperparameter_must_agree(run_in_memory, service, shared, arguments, hyperparameters, agree):
    with DAG("judges", default_args=shared | {"plan_only": True, "model": service.model}) as dag:
        data = service.datasets["RLAIF"]
        RLAIFOperator(task_id="rlaif", training_dataset=data, hyperparameters=hyperparameters, **arguments)
    trainer = run_in_memory(dag)["rlaif"]
    assert (trainer.state == "skipped", "Remove one of the two" not in str(trainer.error)) == (agree, agree)


def test_no_other_job_lets_a_hyperparameter_replace_an_argument(run_in_memory, service, shared):
    preset, judge = {"preset_reward_function": "gsm8k"}, {"judge_model_id": "amazon.nova-lite-v1:0"}
    with DAG("others", default_args=shared | {"plan_only": True, "model": service.model}) as dag:
        data = {"training_dataset": service.datasets["RLVR"], "preset_reward_function": "prime_math"}
        RLVROperator(task_id="preset", hyperparameters=preset, **data)
        RLVROperator(task_id="path", hyperparameters={"data_path": "s3://other/rows.jsonl"}, **data)
        scoring = {"dataset": service.datasets["Evaluation"]}
        ModelEvaluationOperator(task_id="scorer", evaluator="prime_math", hyperparameters=preset, **scoring)
        ModelEvaluationOperator(task_id="benchmark", benchmark="mmlu", hyperparameters={"task": "bbh"})
        scoring |= {"evaluator_model": "amazon.nova-pro-v1:0", "builtin_metrics": ["Correctness"]}
        ModelEvaluationOperator(task_id="judge", hyperparameters=judge, **scoring)

    run = run_in_memory(dag)

    words = {"preset": "is 'prime_math', but the hyperparameter preset_reward_function is 'gsm8k'. Remove one"}
    words |= {"path": "'data_path' comes from", "scorer": "no 'preset_reward_function'"}
    words |= {"benchmark": "no 'task'", "judge": "no 'judge_model_id'"}
    assert {name: str(run[name].error) for name in words if words[name] not in str(run[name].error)} == {}


def test_a_prompt_reaches_the_judge_unrendered_from_text_a_file_or_a_task(run_in_memory, service, shared, tmp_path):
    (file := tmp_path / "judge.jinja").write_bytes(PROMPT.replace("\n", "\r\n").encode("utf-16"))
    with DAG("judge", default_args=shared) as dag:
        written = task(lambda: PROMPT, task_id="write")()
        forms = {"text": PROMPT, "name": str(file), "path": file, "task": written}
        forms["s3"] = service.put("s3://prompts/judge", PROMPT)
        for form, prompt in forms.items():
            judge = RegisterEvaluatorOperator(
                task_id=form, name="judge", judge_prompt=prompt, dataset=service.datasets["RLAIF"]
            )
        RLAIFOperator(
            task_id="rlaif", model=service.model, training_dataset=service.datasets["RLAIF"], reward_prompt=judge.output
        )

    run = run_in_memory(dag).check()

    [arn] = {run[form].output for form in forms}
    assert service.read(reference_of(service, arn)).decode() == PROMPT
    assert service.jobs[0].request["ServerlessJobConfig"]["EvaluatorArn"] == arn
    assert len(service.calls_to("ImportHubContent")) == 1


def test_a_new_prompt_leaves_the_old_one_in_place(register, service):
    first, second = (register(judge_prompt=prompt) for prompt in (PROMPT, f"Be strict. {PROMPT}"))
    assert first != second
    assert service.read(reference_of(service, first)).decode() == PROMPT


def test_paths_start_from_the_dag_file_and_only_the_named_folder_is_packed(run_dag, service, tmp_path, monkeypatch):
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading/rules.py").write_text("def same(a, b):\n    return a == b\n")
    (tmp_path / "grading/.env").write_text("TOKEN=hunter2")
    (tmp_path / "keys.py").write_text("TOKEN = 'hunter2'")
    (tmp_path / "rows.jsonl").write_text('{"query": "2 + 2?", "response": "4"}\n')
    (tmp_path / "dag.py").write_text(
        dedent(f"""
        from airflow.sdk import DAG
        from airflow_agentrft import RegisterEvaluatorOperator
        from grading.rules import same

        with DAG("folder"):
            RegisterEvaluatorOperator(
                task_id="reward", name="sums", lambda_role={service.role_arn!r}, source_folder="grading",
                reward_function=lambda row, answer: same(answer, row["response"]), dataset="rows.jsonl",
            )
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)

    log = run_dag(tmp_path / "dag.py").check()["reward"].log

    assert "package holds: grading/rules.py, <lambda> and the values" in log
    assert "the ground truth scores 1, and a wrong answer scores 0" in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of reward_function, lambda_arn, judge_prompt. This task has none"),
        ({"reward_function": exact, "judge_prompt": PROMPT}, "has reward_function and judge_prompt"),
        ({"reward_function": exact, "name": "my_reward"}, "name must be up to 63"),
        ({"reward_function": exact, "lambda_role": None}, "needs lambda_role"),
        ({"reward_function": exact, "lambda_role": "arn:aws:iam::123456789012:role/none"}, "must exist and trust"),
        ({"reward_function": exact, "lambda_timeout": 901}, "lambda_timeout must be a whole number from 1 to 900"),
        ({"reward_function": exact, "dataset": "s3://local-sagemaker/none"}, "does not exist"),
        ({"reward_function": exact, "source_folder": "nowhere"}, "nowhere is not a folder"),
        ({"reward_function": exact, "requirements": "sympy"}, "must be a requirements file, or a list"),
        ({"reward_function": "rewards:exact"}, "must be a plain function"),
        ({"lambda_arn": "reward"}, "must be the ARN of a Lambda"),
        ({"lambda_arn": "arn:aws:lambda:us-west-2:123456789012:function:none"}, "There is no Lambda"),
        ({"judge_prompt": PROMPT, "s3_output_path": None}, "needs s3_output_path"),
        ({"judge_prompt": PROMPT, "requirements": ["sympy"]}, "no effect without reward_function"),
        ({"judge_prompt": "prompts/judge.jinja"}, "judge.jinja cannot be read"),
        ({"judge_prompt": "Score this.\n{{ response }"}, "Line 2 of judge_prompt is not valid Jinja"),
        ({"judge_prompt": "Score {{ response }} for {{ ds }}."}, "uses {{ ds }}, but the judge is given only"),
        ({"judge_prompt": "Score {response}."}, "never shows the judge the answer"),
        ({"judge_prompt": "Score {{ response.text }}."}, "cannot be rendered"),
        ({"judge_prompt": "Score {{ response | shout }}."}, "No filter named 'shout'"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(register, service, arguments, message):
    with pytest.raises(InvalidInputError) as caught:
        register(**arguments)
    assert message in str(caught.value)
    assert service.client("lambda").list_functions()["Functions"] == []
    assert set(writes(service)) <= {"CreateFunction"}
