"""The estimate before a job, and the cautious reading while it runs."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from airflow_agentrft import CustomizationHook
from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.datasets.rules.measures import most_tokens
from airflow_agentrft.errors import CostCapError, InvalidInputError
from airflow_agentrft.jobs.cost.caps import read_cap
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.estimates import estimate
from airflow_agentrft.jobs.cost.prices import Price
from airflow_agentrft.jobs.cost.run_budget import CREATE_SECONDS, KEY_PREFIX, Others, RunBudget
from airflow_agentrft.jobs.cost.unchecked_data import measure
from airflow_agentrft.jobs.job import Job, TrainingProgress, Transition
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.stopping import Point

NOW = datetime.now(UTC)
#: The recorded AgentRFT job, which had 64 prompts and cost $2.83.
AGENT_PRICE = Price(
    "", {"million_prefill_tokens": 0.12, "million_sample_tokens": 0.3, "million_train_tokens": 0.36}, ""
)
SETTINGS = {"global_batch_size": "32", "group_size": "4", "max_epochs": "10", "max_steps": "10"}
AGENT = Job("j", "AgentRFT", "", "InProgress", technique="AgentRFT", hyperparameters=SETTINGS)
STEP_TOKENS = (534113, 571359, 575191, 548452, 544954, 533159, 556316, 600379, 593296, 542394)
LOGGED = [Point(step, tokens) for step, tokens in enumerate(STEP_TOKENS, 1)]
BILLED = {"prefill": 4833702, "sample": 778911, "train": 5599613}
CHARGE = Charge("j", "AgentRFT", "", price=AGENT_PRICE, estimate=estimate(AGENT, Workload(rows=64), AGENT_PRICE))
BOTH = Others(["a", "b"])


def training(technique, **settings):
    return Job("j", "TrainingJob", "", "InProgress", technique=technique, hyperparameters=settings)


def test_the_estimates_hold_the_recorded_jobs():
    assert CHARGE.estimate.low < 2.83 < CHARGE.estimate.high
    assert CHARGE.estimate.typical == pytest.approx(2.83, abs=0.005)
    rlvr = training("RLVR", global_batch_size="64", max_epochs="2")
    seconds = estimate(rlvr, Workload(rows=256), Price("", {"hour": 3600}, ""))
    assert seconds.low < 461 < seconds.high
    assert seconds.typical == pytest.approx(461, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "workload", "tokens"),
    [
        ({"max_epochs": "2"}, Workload(100, 20_000, 30_000), (20_000, 80_000)),
        ({"max_epochs": "2"}, Workload(100, 20_000), (20_000, 180_000)),  # A token for each byte.
        # Half an epoch may hold all the long rows.
        ({"max_epochs": "2", "max_steps": "5"}, Workload(100, 20_000, 30_000), (5000, 40_000)),
        ({"max_epochs": "2", "max_steps": "5"}, Workload(100, 20_000, 30_000, 400), (5000, 25_000)),
        ({"max_epochs": "2", "train_val_split_ratio": "0.5"}, Workload(100, 20_000, 30_000), (10_000, 80_000)),
        ({"max_epochs": "1", "dataset_max_len": "50"}, Workload(100, 20_000), (5000, 5000)),
        ({"max_steps": "5", "dataset_max_len": "50"}, Workload(), (50, 2500)),
        ({"max_epochs": "2"}, Workload(), (0, None)),
        ({"max_epochs": "many", "max_steps": "nan"}, Workload(100, 20_000), (1000, None)),
    ],
)
def test_an_sft_estimate_follows_the_data_the_epochs_and_the_steps(settings, workload, tokens):
    found = estimate(
        training("SFT", global_batch_size="10", **settings), workload, Price("", {"million_tokens": 1e6}, "")
    )
    assert (found.low, found.high) == tokens


@pytest.mark.parametrize(
    ("billed", "logged", "usd"),
    [
        pytest.param(BILLED, LOGGED, 2.83, id="billed"),
        pytest.param({name: count // 2 for name, count in BILLED.items()}, LOGGED, 3.26, id="the bill lags"),
        pytest.param({}, LOGGED, 3.70, id="logged"),
        pytest.param({}, LOGGED[:3], 3.39, id="the log lags"),
        pytest.param({}, [], 25.47, id="neither"),
    ],
)
def test_no_reading_of_the_recorded_job_is_below_its_bill(billed, logged, usd):
    job = replace(AGENT, billed_token_counts=billed, progress=TrainingProgress(10))
    assert CHARGE.used(job, NOW, logged) == pytest.approx(usd, abs=0.01)


def test_a_resumed_job_does_not_pay_again_for_its_checkpoints_steps():
    assert replace(CHARGE, steps_before=9).used(replace(AGENT, progress=TrainingProgress(10)), NOW) == 0


def test_a_completed_job_with_no_amounts_counts_at_its_high_estimate():
    assert CHARGE.used(replace(AGENT, status="Completed"), NOW) == CHARGE.estimate.high


@pytest.mark.parametrize(("given", "usd"), [(5, 5), (" 12.5 ", 12.5), ("$20", 20), ("None", None), ("", None)])
def test_a_cap_is_read_as_a_template_renders_it(given, usd):
    assert read_cap("max_cost", given) == usd


@pytest.mark.parametrize("given", [0, -1, True, "nan", float("inf"), "1,000", "ten", [5]])
def test_a_cap_that_is_no_amount_is_refused(given):
    with pytest.raises(InvalidInputError, match="max_cost must be"):
        read_cap("max_cost", given)


class Variables(dict):
    def keys(self, prefix):
        return [key for key in self if key.startswith(prefix)]

    def set(self, key, value, description):
        self[key] = value

    delete = dict.pop


def budget(variables, task_id, states, job=None, run_id="run", iteration=0):
    task = TaskInstanceId("dag", run_id, task_id, iteration=iteration)
    return RunBudget(variables, task, lambda _: states, lambda charge: (charge, job))


@pytest.mark.parametrize(("state", "left"), [("up_for_retry", 40), (None, 40), ("failed", 100)])
def test_a_claim_with_no_job_holds_only_while_its_task_may_still_create_one(state, left):
    variables, states = Variables(), {("a", -1): state}
    budget(variables, "a", states).enter(replace(CHARGE, allowance=60))
    assert budget(variables, "b", states).claim(CHARGE, 100, Others()).allowance == left


def test_a_running_job_gets_what_a_trial_left_before_that_trials_task_has_ended():
    variables, states = Variables(), {("a", -1): "scheduled", ("b", -1): "deferred"}
    budget(variables, "a", states).enter(replace(CHARGE, allowance=50, settled=10))
    mine = budget(variables, "b", states)

    assert (
        mine.claim(CHARGE, 100, Others(["a", "b"])).allowance == 45
    )  # A new job leaves room for a second try of the other.
    assert mine.claim(CHARGE, 100, BOTH, running=True).allowance == 90
    assert mine.claim(CHARGE, 20, BOTH, running=True).allowance == 90


def test_an_iteration_does_not_overwrite_what_an_earlier_one_spent():
    variables = Variables()
    for iteration in (1, 2):
        budget(variables, "a", {}, iteration=iteration).enter(replace(CHARGE, settled=30))
    assert budget(variables, "a", {}, iteration=3).claim(CHARGE, 100, Others(["a"])).allowance == 40


@pytest.mark.parametrize(("latest", "age", "left"), [("success", 0, 40), ("running", CREATE_SECONDS + 1, 100)])
def test_an_iterations_claim_with_no_job_does_not_follow_the_latest_iterations_state(monkeypatch, latest, age, left):
    """The first iteration was cleared after the loop had ended, or it was marked before it could create its job."""
    variables, states = Variables(), {("a", -1): latest}
    budget(variables, "a", states, iteration=1).enter(replace(CHARGE, allowance=60))
    later = time.time() + age
    monkeypatch.setattr(time, "time", lambda: later)
    assert budget(variables, "b", states).claim(CHARGE, 100, Others()).allowance == left


def test_a_running_job_leaves_a_share_for_a_parallel_task_that_ran_only_in_earlier_iterations():
    variables, states = Variables(), {("a", -1): "scheduled", ("b", -1): "deferred"}
    budget(variables, "a", states, iteration=1).enter(replace(CHARGE, settled=10))
    assert budget(variables, "b", states, iteration=2).claim(CHARGE, 100, BOTH, running=True).allowance == 45


def test_a_job_of_unknown_cost_leaves_no_room_to_guess():
    variables = Variables()
    budget(variables, "a", {}).enter(replace(CHARGE, price="No price."))
    with pytest.raises(CostCapError, match="unknown cost"):
        budget(variables, "b", {}, AGENT).claim(CHARGE, 100, Others())


def test_old_entries_are_deleted_and_nothing_else():
    variables = Variables({"agentrft_role_arn": "", f"{KEY_PREFIX}2027": "", f"{KEY_PREFIX}for_q4_1": ""})
    kept = set(variables)
    budget(variables, "a", {}, run_id="old").enter(replace(CHARGE, named_on="20200101"))
    budget(variables, "a", {}).enter(CHARGE)

    budget(variables, "a", {}).delete_old_entries()

    assert [key[-8:] for key in variables if key not in kept] == [CHARGE.named_on]
    assert kept <= set(variables)


@pytest.mark.parametrize(
    ("needs", "later", "share"),
    [({}, 0, 200 / 3), ({"a": 5}, 0, 97.5), ({"a": 5, "b": 90}, 0, 105), ({"a": 5, "b": 150}, 15, 90)],
)
def test_a_share_grows_by_what_the_others_cannot_use(needs, later, share):
    assert Others(["a", "b"], needs, later).share(200, ["a", "b"]) == pytest.approx(share)


def test_a_claim_reads_no_variable_of_a_job_that_has_ended_or_is_watched():
    class Unread(Variables):
        def get(self, key):
            raise AssertionError(key)

    variables, states = Unread(), {("sft", index): "deferred" for index in range(500)}
    for index in range(500):
        its = replace(budget(variables, "sft", states), task=TaskInstanceId("dag", "run", "sft", index))
        its.enter(replace(CHARGE, allowance=0.1, settled=0.05 if index % 2 else None))

    assert budget(variables, "b", states).claim(CHARGE, 100, Others(["sft"])).allowance == pytest.approx(62.5 / 251)


def test_a_job_without_a_cap_counts_at_its_bound_and_is_read_only_if_that_would_block_another():
    variables, asked, states = Variables(), [], {("rl", -1): "deferred", ("agent", -1): "deferred"}
    hourly = Charge("rl", "TrainingJob", "", price=Price("", {"hour": 80}, ""), admitted_at=time.time() - 1800)
    budget(variables, "rl", states).enter(hourly)
    budget(variables, "agent", states).enter(replace(CHARGE, admitted_at=time.time()))

    def look_up(charge):
        asked.append(charge.name)
        return charge, AGENT

    mine = replace(budget(variables, "b", states), look_up=look_up)
    free = 100 - 40 - CHARGE.most

    assert (mine.claim(CHARGE, 100, Others(), at_least=1).allowance, asked) == (pytest.approx(free, abs=0.5), [])
    assert (mine.claim(CHARGE, 100, Others(), at_least=50).allowance, set(asked)) == (100, {"rl", "j"})


def test_a_job_that_its_task_left_is_looked_up_once():
    variables, asked = Variables(), []
    budget(variables, "a", {}).enter(replace(CHARGE, allowance=60))

    def look_up(charge):
        asked.append(charge.name)
        return replace(charge, settled=10), replace(AGENT, status="Stopped")

    assert replace(budget(variables, "b", {}), look_up=look_up).claim(CHARGE, 100, Others()).allowance == 90
    assert (asked, len(variables)) == (["j"], 2)


@pytest.mark.parametrize("status", ["Completed", "Failed", "Stopped"])
def test_a_job_that_ran_and_reports_nothing_counts_at_its_high_estimate(status):
    price, job = Price("", {"million_tokens": 2}, ""), training("SFT", global_batch_size="10", max_epochs="1")
    charge = Charge("j", "TrainingJob", "", price=price, estimate=estimate(job, Workload(100, 20_000), price))
    ended = replace(job, status=status, billed_tokens=0, transitions=(Transition("Training"),))

    assert charge.used(ended, NOW) == charge.estimate.high > 0


def test_sft_at_an_hourly_price_counts_for_its_time_although_aws_bills_it_zero_seconds():
    charge = Charge("j", "TrainingJob", "", price=Price("", {"hour": 10}, ""))
    ran = (Transition("Training", NOW - timedelta(hours=2)),)
    job = replace(training("SFT"), status="Completed", billed_seconds=0, transitions=ran, ended_at=NOW)

    ended = charge.updated(job, None)

    assert (ended.cost.usd, ended.settled) == (None, 20)


@pytest.mark.parametrize(
    ("settings", "workload", "tokens"),
    [
        ({"max_new_tokens": "100"}, Workload(10, 2000, 3000), 10 * (400 + 100)),
        ({"max_new_tokens": "8192", "max_model_len": "1000"}, Workload(10, 2000), 10 * 1000),
        ({"task": "gpqa", "max_new_tokens": "500"}, Workload(), 546 * 1500),
        ({"task": "bbh", "subtask": "snarks,navigate", "max_new_tokens": "500"}, Workload(), 500 * 1500),
        ({"task": "gen_qa"}, Workload(), None),
    ],
)
def test_an_evaluation_is_bounded_by_its_rows_and_token_limits(settings, workload, tokens):
    assert estimate(training("Evaluation", **settings), workload, Price("", {"million_tokens": 1e6}, "")).high == tokens


@pytest.mark.parametrize(
    ("question", "fields"),
    [
        ([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "s3://b/a.png"}}], {}),
        ("What?", {"images": ["s3://b/a.png"]}),
    ],
)
def test_a_row_with_a_picture_counts_as_a_whole_sequence(service, question, fields):
    def chat(content):
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A cat"}]}

    rows = [chat(question) | fields, *(chat(f"Question {n}?") for n in range(9))]
    service.put(uri := f"s3://{service.bucket}/cats.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    aws, price = CustomizationHook(aws_conn_id=None).aws, Price("", {"million_tokens": 1e6}, "")
    sft = {"global_batch_size": "10", "max_epochs": "1"}

    for workload in Workload().take_size(check_dataset(uri, "SFT", s3=aws.client("s3"))), measure(aws, uri):
        assert 8000 < estimate(training("SFT", **sft, dataset_max_len="8000"), workload, price).high < 11_000
        score = training("Evaluation", max_new_tokens="10", max_model_len="8000")
        assert 8000 < estimate(score, workload, price).high < 11_000
        assert estimate(training("SFT", **sft), workload, price).high is None


def test_a_whole_benchmark_costs_at_least_its_questions():
    mmlu = estimate(training("Evaluation", task="mmlu"), Workload(), Price("", {"million_tokens": 1e6}, ""))
    assert (mmlu.low, "max_new_tokens" in str(mmlu), mmlu.less_work) == (14_042 * 50, True, "name fewer subtasks")


def test_a_judges_first_job_is_not_told_to_shorten_answers_since_it_takes_no_settings():
    job = training("Evaluation", task="inference_only")
    found = estimate(job, Workload(10, 2000), Price("", {"million_tokens": 1e6}, ""))
    assert (found.answer_tokens_within(50_000), "max_new_tokens" in str(found)) == (None, False)


#: Each text's count is the higher of GPT-2's and SmolLM2's.
@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("3 1415926535 8979323846", 23),
        ("龘靐齉爨麤鱻", 17),
        ("🧮🪐🫠🦩", 12),
        ("ሰላም ለዓለም", 21),
        ("q83vEjRWeJCrze8SNFZ4kA==", 19),
        ("zxqjvkwzqxjkvw", 12),
        ("gur dhvpx oebja sbk", 11),
        ("a,b,c,d,e", 9),
    ],
)
def test_the_bound_on_tokens_holds_for_text_that_tokenizes_badly(text, tokens):
    assert tokens <= most_tokens(text.encode()) <= len(text.encode())


def test_the_bound_on_tokens_is_well_below_the_bytes_of_prose():
    prose = b"Please tell me where the parcel is, and when it will arrive at the office."
    assert most_tokens(prose) < 0.7 * len(prose)
