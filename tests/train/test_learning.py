"""Each technique, from an operator to weights that have moved the way its data or its reward points."""

import json
import math
from contextlib import closing
from statistics import fmean, stdev

import boto3
import pytest

from airflow_agentrft import (
    AgentEvaluationOperator,
    AgentRFTOperator,
    DPOOperator,
    MaxSteps,
    ModelEvaluationOperator,
    RLAIFOperator,
    RLVROperator,
)
from airflow_agentrft.agents.chat import ChatEndpoint
from airflow_agentrft.jobs.results.metrics import MlflowClient
from airflow_agentrft.local.model import SimulatedModelServer
from airflow_agentrft.local.rehearsal.backend import RehearsalBackend
from airflow_agentrft.local.sandbox import Boxes
from tests.train.processes import workers
from tests.train.weights import distance

pytestmark = [pytest.mark.train, pytest.mark.timeout(3600)]

# The SFT and DPO data add to 2, 3, 4 or 5.
UNSEEN_SUMS = [(f"What is {a} + {b}?", f"#### {a + b}") for a in (6, 7, 8, 9) for b in (1, 2, 3, 4)]
# The first move of each task that earns the most. Training has the same few openings.
LOOK_FIRST = list(
    {
        task.wanted: (task.start(), f"find {task.wanted}")
        for task in (Boxes(name, {}) for name in Boxes.task_ids("val"))
    }.values()
)


def asked(text):
    return [{"role": "user", "content": text}]


def curve(service, task, name):
    """A metric as MLflow holds it."""
    run_id = service.job(task.xcom["job_arn"]).mlflow_run.id
    points = MlflowClient(boto3.Session(), service.mlflow_app_arn).history(run_id, [name])[name]
    return [point.value for point in points]


def answers_of(service, task):
    folder = f"{service.output_path}/{task.xcom['job']['name']}/"
    [uri] = [uri for uri in service.storage.under(folder) if uri.endswith("inference_output.jsonl")]
    return [json.loads(line)["inference"] for line in service.read(uri).splitlines()]


@pytest.fixture
def openings(service):
    """The sandbox's first turn as a single-turn dataset."""
    tasks = [Boxes(name, {}) for name in Boxes.task_ids("train")] * 3
    rows = [{"prompt": task.start(), "reward_model": {"ground_truth": f"find {task.wanted}"}} for task in tasks]
    return service.put(f"s3://{service.bucket}/openings.jsonl", rows)


@pytest.fixture
def judge():
    """An OpenAI-compatible endpoint with a script behind it, which wants a box opened at once."""
    with SimulatedModelServer() as server:
        server.models = {"judge": lambda chat: json.dumps({"score": int("<response>open" in chat[-1]["content"])})}
        with closing(ChatEndpoint(f"{server.url}/v1", "judge")) as endpoint:
            yield endpoint


def test_sft_beats_the_base_model_on_unseen_rows_and_its_arn_leads_to_the_adapter(
    service, dag, run_dag, sft, weights, report
):
    rows = [{"query": question, "response": answer} for question, answer in UNSEEN_SUMS]
    dataset = service.put(f"s3://{service.bucket}/unseen.jsonl", rows)
    with dag() as scoring:
        for name, model in (("base", service.model), ("tuned", sft.output)):
            ModelEvaluationOperator(task_id=name, model=model, dataset=dataset, evaluator="prime_math")
    run = run_dag(scoring).check()
    base, tuned, losses = run["base"].output, run["tuned"].output, curve(service, sft, "total_loss")
    report(f"| SFT | Loss, first and last of {len(losses)} steps | {losses[0]:.2f} | {losses[-1]:.2f} |")
    formed = [fmean(said.startswith("#### ") for said in answers_of(service, run[name])) for name in ("base", "tuned")]
    report(f"| SFT | 16 unseen sums, right and in the taught form | {base['em']:.2f} | {tuned['em']:.2f} |")
    report(f"| SFT | The same, right in any form | {base['reward']:.2f} | {tuned['reward']:.2f} |")

    assert tuned["em"] > base["em"]
    assert formed[1] > formed[0] + 0.75
    assert losses[-1] < losses[0] / 2
    job = service.job(sft.xcom["job_arn"])
    assert (len(losses), job.current_step, job.total_steps) == (24, 24, 24)
    # Loaded by plain peft, the adapter says what it said in the evaluation job, which samples in batches.
    chats = [asked(question) for question, _ in UNSEEN_SUMS[::5]]
    assert weights.answers(sft.output, chats) == answers_of(service, run["tuned"])[::5]


def test_dpo_starts_from_the_sft_adapter_and_widens_the_margin(service, dag, run_dag, sft, weights, report):
    unseen = UNSEEN_SUMS[::4]
    rows = [{"prompt": question, "chosen": answer, "rejected": "I cannot say."} for question, answer in unseen]
    with dag() as training:
        DPOOperator(
            task_id="dpo",
            model=sft.output,
            training_dataset=service.datasets["DPO"],
            validation_dataset=service.put(f"s3://{service.bucket}/unseen-pairs.jsonl", rows),
            hyperparameters={"max_epochs": 1, "learning_rate": 2e-5, "adam_beta": 0.1, "seed": 7},
        )
    dpo = run_dag(training).check()["dpo"]

    def margin(arn):
        chosen, rejected = (
            weights.log_probabilities(arn, [(asked(row["prompt"]), row[side]) for row in rows])
            for side in ("chosen", "rejected")
        )
        return fmean(chosen) - fmean(rejected)

    before, after = margin(sft.output), margin(dpo.output)
    moved = distance(weights.folder(sft.output), weights.folder(dpo.output))
    report(f"| DPO | Log-odds of chosen over rejected, 4 unseen pairs | {before:.1f} | {after:.1f} |")
    assert after > before + 1
    # A new adapter would be about 1 away.
    assert 0 < moved < 0.5
    # Its reference is the SFT model too, not the base model: the first step sees no margin.
    assert curve(service, dpo, "total_loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert curve(service, dpo, "eval_rewards/margins") == [pytest.approx(0.1 * (after - before), rel=0.2)]


def test_agent_rft_moves_the_model_toward_what_the_agent_rewards(service, dag, run_dag, sft, weights, report):
    data = f"s3://{service.bucket}/data"
    with dag() as training:
        rft = AgentRFTOperator(
            task_id="rft",
            model=sft.output,
            training_dataset=f"{data}/agent.jsonl",
            hyperparameters={"global_batch_size": 32, "group_size": 8, "max_epochs": 4, "learning_rate": 3e-5},
        )
        for name, model in (("before", sft.output), ("after", rft.output)):
            AgentEvaluationOperator(
                task_id=name,
                model=model,
                dataset=f"{data}/agent-eval.jsonl",
                hyperparameters={"temperature": 1, "eval_group_size": 2},
            )
    run = run_dag(training).check()
    before, after = (run[name].output["eval/reward/mean"] for name in ("before", "after"))
    looked, looks = (weights.chance(arn, LOOK_FIRST) for arn in (sft.output, run["rft"].output))
    rewards = curve(service, run["rft"], "rollout/reward/mean")
    report(f"| AgentRFT | Chance of the best first move, after {len(rewards)} steps | {looked:.2f} | {looks:.2f} |")
    report(f"| AgentRFT | Mean reward of 32 episodes on held-out tasks | {before:.2f} | {after:.2f} |")

    assert len(rewards) == 8
    # At least half of the way from where it began to perfect play.
    assert 1 - looks < (1 - looked) / 2
    assert 1 - after < (1 - before) / 2


def test_agent_rft_on_the_base_model_is_stopped_with_its_checkpoint(service, dag, run_dag, weights, report):
    with dag() as training:
        AgentRFTOperator(
            task_id="rft",
            model=service.model,
            training_dataset=f"s3://{service.bucket}/data/agent.jsonl",
            hyperparameters={"global_batch_size": 32, "max_epochs": 8},
            stop_when=MaxSteps(1),
        )
    rft = run_dag(training).check()["rft"]
    job = service.job(rft.xcom["job_arn"])
    report(f"AgentRFT from the base model: mean reward {curve(service, rft, 'rollout/reward/mean')[0]:.2f} at step 1")

    assert (job.status, job.total_steps, workers()) == ("Stopped", 16, [])
    assert 1 <= job.current_step < 16
    assert 0 < weights.chance(rft.output, LOOK_FIRST[:1]) < 1


def test_rlvr_follows_a_reward_function(service, dag, run_dag, sft, weights, openings, report):
    def handler(event, context):
        scores = [
            {"id": one["id"], "aggregate_reward_score": one["messages"][-1]["content"] == one["reference_answer"]}
            for one in event
        ]
        return {"statusCode": 200, "body": json.dumps(scores)}

    with dag() as training:
        RLVROperator(
            task_id="rlvr",
            model=sft.output,
            training_dataset=openings,
            custom_reward_function=service.add_evaluator("look-first", service.lambda_arn),
            hyperparameters={"max_epochs": 3, "learning_rate": 3e-5},
        )
    with RehearsalBackend(reward_functions={service.lambda_arn: handler}).serving(service):
        rlvr = run_dag(training).check()["rlvr"]
    before, after = (weights.chance(arn, LOOK_FIRST) for arn in (sft.output, rlvr.output))
    report(f"| RLVR | Chance of that move, when a function rewards it for 3 steps | {before:.2f} | {after:.2f} |")

    assert 1 - after < (1 - before) * 0.75
    assert len(curve(service, rlvr, "critic/rewards/mean")) == 3


def test_rlaif_follows_a_judge_that_wants_the_opposite(service, dag, run_dag, sft, weights, openings, judge, report):
    rows = [{"query": chat[1]["content"], "system": chat[0]["content"], "response": best} for chat, best in LOOK_FIRST]
    with dag() as training:
        rlaif = RLAIFOperator(
            task_id="rlaif",
            model=sft.output,
            training_dataset=openings,
            reward_model_id="openai.gpt-oss-120b-1:0",
            hyperparameters={"max_epochs": 3, "learning_rate": 3e-5},
        )
        ModelEvaluationOperator(
            task_id="judged",
            model=rlaif.output,
            dataset=service.put(f"s3://{service.bucket}/to-judge.jsonl", rows),
            evaluator_model="openai.gpt-oss-120b-1:0",
            builtin_metrics=["Helpfulness"],
        )
    with RehearsalBackend(judge=judge).serving(service):
        run = run_dag(training).check()
    before, after = (weights.chance(arn, LOOK_FIRST) for arn in (sft.output, run["rlaif"].output))
    report(f"| RLAIF | Chance of that move, when a judge wants another for 3 steps | {before:.2f} | {after:.2f} |")

    assert after < before - 0.1
    answers = weights.answers(run["rlaif"].output, [chat for chat, _ in LOOK_FIRST])
    verdicts = [float(answer.startswith("open")) for answer in answers]
    error = pytest.approx(stdev(verdicts) / math.sqrt(len(verdicts)))
    assert run["judged"].output == {"Helpfulness": fmean(verdicts), "Helpfulness_stderr": error}
