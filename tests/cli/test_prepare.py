import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from airflow_agentrft.cli import run
from tests.datasets.chats import numbered

COMMAND = ["prepare", "*.csv", "--technique", "sft", "--destination", "out", "--columns", "prompt=Ticket"]


@pytest.fixture(autouse=True)
def tickets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("may.csv").write_text("Ticket,completion\n" + "".join(f"Order {n}?,Sent\n" for n in range(30)) + "Lost?,\n")
    Path("tidy.py").write_text("def shout(row):\n    return row | {'completion': row['completion'].upper()}\n")


def test_it_writes_the_splits_and_says_where(capsys):
    options = ["--split", "train=0.8,test=0.2", "--max-bad-share", "0.1", "--transform", "tidy.py:shout"]
    assert run([*COMMAND, *options, "--model", "nova-textgeneration-lite-v2"]) == 0
    printed, (train,) = capsys.readouterr(), Path("out").glob("*/train.jsonl")
    assert ("kept 30. Dropped: 0 duplicates, 1 bad." in printed.out, f"Wrote train to {train}" in printed.out) == (
        True,
        True,
    )
    assert (json.loads(train.read_text().splitlines()[0])["messages"][1]["content"], printed.err) == (
        [{"text": "SENT"}],
        "",
    )


def test_bad_data_exits_with_1_and_writes_nothing(capsys):
    assert (run([*COMMAND, "--json"]), Path("out").exists()) == (1, False)
    assert "may.csv, line 32: 'completion' is empty" in json.loads(capsys.readouterr().out)["errors"][1]


@pytest.mark.parametrize(
    ("option", "message"),
    [(["--split", "0.1"], "Write NAME=VALUE"), (["--transform", "tidy.py:whisper"], "cannot be loaded")],
)
def test_a_wrong_option_exits_with_2(capsys, option, message):
    assert (run([*COMMAND, *option]), message in capsys.readouterr().err) == (2, True)


def test_it_reads_and_writes_s3(local_sagemaker, capsys):
    source = local_sagemaker.put("s3://raw/a.jsonl", numbered([1, 1]))
    assert run(["prepare", source, "-t", "SFT", "--destination", "s3://raw/out", "--json"]) == 0
    assert (
        json.loads(local_sagemaker.read(json.loads(capsys.readouterr().out)["splits"]["train"]["uri"]))
        == numbered([1])[0]
    )


def test_a_terminal_shows_a_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "airflow_agentrft.cli", *COMMAND]
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert (b"Listing" in shown, f"{Path('may.csv').stat().st_size} bytes".encode() in shown) == (True, True)


@pytest.mark.parametrize("transform", ["own_code/noisy.py:keep", "own_code.noisy:keep"])
def test_a_transform_imports_its_neighbours_and_its_prints_stay_out_of_the_json(capsys, monkeypatch, transform):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    beside = "from own_code import quiet" if ".py" not in transform else "import quiet"
    Path("own_code").mkdir()
    Path("own_code/quiet.py").write_text("")
    Path("own_code/noisy.py").write_text(f"{beside}\nprint('loading')\ndef keep(row): print('a row'); return row")

    assert run([*COMMAND, "--max-bad-share", "0.1", "--transform", transform, "--json"]) == 0

    printed = capsys.readouterr()
    assert (json.loads(printed.out)["rows_out"], printed.err[:13]) == (30, "loading\na row")


def test_a_transforms_file_that_exits_is_no_success(capsys):
    Path("script.py").write_text("raise SystemExit(0)")
    assert (run([*COMMAND, "--transform", "script.py:main"]), "cannot be loaded" in capsys.readouterr().err) == (
        2,
        True,
    )


def test_the_traceback_that_a_warning_promises_is_shown(local_sagemaker, capsys):
    source = local_sagemaker.put("s3://raw/a.jsonl", [{"prompt": "No answer?"}])
    assert run(["prepare", source, "-t", "SFT", "--destination", "out", "--transform", "tidy.py:shout"]) == 1
    assert 'tidy.py", line 2, in shout' in capsys.readouterr().err


def test_since_exclude_split_by_and_pairs_from_reach_the_preparation(capsys):
    def votes(name, numbers):
        rows = [f"Order {n}?,{vote}!,{vote},{n % 10}\n" for n in numbers for vote in ("up", "down")]
        Path(name).write_text("Ticket,completion,vote,shop\n" + "".join(rows))

    votes("may.csv", range(31))
    votes("old.csv", range(100, 110))
    os.utime("old.csv", (0, 0))
    Path("golden.jsonl").write_text('{"query": "order 30"}\n')
    options = ["--since", "90d", "--exclude", "golden.jsonl", "--split-by", "shop", "--pairs-from", "vote"]
    assert run([*COMMAND, "-t", "DPO", "--split", "train=0.5,test=0.5", "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["files"], report["dropped"]["excluded"], report["rows_out"]) == (1, 2, 30)
    train, test = (set(re.findall(r"(\d)\?", Path(split["uri"]).read_text())) for split in report["splits"].values())
    assert (train & test, len(train | test)) == (set(), 10)
