"""Presets, reward functions and judges, as real jobs on the local service ask for them."""

import json
import math
from contextlib import closing

import pytest

from airflow_agentrft.agents.chat import ChatEndpoint
from airflow_agentrft.evaluators.package import HANDLER, RUNTIME, pack
from airflow_agentrft.evaluators.source import Source
from airflow_agentrft.local.model import SimulatedModelServer
from airflow_agentrft.local.rehearsal.evaluation import score_answers
from airflow_agentrft.local.rehearsal.rewards import Rewards, gsm8k, prime_math
from airflow_agentrft.local.rehearsal.rows import examples_of
from airflow_agentrft.local.service import JobContext, JobFailed, Outcome

ROW = {"prompt": [{"role": "user", "content": "2 + 2?"}], "reward_model": {"ground_truth": "4"}, "extra_info": {"a": 1}}
[EXAMPLE] = examples_of("RLVR", [ROW])
ANSWERS = [(EXAMPLE, "#### 4"), (EXAMPLE, "{{ 5 }}")]


@pytest.fixture
def job(local_sagemaker):
    def create(kind, evaluator=None):
        request = local_sagemaker.sample_request(kind, "job")
        if evaluator:
            request["HyperParameters"] = {}
            request["ServerlessJobConfig"]["EvaluatorArn"] = local_sagemaker.add_evaluator("ours", evaluator)
        local_sagemaker.script(Outcome(hold=True))
        local_sagemaker.client().create_training_job(**request)
        return JobContext(local_sagemaker.job("job"))

    return create


@pytest.fixture
def custom(job, local_sagemaker):
    arn = local_sagemaker.lambda_arn
    context = job("RLVR", arn)
    return lambda handler: Rewards({arn: handler}, None).verifiable(context)(ANSWERS)


@pytest.fixture
def judging():
    """Rewards whose judge is a script behind a real endpoint."""
    with SimulatedModelServer() as server, closing(ChatEndpoint(f"{server.url}/v1", "judge")) as endpoint:

        def rewards(script):
            server.models = {"judge": lambda chat: script(chat[-1]["content"])} if script else {}
            return Rewards({}, endpoint)

        yield rewards


@pytest.mark.parametrize(
    ("preset", "answer", "reference", "right"),
    [
        (gsm8k, "So it is\n#### 1,200.", "1200", True),
        (gsm8k, "#### 3 or rather #### 4", "2 + 2 = 4\n#### 4", True),
        (gsm8k, "4", "4", False),
        (gsm8k, "#### 44", "4", False),
        (gsm8k, "#### -4", "4", False),
        (prime_math, "2 + 2 = 4.0", "#### 4", True),
        (prime_math, r"\boxed{1/2}, in 3 steps", "0.5", True),
        (prime_math, r"\boxed{\frac{1}{x}}", r"So \boxed{\frac {1}{x}}", True),
        (prime_math, "10-6", "6", True),
        (prime_math, "1/0", "1", False),
        (prime_math, "", "", False),
    ],
)
def test_presets(preset, answer, reference, right):
    assert preset(answer, reference) is right


def test_a_preset_needs_a_reference(job):
    reward = Rewards({}, None).verifiable(job("RLVR"))
    assert reward(ANSWERS) == [1, 0]
    with pytest.raises(JobFailed, match="no reference answer"):
        reward([(EXAMPLE | {"reference": None}, "#### 4")])


def test_a_reward_function_sees_the_row_and_may_answer_in_any_order_and_either_form(custom):
    def scores(event, context):
        assert {(one["reference_answer"], one["extra_info"]["a"]) for one in event} == {("4", 1)}
        return [{"id": one["id"], "aggregate_reward_score": len(one["messages"][-1]["content"])} for one in event[::-1]]

    assert custom(scores) == [6, 7]
    assert custom(lambda *call: {"statusCode": 200, "body": json.dumps(scores(*call))}) == [6, 7]


def test_a_reward_function_that_gives_no_scores_fails_the_job(custom):
    one = {"id": "0", "aggregate_reward_score": 1}
    bad_scores = [[one, {"id": "1", "aggregate_reward_score": score}] for score in (math.nan, "1", None)]
    for reply in [None, [1, 0], [one], {"statusCode": 500, "body": "[]"}, "text", *bad_scores]:
        with pytest.raises(JobFailed, match="must return each sample's id"):
            custom(lambda event, context, reply=reply: reply)
    with pytest.raises(JobFailed, match="raised ZeroDivisionError"):
        custom(lambda event, context: 1 / 0)


def test_a_deployed_reward_runs_in_the_services_lambda(job, local_sagemaker, tmp_path):
    service, code = local_sagemaker, "def score(row, answer): return {'reward': row['ground_truth'] in answer, 'a': 3}"
    (tmp_path / "rewards.py").write_text(code)
    function = service.client("lambda").create_function(
        FunctionName="reward",
        Code={"ZipFile": pack(Source.named(f"{tmp_path}/rewards.py:score")).as_zip()},
        **{"Runtime": RUNTIME, "Handler": HANDLER, "Role": service.role_arn, "Timeout": 30, "Publish": True},
    )
    rewards, context = Rewards({}, None), job("RLVR", function["FunctionArn"])

    assert rewards.verifiable(context)(ANSWERS) == [1, 0]
    totals = score_answers(context, ANSWERS, rewards.scorer(context)(ANSWERS))
    assert totals.items() >= {"reward": 0.5, "a": 3, "byoc_failure_count": 0}.items()


def test_a_reward_function_that_is_not_at_hand_is_named(job, local_sagemaker):
    with pytest.raises(JobFailed, match=r"function:local-agent\. Put its handler in reward_functions"):
        Rewards({}, None).verifiable(job("RLVR", local_sagemaker.lambda_arn))


def test_a_judges_score_is_found_however_it_is_dressed(job, judging):
    context = job("RLAIF")
    for said in ['```json\n{"score": 0.25}\n```', "Fair.\n**Score:** .25", "<score>0.25</score>", " 0.25\n"]:
        assert judging(lambda question, said=said: said).judged(context)(ANSWERS) == [0.25, 0.25]
    with pytest.raises(JobFailed, match="must reply like"):
        judging(lambda question: "I like 2 of them.").judged(context)(ANSWERS)
    with pytest.raises(JobFailed, match=r"The judge failed\..*HTTP 404"):
        judging(None).judged(context)(ANSWERS)


def test_the_users_own_judge_prompt_is_used_and_answers_stay_text(job, judging, local_sagemaker):
    uri = local_sagemaker.put("s3://prompts/judge.jinja", "\ufeff{{ prompt }}|{{ ground_truth }}|{{ response }}")
    context = job("RLAIF", uri)
    scores = {"2 + 2?|4|#### 4": "1", "2 + 2?|4|{{ 5 }}": "0.5"}
    assert judging(scores.get).judged(context)(ANSWERS) == [1, 0.5]

    local_sagemaker.put(uri, "{{ answer }}")
    with pytest.raises(JobFailed, match=r"'answer' is undefined\. A rehearsal offers prompt"):
        judging(scores.get).judged(context)(ANSWERS)


@pytest.mark.parametrize("reference", ["4", 4, {"answer": "4"}])
def test_an_exact_match_reads_the_reference_as_a_reward_does(job, reference):
    [example] = examples_of("RLVR", [{"messages": ROW["prompt"], "reference_answer": reference}])
    assert score_answers(job("RLVR"), [(example, "4 "), (example, "5")], [{}, {}])["em"] == 0.5
