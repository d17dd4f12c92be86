import os
import runpy
import signal
import sys
from pathlib import Path
from types import ModuleType

import pytest
from airflow.sdk import DAG, task_group
from airflow.sdk.log import mask_secret
from gepa.core.adapter import EvaluationBatch

from airflow_agentrft import (
    GEPAOperator,
    MaxCandidates,
    MaxMetricCalls,
    MaxSteps,
    MaxTokens,
    NoImprovement,
    ScoreThreshold,
    StopFile,
    Timeout,
)
from airflow_agentrft.agents.errors import TooManyBrokenEpisodesError
from airflow_agentrft.agents.search.problem import digest
from airflow_agentrft.agents.search.run import ReflectionFailedError, SearchInterruptedError
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.model import HINTS
from airflow_agentrft.runtime.compat import HAS_LOOPS

BEST = "best_score_on_valset"
IN_SANDBOX = {
    "env_type": "boxes",
    "model_name": "player",
    "reflection_model": "reflector",
    "prompts": {"system": "Play."},
    "max_tasks": 6,
    "stop_when": ScoreThreshold(BEST, 1) | MaxSteps(20),
}


class Stars:
    """Scores a prompt by its stars, up to four, and logs what it was asked. Reflection adds one."""

    def __init__(self, on_call=lambda number: None):
        self.asked, self.on_call = [], on_call

    def evaluate(self, batch, candidate, capture_traces=False):
        self.asked.append((candidate["text"], len(batch)))
        self.on_call(len(self.asked))
        return EvaluationBatch(batch, [min(candidate["text"].count("*"), 4) / 5] * len(batch), batch)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {"text": [{"Feedback": "More stars."}]}


def add_a_star(asked):
    return f"```\n{asked.split('```')[1].strip()}*\n```"


def search(adapter, **arguments):
    defaults = {"prompts": {"text": "go"}, "trainset": [1, 2, 3, 4, 5], "reflection_model": add_a_star}
    with DAG("search") as dag:
        GEPAOperator(task_id="search", adapter=lambda: adapter, **{"stop_when": MaxSteps(4), **defaults, **arguments})
    return dag


def in_sandbox(**arguments):
    with DAG("search") as dag:
        GEPAOperator(task_id="search", **IN_SANDBOX | arguments)
    return dag


def test_finds_the_prompt_on_sandbox_episodes_despite_a_broken_one(run_dag, connections, sandbox):
    sandbox.fail("/step", "drop")
    found = run_dag(in_sandbox(), connections=connections).check()["search"].output
    assert found["prompts"] == {"system": " ".join(["Play.", *HINTS])}
    assert found["starting_score"] < found["score"] == 1
    assert f"{BEST} reached 1" in found["stop_reason"]
    assert sandbox.instances == {}


def test_an_outage_is_not_scored_as_a_bad_prompt(run_dag, connections, sandbox):
    sandbox.always["/step"] = (500, {})
    assert isinstance(run_dag(in_sandbox(), connections=connections)["search"].error, TooManyBrokenEpisodesError)


@pytest.mark.parametrize(
    ("condition", "iterations", "reason"),
    [
        (MaxSteps(2), 2, "2 steps"),
        (MaxCandidates(4), 3, "4 candidates"),
        (MaxMetricCalls(17), 2, "17 metric calls was reached (27 so far)"),
        (ScoreThreshold(BEST, 0.6) | MaxSteps(9), 3, "reached 0.6 at step 3"),
        (NoImprovement(BEST, patience=2), 6, "not improved on 0.8 (step 4)"),
        (Timeout(1e-6) & MaxSteps(1), 1, "time limit"),
        (StopFile(__file__), 0, "stop file"),
    ],
    ids=repr,
)
def test_says_which_condition_stopped_it(run_in_memory, condition, iterations, reason):
    found = run_in_memory(search(Stars(), stop_when=condition)).check()["search"].output
    assert reason in found["stop_reason"]
    assert (found["iterations"], found["prompts"]) == (iterations, {"text": "go" + "*" * min(iterations, 4)})


def test_a_secret_in_an_adapters_error_is_neither_saved_nor_reflected_on(run_in_memory, tmp_path):
    class Failing(Stars):
        def evaluate(self, batch, candidate, capture_traces=False):
            result = super().evaluate(batch, candidate)
            result.outputs = ["A plain answer", *[{"error": OSError("401 for k3y'of-judge")}] * (len(batch) - 1)]
            return result

        def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
            return {"text": [{"Feedback": str(eval_batch.outputs[-1]["error"])}]}

    def quoting(asked):
        return f"```\n{asked.split('```')[1].strip()}* {asked.split('401 for ')[-1].split()[0]}\n```"

    mask_secret("k3y'of-judge")
    options = {"track_best_outputs": True, "cache_evaluation": True}
    dag = search(Failing(), state_uri=str(tmp_path / "state"), reflection_model=quoting, gepa_options=options)
    assert run_in_memory(dag).check()["search"].output["prompts"] == {"text": "go* ***"}
    saved = (tmp_path / "state").read_bytes()
    assert (b"A plain answer" in saved, b"of-judge" in saved) == (True, False)


def test_sigterm_stops_at_a_saved_state_and_the_retry_pays_for_nothing_twice(run_in_memory, local_sagemaker):
    undisturbed, killed = Stars(), Stars(lambda number: number == 7 and os.kill(os.getpid(), signal.SIGTERM))
    expected = run_in_memory(search(undisturbed)).check()["search"].output
    run = run_in_memory(search(killed, state_uri=f"s3://{local_sagemaker.bucket}/search.state", retries=1)).check()
    assert [type(error) for error in run["search"].errors] == [SearchInterruptedError]
    assert run["search"].output == expected
    assert killed.asked == undisturbed.asked


def test_a_crash_repeats_only_its_own_iteration(run_in_memory, tmp_path):
    crashing = Stars(lambda number: 1 / (number - 6))
    run = run_in_memory(search(crashing, state_uri=f"{tmp_path}/state", retries=1)).check()
    assert (run["search"].output["score"], run["search"].output["metric_calls"]) == (0.8, 49)
    assert crashing.asked[4:8] == [("go*", 3), ("go**", 3)] * 2


def test_changed_inputs_and_other_runs_start_again(run_dag, tmp_path):
    adapter = Stars(lambda number: 1 / (number - 6))
    dag = search(adapter, prompts={"text": "try {{ ti.try_number }}"}, state_uri=f"{tmp_path}/state", retries=1)
    assert run_dag(dag).check()["search"].output["prompts"] == {"text": "try 2****"}
    adapter = Stars()
    dag = search(adapter, state_uri=f"{tmp_path}/state")
    run_dag(dag).check().clear("search").check()
    assert adapter.asked.count(("go", 5)) == 1
    run_dag(dag).check()
    assert adapter.asked.count(("go", 5)) == 2


def test_an_edit_to_the_adapters_class_starts_the_search_again(run_in_memory, tmp_path, monkeypatch):
    def version(name, body):
        (path := tmp_path / f"{name}.py").write_text(f"class Mine(Stars):\n    {body}\n")
        module = ModuleType(name)
        vars(module).update(runpy.run_path(str(path), {"Stars": Stars}, name))
        monkeypatch.setitem(sys.modules, name, module)
        return module.Mine

    def first_call_of_the_retry(before, after):
        adapters = [before(lambda number: 1 / (number - 6)), after()]
        tries = iter(adapters)
        arguments = {"prompts": {"text": "go"}, "trainset": [1, 2, 3, 4, 5], "reflection_model": add_a_star}
        arguments |= {"stop_when": MaxSteps(2), "state_uri": f"{tmp_path}/{after.__module__}", "retries": 1}
        with DAG("search") as dag:
            GEPAOperator(task_id="search", adapter=lambda: next(tries), **arguments)
        run_in_memory(dag).check()
        return adapters[1].asked[0]

    first, moved, edited = version("first", "pass"), version("moved", "pass"), version("edited", "strict = True")
    assert first_call_of_the_retry(first, moved) == ("go*", 3)
    assert first_call_of_the_retry(first, edited) == ("go", 5)


@pytest.mark.parametrize("options", [None, {"perfect_score": 10}, {"skip_perfect_score": False}])
def test_scores_above_1_need_a_perfect_score(run_in_memory, options):
    class OutOfTen(Stars):
        def evaluate(self, batch, candidate, capture_traces=False):
            return EvaluationBatch(batch, [2 + 5 * score for score in super().evaluate(batch, candidate).scores], batch)

    adapter = OutOfTen()
    task = run_in_memory(search(adapter, gepa_options=options, retries=1))["search"]
    if options:
        assert task.output["prompts"] == {"text": "go****"}
    else:
        assert ("set perfect_score" in str(task.error), adapter.asked) == (True, [("go", 5)])


def test_the_fingerprint_holds_no_address_and_sees_each_value():
    class Row:
        def __init__(self, text):
            self.text = text

    first, second = Row("a"), Row("a")
    assert digest([first, lambda: 1, {1, "x"}]) == digest([second, lambda: 1, {"x", 1}])
    assert len({digest(value) for value in (Row("a"), Row("b"), 1, "1", Path("a"), Path("b"))}) == 6


def test_a_file_that_is_not_ours_is_not_overwritten(run_in_memory, tmp_path):
    (tmp_path / "data").write_text('{"prompt": "precious"}\n')
    assert isinstance(run_in_memory(search(Stars(), state_uri=f"{tmp_path}/data"))["search"].error, InvalidInputError)
    assert "precious" in (tmp_path / "data").read_text()


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize(("reflect", "reason"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: "", "was empty")])
def test_fails_on_every_try_if_reflection_never_succeeds(run_in_memory, tmp_path, reflect, reason, steps):
    adapter = Stars()
    dag = search(adapter, reflection_model=reflect, stop_when=MaxSteps(steps), state_uri=f"{tmp_path}/s", retries=1)
    errors = run_in_memory(dag)["search"].errors
    assert [type(error) for error in errors] == [ReflectionFailedError] * 2
    assert reason in str(errors[0])
    assert len(adapter.asked) == 2 * (1 + min(steps, 3))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"stop_when": MaxTokens(5)}, "cannot apply to a prompt search"),
        ({"stop_when": ScoreThreshold("val/reward/mean", 1)}, BEST),
        ({"prompts": "go"}, "prompts must be a dict"),
        ({"trainset": []}, "trainset must be"),
        ({"reflection_model": None}, "Give reflection_model"),
        ({"gepa_options": {"max_metric_calls": 5}}, "the operator sets it"),
        ({"env_type": "boxes"}, "either env_type"),
    ],
)
def test_bad_arguments_fail_before_anything_is_spent(run_in_memory, arguments, named):
    adapter = Stars()
    task = run_in_memory(search(adapter, retries=1, **arguments))["search"]
    assert named in str(task.error)
    assert (task.tries, adapter.asked) == (1, [])


def test_mlflow_gets_one_run_across_a_retry_with_each_evaluation_tagged(
    run_in_memory, local_sagemaker_with_mlflow, tmp_path
):
    import mlflow

    arn = local_sagemaker_with_mlflow.mlflow_app_arn
    adapter = Stars(lambda number: 1 / (number - 5))
    dag = search(adapter, stop_when=MaxSteps(2), mlflow_resource_arn=arn, state_uri=f"{tmp_path}/s", retries=1)
    run = run_in_memory(dag).check()
    assert mlflow.get_tracking_uri() != arn
    mlflow.set_tracking_uri(arn)
    try:
        client = mlflow.MlflowClient()
        runs = client.search_runs([client.get_experiment_by_name("search").experiment_id], order_by=["start_time"])
        parent, *children = [one for one in runs if one.data.tags["airflow.run_id"] == run.run_id]
        curve = {point.step: point.value for point in client.get_metric_history(parent.info.run_id, BEST)}
    finally:
        mlflow.set_tracking_uri(None)
    assert (parent.info.status, curve) == ("FINISHED", {0: 0, 1: 0.2, 2: 0.4})
    assert parent.data.tags["gepa.best.text"] == "go**"
    tags = [child.data.tags for child in children]
    # The training and validation sets are the same examples here.
    assert [f"{one['gepa.generation']} {one['gepa.phase']}" for one in tags] == [
        "0 validation",
        *(f"{generation} {phase}" for generation in (1, 2) for phase in ("train", "reflection", "train", "validation")),
    ]
    assert {one["gepa.run"] for one in tags} == {parent.info.run_id}
    assert len({one["gepa.candidate"] for one in tags}) == 3
    assert tags[1]["gepa.batch"] == tags[3]["gepa.batch"] != tags[4]["gepa.batch"]


def test_an_mlflow_outage_does_not_stop_the_search(run_in_memory, sandbox):
    run = run_in_memory(search(Stars(), mlflow_tracking_uri=sandbox.url)).check()
    assert run["search"].output["score"] == 0.8
    assert "Could not log to MLflow" in run["search"].log


@pytest.mark.skipif(not HAS_LOOPS, reason="Task loops came with Airflow 3.4.")
def test_each_round_of_a_loop_keeps_its_own_search(run_dag, tmp_path):
    adapter = Stars()
    arguments = {"prompts": {"text": "go"}, "trainset": [1, 2, 3], "reflection_model": add_a_star}

    @task_group
    def rounds():
        state = {"stop_when": MaxSteps(2), "state_uri": f"{tmp_path}/state"}
        GEPAOperator(task_id="search", adapter=lambda: adapter, **state, **arguments)

    with DAG("search") as dag:
        rounds.loop(max_iterations=2)
    run_dag(dag).check()

    half = len(adapter.asked) // 2
    assert adapter.asked[:half] == adapter.asked[half:] != []
    assert sorted(path.name for path in tmp_path.glob("state*")) == ["state.1", "state.2"]
