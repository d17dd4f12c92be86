import json
import shutil
from pathlib import Path

import pytest

from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.datasets.asked import asked_in
from airflow_agentrft.datasets.keys import asked_key
from tests.datasets.chats import ANSWER, numbered, say

SHARES = {"train": 0.8, "test": 0.2}


@pytest.fixture
def held_out(save, prepare, rows_of, tmp_path):
    """The prompts of a split, for these rows."""

    def run(rows, name="test", split=SHARES, afresh=True):
        if afresh:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return {row["prompt"] for row in rows_of(prepare(sources=save("a.jsonl", rows), split=split).splits[name].uri)}

    return run


def test_a_row_keeps_its_split_as_data_is_added_and_in_every_release(held_out):
    first = held_out(numbered(range(20)))
    assert first == {f"Question {n}" for n in (13,)}
    later = held_out(numbered(reversed(range(2000)), "another answer"), split=dict(reversed(SHARES.items())))
    assert later & {f"Question {n}" for n in range(20)} == first
    assert len(later) == pytest.approx(400, abs=60)


def test_no_test_row_moves_when_the_split_grows_or_another_is_added(held_out):
    rows = numbered(range(200))
    assert held_out(rows) < held_out(rows, split={"train": 0.7, "test": 0.3})
    assert held_out(rows) == held_out(rows, split={"dev": 0.1, "train": 0.7, "test": 0.2})


@pytest.mark.parametrize("nova", [None, True])
def test_every_version_of_a_question_lands_in_one_split(save, prepare, nova):
    def versions(question):
        ask = say("user", question)
        return [
            {"prompt": question, "completion": "a"},
            {"question": f" {question.upper()}\n", "answer": "b"},
            {"prompt": question.replace("é", "e\u0301").replace(" ", "\xa0"), "completion": "c"},
            {"messages": [say("system", "It is Monday."), ask, ANSWER]},
            {"messages": [ask, ANSWER, say("user", "Sure?"), ANSWER]},
            {"messages": [say("user", "Hello!"), say("assistant", "Hi."), ask, ANSWER]},
        ]

    save("a.jsonl", [row for n in range(20) for row in versions(f"Café {n}")])
    splits = prepare(split=SHARES, nova=nova).splits
    alone = prepare(sources=save("b.jsonl", [versions(f"Café {n}")[0] for n in range(20)]), split=SHARES).splits
    assert splits["test"].rows_out == 6 * alone["test"].rows_out
    assert check_dataset(splits["train"].uri, "SFT", validation=splits["test"].uri).overlap == 0


def test_prompts_that_share_a_worked_example_or_words_about_other_pictures_are_still_split(save, prepare):
    example = [say("user", "1 + 1?"), say("assistant", "2")]
    sums = save("a.jsonl", [{"prompt": [*example, say("user", f"{n} + 1?")]} for n in range(50)])
    assert prepare(sources=sums, technique="RLAIF", split=SHARES).errors == []
    shown = save(
        "b.jsonl", [{"prompt": "What is it?", "completion": "a", "images": [f"s3://b/{n}.png"]} for n in range(50)]
    )
    assert prepare(sources=shown, split=SHARES).errors == []


def test_a_split_far_from_its_share_warns(save, prepare):
    save("a.jsonl", numbered(range(100)) + [{"prompt": "Help", "completion": f"Answer {n}"} for n in range(900)])
    assert "because many rows open with the same question" in prepare(split=SHARES).warnings[0]


@pytest.mark.parametrize("without_keys", [False, True], ids=["today", "as 0.2 left it"])
def test_a_trained_row_never_moves_to_test(held_out, tmp_path, without_keys):
    old, grown = held_out(numbered(range(200))), {"train": 0.5, "test": 0.5}
    if without_keys:
        shutil.rmtree(tmp_path / "out/history")
    new = held_out(numbered(range(400), "another answer"), split=grown, afresh=False)
    assert new & {f"Question {n}" for n in range(200)} == old
    assert len(new - old) == pytest.approx(100, abs=25)
    # The keys outlive the splits.
    for split in (tmp_path / "out").glob("*/train.jsonl"):
        split.unlink()
    assert held_out(numbered(range(400)), split={"train": 0.1, "test": 0.9}, afresh=False) == new


def test_spellings_stay_together_and_a_new_one_moves_nothing(held_out):
    def spelt(*forms):
        return [{"prompt": form.format(n), "completion": str(n)} for n in range(200) for form in forms]

    def numbers(prompts):
        return {"".join(filter(str.isdigit, prompt)) for prompt in prompts}

    forms = ("Where's café {}?", "Where\u2019s cafe {}", "¿WHERES CAFÉ {}!? 🙏")
    together = held_out(spelt(*forms))
    assert len(together) == 3 * len(numbers(together)) == pytest.approx(120, abs=50)
    assert held_out(spelt(*forms)[::-1]) == together
    first = numbers(held_out(spelt(forms[0])))
    assert numbers(held_out(spelt(*forms), afresh=False)) == first


@pytest.mark.parametrize("window", [3, 4])
def test_the_windows_of_a_chat_stay_together_and_a_stock_answer_joins_no_chats(save, prepare, rows_of, window):
    rows = []
    for n in range(60):
        chat = [say(role, f"{role} {n}.{turn}") for turn in range(4) for role in ("user", "assistant")]
        chat += [say("user", "Thanks"), say("assistant", "You are welcome")]
        rows += [{"chat": n, "messages": chat[max(0, end - window) : end]} for end in range(2, 11, 2)]
    save("a.jsonl", rows)
    train, test = ({row["chat"] for row in rows_of(split.uri)} for split in prepare(split=SHARES).splits.values())
    assert (len(test) >= 5, train & test) == (True, set())


@pytest.mark.parametrize("greeting", ["こんにちは!", "Sawubona", "Hi 👋"])
def test_no_greeting_decides_a_split(save, prepare, held_out, rows_of, greeting):
    hello = [say("user", greeting), say("assistant", "Welcome")]
    chats = [{"messages": [*hello, say("user", f"Question {n}"), ANSWER]} for n in range(100)]
    test = prepare(sources=save("b.jsonl", chats), split=SHARES).splits["test"]
    assert {row["messages"][2]["content"] for row in rows_of(test.uri)} == held_out(numbered(range(100)))


def test_split_by_keeps_a_customer_together_as_its_share_grows(save, prepare, rows_of):
    def customers(weeks, split):
        rows = [
            {"prompt": f"Week {week}?", "completion": f"For {n}", "meta": {"customer": str(n) if week else n}}
            for week in range(weeks)
            for n in range(50)
        ]
        splits = prepare(sources=save("a.jsonl", rows), split=split, split_by="meta.customer").splits
        return [{int(row["meta"]["customer"]) for row in rows_of(split.uri)} for split in splits.values()]

    train, test = customers(2, SHARES)
    assert train.isdisjoint(test)
    assert customers(3, {"train": 0.5, "test": 0.5}) == [train, test]
    assert "split_by: no row has 'customer'" in prepare(split=SHARES, split_by="customer").errors[0]


def test_an_endless_chat_is_cut_and_says_so(save, prepare):
    chat = [say(role, f"{role} {n}") for n in range(1500) for role in ("user", "assistant")]
    save("a.jsonl", [{"messages": chat[start : start + 4]} for start in range(0, 2998, 2)])
    report = prepare(split={"train": 0.5, "test": 0.5})
    assert (report.errors, "1 chat of over 1,000 overlapping rows" in report.warnings[0]) == ([], True)
    assert prepare(split={"train": 0.5, "test": 0.5}).splits == report.splits


HALVES = {"train": 0.5, "test": 0.5}


@pytest.mark.parametrize("without_keys", [False, True], ids=["today", "as 0.2 left it"])
@pytest.mark.parametrize("system", [[], [say("system", "Be brief.")]])
def test_a_chat_keeps_its_split_as_its_windows_age_out(save, prepare, rows_of, tmp_path, system, without_keys):
    def week(first, last, chats=40):
        def window(n):
            turns = [say(role, f"{role} {n}.{turn}") for turn in range(first, last) for role in ("user", "assistant")]
            return [*system, *turns, *([say("user", "Thanks"), say("assistant", "Welcome")] if first == 5 else [])]

        save("a.jsonl", [{"chat": n, "messages": window(n)} for n in range(chats)])
        return {row["chat"] for row in rows_of(prepare(split=HALVES).splits["test"].uri)}

    held_out = week(0, 2)
    if without_keys:
        shutil.rmtree(tmp_path / "out/history")
        assert week(1, 3) <= held_out
        return
    assert week(1, 3) == week(2, 5) == week(4, 5) == held_out
    # A stock answer that was trained on draws no new chat into train.
    old = week(5, 6)
    assert len(week(5, 6, chats=80) - old) == pytest.approx(20, abs=10)


def test_a_chat_that_was_trained_on_as_json_text_stays_in_train(save, prepare, rows_of, tmp_path):
    texts = [json.dumps([say("user", f"Question {n}")]) for n in range(40)]
    # What 0.2 wrote for such prompts, when other rows were chats.
    prepare(sources=save("a.jsonl", [{"messages": [say("user", text), ANSWER]} for text in texts[:20]]))
    shutil.rmtree(tmp_path / "out/history")
    source = save("a.jsonl", [{"prompt": text, "completion": "In Peru", "n": n} for n, text in enumerate(texts)])
    assert min(row["n"] for row in rows_of(prepare(sources=source, split=HALVES).splits["test"].uri)) >= 20


def test_split_by_holds_out_no_chat_that_train_has_under_another_system_prompt(save, prepare, rows_of):
    def chats(customers, *later):
        return [
            {"customer": n, "messages": [say("system", f"You serve {n}."), say("user", question), ANSWER, *later]}
            for n in customers
            for question in ("Where is Lima?", f"Where is parcel {n}?")
        ]

    def prepared(rows):
        report = prepare(sources=save("a.jsonl", rows), split=HALVES, split_by="customer")
        test = rows_of(report.splits["test"].uri)
        assert [row["messages"][1]["content"] for row in test] == [
            f"Where is parcel {row['customer']}?" for row in test
        ]
        assert report.dropped["in_train"] == len(test) > 3
        return report.splits

    assert prepared(chats(range(20))) == prepared(chats(range(20)))
    # Today's train lacks the shared chat, but an earlier one had it.
    new = prepare(sources=save("a.jsonl", chats(range(20, 40))[1::2]), split=HALVES, split_by="customer").splits
    held_out = [row["customer"] for row in rows_of(new["test"].uri)]
    prepared(chats(held_out) + rows_of(new["train"].uri))
    # A longer chat teaches its first answer too.
    longer = chats([row["customer"] for row in rows_of(new["train"].uri)], say("user", "Sure?"), ANSWER)
    shutil.rmtree(Path(new["test"].uri).parents[1])
    prepared(chats(held_out) + longer)


def test_split_by_reports_the_test_rows_that_a_gate_takes_for_trained_on(save, prepare, rows_of):
    def chat(n):
        opening = ["Where is LIMA?", "where is lima", f"Where is parcel {n}?"][n % 3]
        later = [say("user", f"And {n}?"), ANSWER] * (n % 2)
        return {"session": n, "messages": [say("user", opening), say("assistant", f"Answer {n}"), *later]}

    report = prepare(sources=save("a.jsonl", list(map(chat, range(60)))), split=HALVES, split_by="session")

    train, test = report.splits["train"], report.splits["test"]
    taught = asked_in(train.uri, "SFT", None)
    prompts = [[turn["content"] for turn in row["messages"][::2]] for row in rows_of(test.uri)]
    repeats = sum(asked_key(prompt) in taught for prompt in prompts)
    assert (train.asked_in_train, test.asked_in_train) == (0, repeats)
    assert 0 < repeats < test.rows_out
    assert f"In {repeats} of the {test.rows_out} rows of 'test', the question is also" in report.warnings[0]


@pytest.mark.parametrize("folder", ["{}/2026/01/{}/chats", "{}/chats-2026-01-{}T0{}:00"])
@pytest.mark.parametrize("in_s3", [False, True])
def test_a_trained_row_stays_in_train_when_the_destination_holds_a_date(
    request, save, prepare, tmp_path, in_s3, folder
):
    s3 = request.getfixturevalue("local_sagemaker").client("s3") if in_s3 else None
    root = f"s3://{request.getfixturevalue('local_sagemaker').bucket}" if in_s3 else tmp_path / "out"
    save("a.jsonl", numbered(range(100)))

    def held_out(day, split, folder=folder):
        return prepare(s3, destination=folder.format(root, day, day % 10), split=split).splits["test"].rows_out

    assert held_out(11, SHARES) == held_out(12, HALVES) < held_out(13, HALVES, folder.replace("chats", "tickets"))


def test_the_stored_history_of_a_chat_is_the_same_in_every_release(save, prepare, tmp_path):
    save("a.jsonl", [{"messages": [say("system", "s"), say("user", "Where?"), ANSWER], "session": 1}, *numbered([1])])
    prepare(split_by="session")
    (keys,) = (tmp_path / "out/history").iterdir()
    assert keys.stem.partition("-")[2] == "38bfb98f5b1fda3362a006a624df2e99"
