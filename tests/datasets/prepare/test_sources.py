import gzip
import json
import os
import time

import pytest

from airflow_agentrft.datasets.prepare.sources import find_files, would_read
from airflow_agentrft.datasets.storage import AccessError, LocationError
from tests.datasets import logs
from tests.datasets.chats import ANSWER, numbered, say

NAMES = [
    "chats/01.jsonl",
    "chats/02.csv",
    "chats/old/03.jsonl",
    "chats/README.md",
    "chats/_temporary/04.jsonl",
    "chats/.ipynb_checkpoints/01.jsonl",
    "chats-old/05.jsonl",
    "odd [1].txt",
]
MATCHES = [
    (["chats"], [0, 1, 2]),
    (["chats/", "chats/01.jsonl"], [0, 1, 2]),
    (["chats/*.jsonl"], [0]),
    (["chats/**/*.jsonl"], [0, 2]),
    (["chats*/0[25].*"], [6, 1]),
    (["chats/o*/"], [2]),
    (["chats/_temporary"], [4]),
    (["odd [1].txt"], [7]),
]


@pytest.mark.parametrize("in_s3", [False, True])
def test_s3_and_the_disk_match_the_same_files(request, save, tmp_path, in_s3):
    service = request.getfixturevalue("local_sagemaker") if in_s3 else None
    root, s3 = ("s3://raw/in", service.client("s3")) if in_s3 else (tmp_path / "raw", None)
    for name in NAMES:
        service.put(f"{root}/{name}", "x") if in_s3 else save(name, "x")
    for sources, expected in MATCHES:
        found = find_files([f"{root}/{source}" for source in sources], s3, [])
        assert [file.uri for file in found] == [f"{root}/{NAMES[index]}" for index in expected], sources
    find_files([f"{root}/chats"], s3, warnings := [])
    assert "not read as data" in warnings[0]
    for absent in ("chat", "chats/*.parquet"):
        with pytest.raises(LocationError, match=f"There is nothing at {root}/"):
            find_files([f"{root}/chats", f"{root}/{absent}"], s3, [])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("s3://b", True),
        ("s3://b/**/*.jsonl", True),
        ("s3://b/o*", True),
        ("s3://b/*.jsonl", False),
        ("s3://b/ou", False),
    ],
)
def test_a_source_that_would_read_the_output_is_found(source, expected):
    assert would_read(source, "s3://b/out/0/train.jsonl") is expected


def test_the_output_may_not_lie_among_the_sources(save, prepare, tmp_path):
    save("a.jsonl", numbered([1]))
    assert "Choose a destination outside the data" in prepare(destination=tmp_path / "raw" / "out").errors[0]


def test_a_denied_read_is_never_taken_for_no_rows(local_sagemaker, prepare):
    local_sagemaker.put("s3://raw/a.jsonl", numbered([1]))
    local_sagemaker.inject("access_denied", "GetObject", service="s3")
    with pytest.raises(AccessError, match="Allow s3:ListBucket"):
        prepare(local_sagemaker.client("s3"), sources="s3://raw")


def test_since_leaves_out_old_files_and_a_day_without_files_is_no_error(save, prepare, tmp_path):
    old, new = save("2026-01-04/a.jsonl", numbered([1])), save("2026-01-06/a.jsonl", numbered([2, 3]))
    os.utime(old, (0, time.time() - 91 * 86_400))
    assert (prepare().rows_out, prepare(since="90d").rows_out, prepare(since="14w").rows_out) == (3, 2, 3)
    assert prepare(sources=old, since="90d").no_files
    report = prepare(sources=[old, tmp_path / "raw/2026-01-05", new])
    assert (report.rows_out, "There are no files at" in report.warnings[0]) == (3, True)
    assert "There is nothing at" in prepare(sources=tmp_path / "misspelt", since="90d").errors[0]


@pytest.mark.parametrize("body", ["BedrockModelInvocationLogs/data/r", "data/0a1b2c3d-0000-4000-8000-0123456789ab"])
def test_bedrocks_large_bodies_are_not_taken_for_rows(save, prepare, body):
    save("log.jsonl", [{"prompt": "Where?", "completion": "In Peru"}])
    save(f"{body}_input.json", [{"prompt": "A request", "completion": "with no reply"}])
    report = prepare()
    assert (report.rows_in, report.warnings) == (1, [])


@pytest.mark.parametrize("source", ["", "/16/log.json"], ids=["among the sources", "beside the log"])
def test_bedrocks_large_bodies_join_their_records(local_sagemaker, prepare, rows_of, source):
    folder, s3 = "s3://raw/BedrockModelInvocationLogs", local_sagemaker.client("s3")
    chats, records = [[say("user", f"Question {n}"), ANSWER] for n in range(4)], []
    for n, sides in enumerate([["input"], [], ["input", "output"], ["output"]]):
        records.append(record := logs.bedrock(*logs.converse(chats[n], [])))
        for side in sides:
            body = record[side].pop(f"{side}BodyJson")
            record[side][f"{side}BodyS3Path"] = f"s3://moved/data/{n}_{side}.json.gz"
            if n < 3:
                uri = f"{folder}/{16 if source else 15}/data/{n}_{side}.json.gz"
                local_sagemaker.put(uri, gzip.compress(json.dumps(body, indent=1).encode()))
    local_sagemaker.put(f"{folder}/16/log.json", records)
    report = prepare(s3, sources=folder + source)
    assert [row["messages"] for row in rows_of(report.splits["train"].uri)] == chats[:3]
    assert (report.rows_in, report.dropped["incomplete"]) == (4, 1)
