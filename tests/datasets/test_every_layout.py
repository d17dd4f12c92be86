"""Whatever layout and file format a chat was saved in, each target gets the same row."""

import csv
import io
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.schema import Schema
from tests.datasets import logs
from tests.datasets.chats import ANSWER, ASK, TOOLS, calls, say

TEXTS = st.text('ab é注"\\\n,{[', min_size=1, max_size=8).filter(str.strip)
NUMBERS = st.sampled_from([0, 1, -3, 1.5, 1e-07])
ARGUMENTS = st.builds(lambda city, zoom: {"city": city} | zoom, TEXTS, st.just({}) | st.builds(dict, zoom=NUMBERS))
#: A row's own fields. Each row may lack each of them.
FIELDS = st.fixed_dictionaries(
    {},
    optional={
        "turn": NUMBERS,
        "resolved": st.booleans(),
        "tags": st.lists(TEXTS, max_size=2),
        "zip": st.sampled_from(["007", "1.10", "+1", "1e3", "1_000", " 1", "-0", "NaN", "\u0667", "9" * 19]),
    },
)


@st.composite
def chats(draw):
    def answer(message):
        return message | ({"reasoning_content": draw(TEXTS)} if draw(st.booleans()) else {})

    messages, tools = [say("system", draw(TEXTS))] if draw(st.booleans()) else [], draw(st.sampled_from([[], TOOLS]))
    for turn in range(draw(st.integers(1, 2))):
        messages.append(say("user", draw(TEXTS)))
        if tools and (ids := [f"c{turn}{n}" for n in range(draw(st.integers(0, 2)))]):
            made = calls(*ids, arguments=json.dumps(draw(ARGUMENTS), ensure_ascii=False))
            messages.append(answer(made | {"content": draw(st.just("") | TEXTS)}))
            messages += [say("tool", draw(TEXTS)) | {"tool_call_id": id_} for id_ in ids]
        messages.append(answer(say("assistant", draw(TEXTS))))
    return messages, tools


class Strict:
    gave_up = False

    def add_bad_row(self, place, error, line):
        pytest.fail(f"{error.field} {error}: {line}")

    def add_doubts(self, place, doubts, line, example):
        pytest.fail(f"{doubts}: {line}")


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def columns(rows):
    return list(dict.fromkeys(name for row in rows for name in row))


def table(rows):
    writer = csv.DictWriter(file := io.StringIO(), columns(rows))
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    return file.getvalue().encode()


def columnar(rows):
    parquet.write_table(pyarrow.table({k: [row.get(k) for row in rows] for k in columns(rows)}), file := io.BytesIO())
    return file.getvalue()


def examples(content, technique="SFT", nova=False, name="a.jsonl", **options):
    intake = Intake(name, ReadOptions(Schema.named(technique), nova, convert=True, **options), Strict())
    return [example for batch in intake.batches(io.BytesIO(content)) for example in batch]


def written(*arguments, **options):
    return [json.loads(example.line) for example in examples(*arguments, **options)]


@settings(max_examples=40)
@given(chats())
def test_every_layout_gives_each_target_the_whole_chat(chat):
    messages, tools = chat
    saved = jsonl([save(*chat) for save in logs.LAYOUTS.values()])
    plain = logs.filled(messages=messages, tools=tools)
    for technique, nova, row in [("SFT", False, plain), ("SFT", True, logs.nova(*chat)), ("evaluation", None, plain)]:
        found = dict(zip(logs.LAYOUTS, written(saved, technique, nova), strict=True))
        assert found == dict.fromkeys(logs.LAYOUTS, row)
    # These decide a row's duplicates and its split.
    keys = {(*example.texts, *example.questions) for nova in (False, True) for example in examples(saved, nova=nova)}
    assert len(keys) == 1


@settings(max_examples=15)
@given(chats())
def test_every_log_gives_a_judge_the_prompt_without_the_reply(chat):
    messages, tools = chat
    saved = jsonl([save(*chat) for save, _ in logs.LOGS.values()])
    for nova, field in [(False, "prompt"), (True, "messages")]:
        assert written(saved, "RLAIF", nova) == [logs.filled(**{field: messages[:-1]}, tools=tools)] * len(logs.LOGS)


@settings(max_examples=15)
@given(chats())
def test_every_layout_of_a_pair_reaches_nova_and_comes_back(chat):
    (*prompt, good), tools = chat
    bad = say("assistant", "No idea.")
    pair = logs.filled(chosen=[*prompt, good], rejected=[*prompt, bad], tools=tools)
    layouts = [
        pair,
        pair | {"prompt": prompt},
        pair | {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        logs.sharegpt(prompt, tools) | {"chosen": good, "rejected": bad},
        {"input": logs.filled(messages=prompt, tools=tools), "preferred_output": [good], "non_preferred_output": [bad]},
    ]
    assert written(jsonl(written(jsonl(layouts), "DPO", nova=True)), "DPO") == [pair] * len(layouts)


# A collector writes OTLP only as JSON, and a Parquet column cannot hold text in one row and blocks in the next.
@pytest.mark.parametrize("layout", [name for name in logs.LAYOUTS if name not in ("OTLP", "Anthropic's blocks")])
@settings(max_examples=6)
@given(st.lists(st.tuples(chats(), FIELDS), min_size=2, max_size=3))
def test_a_files_format_adds_nothing(layout, some_chats):
    rows = [logs.LAYOUTS[layout](*chat) | ({} if layout == "Nova" else fields) for chat, fields in some_chats]
    rows[0] |= {} if layout == "Nova" else {"language": "es"}
    for nova in (False, True):
        wanted = written(jsonl(rows), nova=nova)
        assert written(table(rows), nova=nova, name="a.csv") == wanted
        assert written(columnar(rows), nova=nova, name="a.parquet") == wanted


@pytest.mark.parametrize(
    ("technique", "rows"),
    [
        ("SFT", [{"prompt": "a", "completion": '{"b": 1}', "system": "s"}, {"messages": [ASK, ANSWER]}]),
        ("SFT", [{"instruction": "a", "input": "b", "output": "[1]"}, {"instruction": "c", "output": "d"}]),
        ("SFT", [{"prompt": "1", "completion": "2", "id": 7, "zip": code, "tags": [1]} for code in ("7", "007")]),
        ("RLVR", [{"prompt": [ASK], "reference_answer": "42", "expected": "true", "level": n} for n in (1, 2.5)]),
        ("DPO", [{"prompt": "a", "chosen": [ANSWER], "rejected": [say("assistant", "b")]}]),
        ("RLVR", [{"prompt": [ASK], "reward_model": {"ground_truth": "1"}, "extra_info": {n: 1}} for n in "ab"]),
        ("evaluation", [{"query": "a", "response": "b", "metadata": {"inputs": ["1"]}}, {"query": "c"}]),
    ],
)
def test_a_files_format_adds_nothing_for_any_technique(technique, rows):
    wanted = written(jsonl(rows), technique)
    assert (written(table(rows), technique, name="a.csv"), written(columnar(rows), technique)) == (wanted, wanted)


def test_a_column_is_text_if_one_cell_of_any_file_is(check, rows_of, tmp_path):
    rows = [{"prompt": "a" * 99, "completion": "b", "id": n, "zip": "007" if n == 999 else str(n)} for n in range(1000)]
    assert written(table(rows), name="a.csv") == rows
    check(table(rows[:5]), name="a.csv")
    check(table(rows[-1:]), name="b.csv")
    assert rows_of(check_dataset(str(tmp_path / "source"), "SFT", destination=str(tmp_path / "c")).usable_uri) == [
        *rows[:5],
        rows[-1],
    ]


def test_a_tools_schema_says_what_parquet_cannot_and_other_guesses_are_counted(check, rows_of):
    def row(name, arguments):
        kinds = {"zoom": {"type": ["number"]}, "page": {"type": ["integer", "null"]}}
        schema = {"properties": kinds, "required": ["page"] * (name == "strict")}
        return logs.nova(
            [ASK, calls("a", name=name, arguments=json.dumps(arguments))],
            [{"function": {"name": name, "description": "Looks up", "parameters": schema}}],
        )

    rows = [row("strict", {"zoom": 1.5, "page": None}), row("strict", {"page": 2}), row("loose", {"zoom": 1})]
    report = check(columnar(rows), name="a.parquet")
    assert json.dumps(rows_of(report.usable_uri)) == json.dumps(rows)
    assert {part.partition(" in ")[0]: n for part, n in report.lost.items()} == {
        "a null": 1,
        "the .0 of a whole number": 1,
    }


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
        yield value, key
        yield from places(value[key])


class Counting:
    gave_up, bad = False, 0

    def add_bad_row(self, place, error, line):
        self.bad += 1

    def add_doubts(self, place, doubts, line, example):
        return True


@pytest.mark.parametrize("layout", logs.LAYOUTS)
def test_a_damaged_record_is_kept_or_counted_and_never_crashes(layout):
    thought = {"reasoning_content": "Hm."}
    messages = [say("system", "s"), ASK, calls("a") | thought, say("tool", "b") | {"tool_call_id": "a"}, ANSWER]
    row, lines = json.loads(json.dumps(logs.LAYOUTS[layout](messages, TOOLS))), []
    for holder, key in places(row):
        kept = holder[key]
        for holder[key] in (None, "", "x", 7, [], [7], [{}], {}, {"x": []}):
            lines.append(json.dumps(row).encode())
        holder[key] = kept
    for technique, nova in [("SFT", False), ("SFT", True), ("RLVR", True), ("DPO", None), ("evaluation", True)]:
        reading = ReadOptions(Schema.named(technique), nova, convert=True, scorer="arn")
        intake = Intake("a.jsonl", reading, findings := Counting())
        good = intake.examples(range(len(lines)), lines)
        assert len(good) + findings.bad + intake.left_out.total() == len(lines)
