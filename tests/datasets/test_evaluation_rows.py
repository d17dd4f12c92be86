import pytest

from airflow_agentrft.datasets import check_dataset
from tests.datasets.chats import ANSWER, ASK, NOVA_ANSWER, NOVA_ASK, VERSION, calls, result, say

SCORER = "arn:aws:sagemaker:us-east-1:123456789012:hub-content/hub/JsonDoc/resolved/1.0.0"
THANKS, SYSTEM = say("user", "Thanks!"), say("system", "Be brief.")


@pytest.mark.parametrize("scorer", [None, SCORER])
@pytest.mark.parametrize(
    "turns",
    [
        [ANSWER, THANKS],
        [ANSWER, THANKS, calls("a")],
        [ANSWER, THANKS, calls("a"), result("a")],
        [calls("a") | {"content": ANSWER["content"]}],
    ],
)
def test_a_chat_is_cut_back_to_its_last_assistant_text(check, rows_of, turns, scorer):
    report = check([{"messages": [ASK, *turns], "id": 1}], "evaluation", scorer=scorer, convert=False)
    assert (rows_of(report.usable_uri), list(report.lost.values())) == ([{"messages": [ASK, ANSWER], "id": 1}], [1])


def test_a_prompt_with_a_reference_answer_is_not_cut(check):
    report = check([{"messages": [ASK, ANSWER, ASK], "reference_answer": "Peru"}], "evaluation", scorer=SCORER)
    assert (report.warnings, report.usable_uri) == ([], report.source)


def test_rows_with_no_truth_are_left_out_only_for_a_scorer(check, rows_of):
    rows = [{"messages": chat} for chat in ([ASK, ANSWER], [ASK, calls("a")], [say("assistant", "Hello."), ASK])]
    report = check(rows, "evaluation", scorer=SCORER)
    assert (rows_of(report.usable_uri), report.rows, report.left_out) == (rows[:1], 1, {"no_ground_truth": 2})
    assert check(rows, "evaluation").rows == 3


def test_a_users_own_scorer_may_need_no_truth_at_all(check):
    report = check([{"query": "Write a haiku."}], "evaluation", scorer=SCORER)
    assert (report.errors, report.rows, "holds no ground truth" in report.warnings[0]) == ([], 1, True)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "query": ASK["content"], "response": "In Peru"},
        {"system": "Be brief.", "prompt": ASK["content"], "completion": "In Peru"},
        {"messages": [SYSTEM, ASK, ANSWER, THANKS]},
        {"chosen": [SYSTEM, ASK, ANSWER], "rejected": [SYSTEM, ASK, say("assistant", "In Chile")]},
        {"prompt": [SYSTEM, ASK], "reward_model": {"style": "rule", "ground_truth": "In Peru"}},
        VERSION | {"system": [{"text": "Be brief."}], "messages": [NOVA_ASK, NOVA_ANSWER]},
    ],
)
def test_a_scorer_of_nova_gets_its_one_form(check, rows_of, row):
    copy = check([row | {"language": "es"}], "evaluation", scorer=SCORER, nova=True, convert=False).usable_uri
    assert rows_of(copy) == [{"messages": [SYSTEM, ASK], "reference_answer": "In Peru", "language": "es"}]
    assert check_dataset(copy, "evaluation", scorer=SCORER, nova=True).warnings == []


def test_a_scorer_of_nova_cannot_read_tool_calls(check):
    rows = [{"messages": [ASK, calls("a"), result("a"), ANSWER]}]
    assert "takes only plain text" in check(rows, "evaluation", scorer=SCORER, nova=True).errors[0]


@pytest.mark.parametrize("row", [{"messages": [ASK, ANSWER, THANKS]}, {"query": "a", "response": "No idea."}])
def test_an_answer_that_was_voted_down_is_no_ground_truth(check, row):
    assert check([row, row | {"feedback": "down"}], "evaluation").unfit_rows == 1
