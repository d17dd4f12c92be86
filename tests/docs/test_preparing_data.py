import json

import pytest

pytestmark = pytest.mark.examples


def rows(service, uri):
    return [json.loads(line) for line in service.read(uri).splitlines()]


def test_chats_are_split_and_trained_on_once(acme, run_snippet):
    chats = [json.dumps({"question": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(200)]
    acme.put("s3://acme/chats/a.jsonl", "\n".join([*chats, chats[0], "{broken"]).encode())

    data = run_snippet("preparing_data.py", "weekly").check()["data"]

    assert data.xcom["report"]["dropped"] == {"duplicates": 1, "bad": 1, "filtered": 0}
    assert len(rows(acme, data.output["train"])) + len(rows(acme, data.output["test"])) == 200
    assert [job.status for job in acme.jobs] == ["Completed"]


def test_columns_are_renamed_and_the_transform_drops_rows(acme, run_snippet):
    acme.put("s3://acme/tickets/2026/a.csv", b"Ticket,Resolution,status\nNo sound?,Unmute,solved\nNo light?,?,open\n")

    (row,) = rows(acme, run_snippet("preparing_data.py", "tickets").check()["tickets"].output["train"])

    assert (row["prompt"], row["reward_model"]["ground_truth"]) == ("No sound?", "Unmute")
