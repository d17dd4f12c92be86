import json
import zipfile
from pathlib import Path

import pytest

ROWS = [{"query": f"{number} + 1?", "response": str(number + 1)} for number in range(20)]


@pytest.fixture
def trial(agentrft, tmp_path, monkeypatch, local_sagemaker):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    def run(body, *options, head="", dataset="rows.jsonl"):
        Path("rewards.py").write_text(f"{head}\ndef score(row, answer):\n    {body}\n")
        return agentrft("reward", "test", "rewards:score", "--dataset", dataset, *options)

    yield run
    assert local_sagemaker.calls == []


def test_a_sound_reward_passes_without_aws_and_its_prints_show(trial):
    result = trial("print('saw', answer); return answer == row['response']")
    assert (result.code, "warning" in result.out) == (0, False)
    assert result.out.startswith("Packed rewards.py\nprinted: saw 1\n")
    assert result.out.count("the ground truth scores 1, and a wrong answer scores 0") == 8


@pytest.mark.parametrize(
    ("body", "code", "findings"),
    [
        ("raise RuntimeError('x')", 1, ["rows.jsonl, line 1", '"0 + 1?"', 'rewards.py", line 3, in score', "Error: x"]),
        ("return float(answer)", 1, ["Answer: 'I do not know.'", "ValueError"]),
        ("return 'good'", 1, ["must return a finite number, or a dict of them, not 'good'"]),
        ("return {'a': float('nan')}", 1, ["must return a finite number"]),
        ("pass", 1, ["not None"]),
        ("raise SystemExit", 1, ["Runtime exited"]),
        ("return 1", 0, ["NO HIGHER THAN A WRONG ANSWER on 8 of 8 rows"]),
        ("return answer != row['response']", 0, ["(on average 0 against 1)"]),
        ("return answer.startswith('<think>')", 0, ["scores 1, and a wrong answer scores 1, written as '<think>"]),
        ("return answer.isdigit()", 0, ["NO HIGHER"]),
        ("return answer.split()[-1] == row['response']", 0, ["answers with nothing", "IndexError"]),
        ("return {'right': answer == row['response'], 'short': 1}", 0, ["the mean of right, short"]),
    ],
)
def test_faults_are_reported(trial, body, code, findings):
    result = trial(body)
    assert result.code == code
    assert [finding for finding in findings if finding not in result.out] == []


@pytest.mark.parametrize("form", ["#### %s", "\\boxed{%s}", "<answer>%s</answer>"])
def test_a_reward_that_wants_a_usual_form_is_not_warned_of(trial, form):
    report = trial(f"return {form!r} % row['response'] in answer", "--json").json
    assert (report["warnings"], {(row["right"], row["form"]) for row in report["rows"]}) == ([], {(1, form)})


def test_a_dag_files_function_must_score_there_as_in_the_zip(trial):
    head, body = "import random\nfrom airflow.sdk import DAG", "print('hello'); return random.random()"
    assert "set repeatable=False" in trial(body, "--json", head=head).json["errors"][0]
    assert trial(body, "--no-repeatable", head=head).code == 0


def test_two_ground_truths_are_warned_of(trial):
    row = {"prompt": "1 + 1?", "reward_model": {"ground_truth": "2"}, "extra_info": {"answer": "It is 2."}}
    Path("rows.jsonl").write_text(json.dumps(row))
    assert "extra_info.answer that differs" in trial("return answer == row['ground_truth']").out


def test_a_reward_that_hangs_times_out(trial):
    result = trial("time.sleep(60)", "--timeout", 2, head="import time")
    assert (result.code, "line 1" in result.out, "timed out after 2.00 seconds" in result.out) == (1, True, True)


def test_the_function_sees_neither_this_machines_packages_nor_its_settings(trial, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "here only")
    assert "KeyError: 'GRADER_KEY'" in trial("pass", head="import os; KEY = os.environ['GRADER_KEY']").out
    assert "No module named 'jinja2'" in trial("__import__('jinja2')").out
    assert "imports jinja2, which Lambda would lack" in trial("import jinja2").mistake(2)


def test_the_odd_row_is_tried(trial):
    Path("odd.jsonl").write_text("\n".join(map(json.dumps, [*ROWS, {"query": "No answer?"}])))
    assert "odd.jsonl, line 21" in trial("return answer == row['response']", dataset="odd.jsonl").out


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        ('{"Query": "Ça?", "Response": "é"}\r\n\r\n', "utf-16", []),
        ('[{"query": "Ça?", "response": "é"}]', "utf-8-sig", []),
        ("query;response\r\nÇa?;é\r\n", "cp1252", ["--encoding", "cp1252"]),
    ],
)
def test_files_as_people_save_them(trial, text, encoding, options):
    Path("saved").write_text(text, encoding)
    result = trial("return answer == row['response'] == '\\xe9'", "--json", *options, dataset="saved")
    assert [(row["right"], row["wrong"]) for row in result.json["rows"]] == [(1, 0)]


def test_requirements_are_installed_by_pip(trial):
    with zipfile.ZipFile("grader-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("grader.py", "def same(a, b): return a == b")
        wheel.writestr("grader-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: grader\nVersion: 1.0\n")
        wheel.writestr("grader-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("grader-1.0.dist-info/RECORD", "")
    Path("base.txt").write_text("./grader-1.0-py3-none-any.whl\n")
    Path("requirements.txt").write_text("# Pinned\r\n--no-index\r\n-r base.txt\r\n", "utf-16")

    result = trial(
        "return same(answer, row['response'])", "--requirements", "requirements.txt", head="from grader import same"
    )

    assert (result.code, "the ground truth scores 1" in result.out) == (0, True), result


def test_mistakes_in_the_command(trial, agentrft):
    assert "does not exist" in trial("return 1", dataset="none.jsonl").mistake(2)
    Path("bad.jsonl").write_text("{'query': 1}")
    assert "bad.jsonl, line 1: this is a Python dict" in trial("return 1", dataset="bad.jsonl").mistake(2)
    assert "not valid Python" in trial("return (").mistake(2)
    trial("return 1")
    for target, message in {
        "rewards": "as module:function",
        "no_such:score": "There is no no_such in",
        "rewards:scroe": "has no scroe at its top level. It defines score.",
    }.items():
        assert message in agentrft("reward", "test", target, "--dataset", "rows.jsonl").mistake(2)


@pytest.mark.parametrize("ending", ["raise ValueError", "raise SystemExit"])
def test_what_a_failing_reward_printed_is_shown(trial, ending):
    result = trial(f"print('so far so good'); {ending}")
    assert (result.code, "printed: so far so good\nerror:" in result.out) == (1, True)


def test_what_the_operator_would_refuse_is_refused(trial, agentrft):
    assert "Use one that Python knows" in trial("return 1", "--encoding", "nope").mistake(2)
    assert "name is empty" in trial("return 1", dataset="").mistake(2)
    assert "duplicate argument" in trial("return 1", head="def helper(a, a): pass").mistake(2)
    Path("own.py").write_text("def handler(event, context): return 1")
    assert "is a Lambda handler" in agentrft("reward", "test", "own:handler", "--dataset", "rows.jsonl").out


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1 + 1?", "completion": "2", "messages": None},
        {"prompt": [{"role": "user", "content": "1 + 1?"}], "response": "2", "extra_info": '{"index": 0}'},
    ],
)
def test_a_null_or_text_where_a_structure_could_be_is_passed_over(trial, row):
    Path("rows.jsonl").write_text(json.dumps(row))
    assert "the ground truth scores 1" in trial("return answer == row['ground_truth']").out


def test_json_can_hold_half_an_emoji(trial):
    Path("cut.jsonl").write_text('{"query": "Hi \\ud83d", "response": "Hello"}')
    result = trial("raise ValueError", "--json", dataset="cut.jsonl")
    assert (result.code, "Hi \ud83d" in result.json["errors"][0]) == (1, True)
