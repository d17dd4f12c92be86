import gzip
import hashlib
import json
import shutil
from datetime import date
from pathlib import Path

import pytest

from airflow_agentrft.datasets import check_dataset, storage
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.datasets.prepare.options import read_options
from airflow_agentrft.errors import InvalidInputError
from tests.datasets.chats import ANSWER, ASK, NOVA_ANSWER, NOVA_ASK, VERSION, numbered, say

HALVES = {"train": 0.5, "test": 0.5}


def files_under(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_files_of_any_format_and_layout_become_one_dataset_in_one_form(save, prepare, rows_of):
    save("1.jsonl.gz", gzip.compress(json.dumps({"messages": [ASK, ANSWER], "id": 1}).encode()))
    save("2.csv", "Our FAQ\nQuestion;Answer\nWhere is Lima?;In Peru\nCafé?;Oui\n".encode("utf-16"))
    save("3.json", json.dumps([{"instruction": "Add.", "input": "1, 2", "output": "3"}], indent=1))
    report = prepare()
    assert rows_of(report.splits["train"].uri) == [
        {"messages": [ASK, ANSWER], "id": 1},
        {"messages": [say("user", "Café?"), say("assistant", "Oui")]},
        {"messages": [say("user", "Add.\n\n1, 2"), say("assistant", "3")]},
    ]
    assert (report.rows_in, report.rows_out, report.dropped["duplicates"], report.warnings) == (4, 3, 1, [])
    assert report.converted == {"a question and answer layout": 2, "the Alpaca layout": 1}


def test_a_pair_is_a_duplicate_whichever_form_it_is_in(save, prepare):
    wrong = say("assistant", "In Chile")
    save("a.jsonl", [{"prompt": ASK["content"], "chosen": "In Peru", "rejected": "In Chile"}])
    save(
        "b.jsonl",
        [{"chosen": [ASK, ANSWER], "rejected": [ASK, wrong]}, {"chosen": [ASK, wrong], "rejected": [ASK, ANSWER]}],
    )
    assert prepare(technique="DPO").rows_out == 2


def test_rows_of_both_families_need_the_model(save, prepare, rows_of):
    nova = VERSION | {"messages": [NOVA_ASK, NOVA_ANSWER]}
    save("a.jsonl", [nova, {"messages": [ASK, ANSWER]}])
    assert "Name the model" in prepare().errors[0]
    assert rows_of(prepare(nova=True).splits["train"].uri) == [nova]


def test_columns_rename_and_reach_into_objects(save, prepare, rows_of):
    save("a.csv", "Tickets of May\nTicket text,Solved by\nLate?,Refund\n")
    save("b.jsonl", [{"prompt": "Lost?", "reward_model": {"ground_truth": "Resend"}}])
    report = prepare(technique="RLVR", columns={"prompt": "ticket text", "reward_model.ground_truth": "Solved by"})
    assert [(row["prompt"], row["reward_model"]) for row in rows_of(report.splits["train"].uri)] == [
        ("Late?", {"ground_truth": "Refund"}),
        ("Lost?", {"ground_truth": "Resend"}),
    ]
    tasks = save("c.jsonl", [{"name": "t1", "meta": {"ask": "Fly"}}])
    assert "`columns`" in prepare(sources=tasks, technique="AgentRFT").errors[1]
    report = prepare(sources=tasks, technique="AgentRFT", columns={"prompt": "meta.ask"})
    assert rows_of(report.splits["train"].uri)[0]["prompt"] == "Fly"


def test_a_column_that_no_row_has_is_an_error(save, prepare):
    save("a.jsonl", numbered(range(3)))
    assert prepare(columns={"system": "persona"}).errors == [
        "columns: no row has 'persona'. Put your own column second, as in {'prompt': 'Ticket'}."
    ]


def test_a_transform_changes_filters_and_may_fail_on_a_row(save, prepare, rows_of):
    def transform(row):
        if row["n"] == 1:
            return None
        row |= {"answer": str(6 // row["n"]), "day": date(2026, 1, 5)}
        return {4: [row], 5: row | {"day": object()}}.get(row["n"], row)

    save("a.jsonl", [{"n": n, "ask": f"6 / {n}?"} for n in (3, 0, 1, 4, 5)])
    report = prepare(columns={"question": "ask"}, transform=transform, max_bad_share=0.6)
    assert rows_of(report.splits["train"].uri) == [{"prompt": "6 / 3?", "completion": "2", "n": 3, "day": "2026-01-05"}]
    assert report.dropped == {"duplicates": 0, "bad": 3, "filtered": 1}
    reasons = [row["reason"] for row in rows_of(report.bad_rows_uri)]
    assert all(map(str.__contains__, reasons, ["raised ZeroDivisionError", "returned a list", "JSON cannot hold"]))


def test_bad_rows_are_set_aside_up_to_their_share(save, prepare, rows_of, tmp_path):
    bad = [{"messages": [ASK]}, {"prompt": "a", "completion": "Go away", "label": False}]
    cut_off = '{"prompt": "é'.encode()[:-1]
    lines = save("a.jsonl", "".join(json.dumps(row) + "\n" for row in [*numbered(range(5)), *bad]).encode() + cut_off)
    table = save("b.csv", "prompt,completion\nOne, two,3\nFour,5\n")
    report = prepare(max_bad_share=0.39)
    assert "4 of 10 rows (40%) cannot be used, and max_bad_share is 0.39" in report.errors[0]
    assert not (tmp_path / "out").exists()

    report = prepare(max_bad_share=0.4)
    aside = rows_of(report.bad_rows_uri)
    assert [(row["source"], row["line"]) for row in aside] == [(lines, 6), (lines, 7), (lines, 8), (table, 2)]
    assert (json.loads(aside[0]["row"]), "no assistant message" in aside[0]["reason"]) == (bad[0], True)
    assert (report.rows_out, list(report.bad_reasons.values())) == (6, [1] * 4)


@pytest.mark.parametrize(
    "broken",
    [gzip.compress(b'{"prompt": "a"}\n' * 50)[:-12], '{"prompt": "é"}\n'.encode("cp1252")],
    ids=["cut gzip", "cp1252"],
)
def test_no_share_allows_for_a_file_that_cannot_be_read(save, prepare, broken):
    save("a.jsonl", numbered(range(3)))
    path = save("b.jsonl", broken)
    report = prepare(max_bad_share=1)
    assert (report.errors[0].startswith(path), report.complete) == (True, False)


@pytest.mark.parametrize(
    ("content", "given", "message"),
    [
        ("", {}, "There are no rows in"),
        (numbered([1]), {"transform": lambda row: None}, "No row is left"),
        (numbered([1, 1]), {"split": HALVES}, "gets none of the 1 row"),
        ([{"text": "a"}] * 1500, {}, "1,000 of the first 1,000 rows"),
    ],
    ids=["empty", "filtered", "split", "hopeless"],
)
def test_nothing_empty_is_published(save, prepare, content, given, message):
    save("a.jsonl", content)
    assert message in prepare(**given).errors[0]


def test_the_output_is_named_by_its_content_and_never_rewritten(save, prepare, tmp_path):
    source = save("a.jsonl", numbered(range(20)))
    first = prepare(split=HALVES)
    written = files_under(tmp_path / "out")
    save("b.jsonl", numbered(range(5)))
    assert prepare(split=HALVES).splits["train"].uri == first.splits["train"].uri
    assert files_under(tmp_path / "out") == written

    manifest = read_manifest(first.splits["test"].uri, None)
    assert [listed.uri for listed in manifest.sources] == [source]
    assert set(first.splits) == {"train", "test"}
    for name, split in first.splits.items():
        listed = manifest.files[f"{name}.jsonl"]
        assert (listed.rows, listed.sha256) == (
            split.rows_out,
            hashlib.sha256(Path(split.uri).read_bytes()).hexdigest(),
        )
    save("c.jsonl", numbered([99]))
    assert prepare(split=HALVES).manifest_uri != first.manifest_uri


def test_the_digest_of_the_rows_ignores_their_order_but_no_field(save, prepare):
    def digest_of(rows):
        return prepare(sources=save("a.jsonl", rows)).rows_digest

    rows = numbered(range(4))
    assert digest_of(rows) == digest_of(rows[::-1]) != digest_of([rows[0] | {"extra_info": 1}, *rows[1:]])


@pytest.mark.parametrize("stored", [0, 1, 2])
def test_a_killed_preparation_leaves_no_manifest_and_a_retry_completes_it(save, prepare, tmp_path, monkeypatch, stored):
    save("a.jsonl", numbered(range(20)))
    store, left = storage.store, iter(range(stored))

    def store_until_killed(*arguments):
        if next(left, None) is None:
            raise SystemExit
        store(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "store", store_until_killed)
        with pytest.raises(SystemExit):
            prepare(split=HALVES)
    assert sorted(path.name for path in files_under(tmp_path / "out")) == ["test.jsonl", "train.jsonl"][:stored]
    assert read_manifest(prepare(split=HALVES).splits["train"].uri, None).kind == "prepared"
    assert len(files_under(tmp_path / "out")) == 4


def test_several_cores_give_what_one_does(save, prepare, tmp_path, monkeypatch):
    rows = [{"ask": f"Question {n % 300}", "completion": "a" * 1000 if n % 50 else ""} for n in range(400)]
    save("a.jsonl", rows)
    save("b.csv", "ask,completion\nOne, two,3\nFour,5\n")
    given = {"split": HALVES, "columns": {"prompt": "ask"}, "max_bad_share": 0.1}
    alone = prepare(**given)
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr("airflow_agentrft.datasets.prepare.chunks.CHUNK_BYTES", 1)
    monkeypatch.setattr("airflow_agentrft.datasets.prepare.preparation.PARALLEL_FROM_BYTES", 0)
    monkeypatch.setattr("airflow_agentrft.datasets.prepare.preparation.usable_cores", lambda: 2)
    assert (prepare(**given), alone.dropped) == (alone, {"duplicates": 98, "bad": 9, "filtered": 0})


def test_the_report_gives_lengths_and_warns_of_long_rows(save, prepare):
    save("a.jsonl", [{"prompt": "q" * 3, "completion": "a" * 4 * n} for n in range(1, 101)])
    report = prepare(sequence_tokens=91)
    split = report.splits["train"]
    assert (split.lengths, split.too_long, split.estimated_tokens) == ({"median": 51, "p95": 96, "max": 101}, 10, 5150)
    assert "10 rows likely to be longer than the recipe's 91 tokens" in report.warnings[0]
    assert check_dataset(split.uri, "SFT").estimated_tokens == split.estimated_tokens


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sources": []}, "sources is an empty list"),
        ({"sources": ["a", None]}, "has an empty entry"),
        ({"sources": "gs://a/b"}, "neither an S3 URI nor a local path"),
        ({"destination": "s3://"}, "neither an S3 URI nor a local path"),
        ({"technique": "PPO"}, "Use one of SFT"),
        ({"split": {"train": 90, "test": 10}}, "train is 90. Give a share"),
        ({"split": {"train": 0.8, "test": 0.1}}, "add up to 0.9"),
        ({"split": {"train": 0.9, "../test": 0.1}}, "cannot name a split"),
        ({"split": {"train": 0.9, "report": 0.1}}, "cannot name a split"),
        ({"split": 0.1}, "must be a dict"),
        ({"columns": {"prompt": ["a", "b"]}}, "to your column"),
        ({"transform": "tidy"}, "must be a function"),
        ({"max_bad_share": "1%"}, "from 0 to 1"),
        ({"max_bad_share": 5}, "from 0 to 1"),
        ({"since": 90}, "an age with its unit"),
        ({"pairs_from": "vote"}, "technique is SFT"),
        ({"encoding": "polish"}, "encoding is 'polish'"),
    ],
)
def test_a_wrong_argument_is_named(given, message):
    with pytest.raises(InvalidInputError, match=message):
        read_options(**{"sources": "a", "technique": "SFT", "destination": "b"} | given)


@pytest.mark.parametrize("technique", ["SFT", "AgentRFT"])
def test_a_csv_column_holds_numbers_only_if_it_does_in_every_file(save, prepare, rows_of, technique):
    save("a.csv", "prompt,completion,zip,n,note\n1,2,10001,3,\n")
    save("b.csv", "prompt,completion,zip,n,note\n4,5,02134,6,\n")
    assert rows_of(prepare(technique=technique).splits["train"].uri) == [
        {"prompt": "1", "completion": "2", "zip": "10001", "n": 3},
        {"prompt": "4", "completion": "5", "zip": "02134", "n": 6},
    ]
    save("c.jsonl", [{"prompt": "7", "completion": "8", "n": "nine"}])
    assert [row["n"] for row in rows_of(prepare(technique=technique).splits["train"].uri)] == ["3", "6", "nine"]
