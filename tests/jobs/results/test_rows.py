"""Reading AWS's own files of rows, and matching them to a dataset that gives them no ids."""

import json
import random
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.jobs.results.aws_rows import row_of_trace
from airflow_agentrft.jobs.results.dataset_rows import identify, join, read_dataset
from airflow_agentrft.jobs.results.evaluation_rows import rows_in_folder
from airflow_agentrft.jobs.results.rows import ScoredRow, read_rows, write_rows


def chat(*texts):
    return [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]


def scored(*texts, truth=None, **fields):
    return ScoredRow(messages=chat(*texts), answer="", ground_truth=truth, scores={}, fields=fields)


def dataset(tmp_path, rows, agent=False):
    (file := tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_dataset(str(file), None, agent=agent)


def details(folder, metrics, model="hf_merged", time="2026-06-17T01-24-33.5+00-00"):
    file = folder / "details" / model / time / f"details_custom|gen_qa_gen_qa|0_{time}.parquet"
    file.parent.mkdir(parents=True)
    cells = {"example": "Où?", "full_prompt": str(chat("Où?")), "predictions": str(["[1, 2]"]), "metrics": metrics}
    parquet.write_table(pyarrow.Table.from_pylist([cells]), file)


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (str({"em": 0, "custom_lambda_metric": str({"reward": 0.5})}), {"em": 0, "reward": 0.5}),
        (str({"custom_lambda_metric": {"reward": True}}), {"reward": 1}),
        ("{'f1': np.float64(0.25), 'rouge2': nan, 'bleu': ['a', 'b']}", {"f1": 0.25, "rouge2": None}),
        (str({"custom_lambda_metric": '{"metrics_list": [{"name": "a", "value": 2}], "id": null}'}), {"a": 2}),
    ],
)
def test_printed_metrics(tmp_path, metrics, expected):
    details(tmp_path, metrics)
    (row,) = rows_in_folder(str(tmp_path), None)
    assert (row.scores, row.messages, row.answer) == (expected, chat("Où?"), "[1, 2]")


def test_a_restarted_job_counts_once_and_two_jobs_are_not_mixed(tmp_path):
    details(tmp_path, "{'em': 0}", time="2026-06-17T01")
    details(tmp_path, "{'em': 1}", time="2026-06-17T02")
    assert [row.scores for row in rows_in_folder(str(tmp_path), None)] == [{"em": 1}]
    details(tmp_path, "{'em': 1}", model="base_model")
    with pytest.raises(MissingScoresError, match="different evaluations"):
        rows_in_folder(str(tmp_path), None)


def test_novas_bare_answers_are_rows_without_scores(tmp_path):
    line = {"prompt": str(chat("Hi")), "inference": "Hello", "gold": "Hey"}
    (tmp_path / "inference_output.jsonl").write_text(json.dumps(line))
    (row,) = rows_in_folder(str(tmp_path), None)
    assert (row.messages, row.answer, row.ground_truth, row.scores) == (chat("Hi"), "Hello", "Hey", {})


def test_a_folder_without_rows_is_an_error(tmp_path):
    with pytest.raises(MissingScoresError, match="holds no scored rows"):
        rows_in_folder(str(tmp_path), None)


def test_repeated_prompts_get_the_same_ids_in_any_order(tmp_path):
    rows = [{"query": "Capital?", "response": truth, "n": n} for n, truth in enumerate(["Rome", "Oslo", "Rome"])]
    for seed in range(5):
        answers = [scored("Capital?", truth=row["response"]) for row in rows]
        random.Random(seed).shuffle(answers)
        assert join(answers, dataset(tmp_path, rows)) == 0
        assert {(row.id[-1], row.ground_truth, row.fields["n"]) for row in answers} == {
            ("0", "Oslo", 1),
            ("1", "Rome", 0),
            ("2", "Rome", 2),
        }
        assert len({row.cluster for row in answers}) == 1


@pytest.mark.parametrize("written", ["User: Hi\n\nAssistant: Yes?\n\nUser: Help  me", "Hi\nYes?\nHelp me", "Help me"])
def test_a_chat_is_found_however_aws_flattens_it(tmp_path, written):
    rows = [{"messages": chat("Hi", "Yes?", "Help me", "Done."), "n": 1}, {"messages": chat("Hi", "Yes?"), "n": 0}]
    answers = [scored(written), scored("Something else")]
    assert join(answers, dataset(tmp_path, rows)) == 1
    assert [row.fields for row in answers] == [{"n": 1}, {}]


def test_the_turns_of_a_chat_are_one_cluster():
    rows = [scored("A", truth="a"), scored("A", "a", "B"), scored("A", "a", "B", "b", "C"), scored("A", "other", "B")]
    identify(rows)
    assert [row.cluster == rows[0].cluster for row in rows] == [True, True, True, False]


def test_a_greeting_does_not_join_all_sessions():
    rows = [
        scored(text, meta={"session": session}) for session in "xy" for text in ("Hi", f"{session}1", f"{session}2")
    ]
    identify(rows, split_by="meta.session")
    clusters = [row.cluster for row in rows]
    assert [clusters.index(each) for each in clusters] == [0, 1, 1, 0, 4, 4]


def test_a_rollout_without_a_reward_is_unscored_and_keeps_its_task(tmp_path):
    inputs = json.dumps({"prompt": "Reset my key\n\nThe agent added this."})
    call = {"mlflow.spanInputs": '{"arguments": "{}"}', "mlflow.spanOutputs": '{"result": "ok"}'}
    spans = [
        {"name": "reset", "start_time": 2, "attributes": call},
        {"name": "trajectory", "start_time": 1, "attributes": {"reward": "", "mlflow.spanInputs": inputs}},
    ]
    row = row_of_trace({"spans": spans}, 1)
    join([row], dataset(tmp_path, [{"ticket": "Reset my key", "team": "it"}], agent=True))
    assert (row.scores["eval/reward/mean"], row.answer, row.fields) == (None, "reset({}) -> ok", {"team": "it"})


def test_a_field_named_like_one_of_ours_survives_the_file(tmp_path):
    row, uri = scored("Q\u2028?", language="fr"), str(tmp_path / "rows.jsonl")
    row.fields |= {"answer": "theirs", "scores": [1]}
    write_rows([row], uri, None)
    line = json.loads((tmp_path / "rows.jsonl").read_bytes())
    assert (list(read_rows(uri, None)), line["answer"], line["language"]) == ([row], "", "fr")


def test_half_an_emoji_costs_no_row(tmp_path):
    write_rows([scored("Thanks \ud83d")], uri := str(tmp_path / "rows.jsonl"), None)
    assert [row.messages for row in read_rows(uri, None)] == [chat("Thanks ?")]


def test_another_file_is_not_taken_for_rows(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "Hi"}\n')
    with pytest.raises(InvalidInputError, match=r"Line 1 .* is not a scored row"):
        list(read_rows(str(tmp_path / "data.jsonl"), None))


def test_the_first_format_of_the_file_still_opens():
    (row,) = read_rows(str(Path(__file__).parents[2] / "release/stored/rows-1.jsonl"), None)
    assert (row.scores, row.fields) == (
        {"Correctness": 0.5, "Helpfulness": None},
        {"language": "en", "answer": "Gone."},
    )
    assert (row.id, row.trained_on, row.reasons) == (f"{row.cluster}-0", True, {"Correctness": "Close."})


def test_a_prepared_test_set_is_clustered_by_the_field_that_split_it(tmp_path):
    rows = [{"prompt": f"Order {n}?", "completion": "Gone.", "session": n // 4} for n in range(200)]
    dataset(tmp_path, rows)
    options = ["-t", "SFT", "--split", "train=0.5,test=0.5", "--split-by", "session"]
    assert agentrft(["prepare", str(tmp_path / "test.jsonl"), "--destination", str(tmp_path / "out"), *options]) == 0

    test = read_dataset(str(next((tmp_path / "out").rglob("test.jsonl"))), None, agent=False)

    assert len({row.cluster for row in test}) == len({row.fields["session"] for row in test}) == len(test) / 4
