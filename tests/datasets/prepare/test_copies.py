import pytest

from tests.datasets import logs
from tests.datasets.chats import ANSWER, ASK, numbered, say


@pytest.fixture
def kept(save, prepare, rows_of):
    """The rows that are written, and the reasons for the others."""

    def run(rows, **given):
        report = prepare(sources=save("a.jsonl", rows), max_bad_share=1, **given)
        assert report.errors == []
        if "pairs_from" not in given:
            assert report.rows_in == len(rows) == report.rows_out + sum(report.dropped.values())
        return rows_of(report.splits["train"].uri), {why: rows for why, rows in report.dropped.items() if rows}

    return run


def answered(answer, question="How long?", **fields):
    return {"prompt": question, "completion": answer, **fields}


@pytest.mark.parametrize(
    ("technique", "row", "other"),
    [
        ("evaluation", {"query": "Sort.", "response": "def", "metadata": "[1]"}, {"metadata": "[2]"}),
        ("RLVR", {"prompt": [ASK], "extra_info": {"tests": 1}}, {"extra_info": {"tests": 2}}),
        ("AgentRFT", {"prompt": "Refund it.", "order_id": 1}, {"order_id": 2}),
        ("SFT", {"messages": [ASK, ANSWER]}, {"messages": [ASK, ANSWER | {"reasoning_content": "Hm."}]}),
        ("SFT", {"messages": [say("system", "a"), ASK, ANSWER]}, {"messages": [say("user", "a"), ASK, ANSWER]}),
    ],
)
def test_only_what_nothing_reads_makes_a_duplicate(kept, technique, row, other):
    assert kept([row, row | other, row | {"id": 7, "timestamp": 5}], technique=technique) == (
        [row, row | other],
        {"duplicates": 1},
    )


@pytest.mark.parametrize("technique", ["SFT", "evaluation"])
def test_a_vote_counts_against_every_copy_until_it_is_changed(kept, technique):
    rows = [
        *(answered("90 days", id=1), answered("90 days", id=1, vote="down"), answered("90 days", id=1)),
        *(answered("30 days", id=2, vote=-1), answered("30 days", id=2, vote="up")),
        *(answered("A week", id=n, vote=vote) for n, vote in [(3, "up"), (4, "up"), (5, "down")]),
    ]
    written, dropped = kept(rows, technique=technique)
    assert ([row["id"] for row in written], dropped) == ([2, 3], {"voted_down": 5, "duplicates": 1})


def test_an_edit_replaces_the_row_with_its_id_and_prompt(kept):
    rows = [answered("90 days", id=1), answered("Lima", "Where?", id=1), answered("30 days", id="1")]
    assert kept(rows) == (rows[1:], {"edited": 1})


def test_only_the_longest_good_call_of_a_chat_is_learned(kept):
    chat = [say(role, f"{role} {n}") for n in range(4) for role in ("user", "assistant")]
    calls = [{"messages": chat[:end]} for end in (2, 4, 6, 8)]
    assert kept(calls[::-1]) == ([calls[3]], {"continued": 3})
    assert kept([*calls[:3], calls[3] | {"vote": "down"}]) == ([calls[2]], {"continued": 2, "voted_down": 1})
    # The longer calls would teach the bad answer.
    assert kept([calls[0], calls[1] | {"vote": "down"}, *calls[2:]]) == ([calls[0]], {"voted_down": 3})
    assert kept(calls, technique="evaluation") == (calls, {})


def test_a_golden_question_is_dropped_however_and_wherever_it_is_asked(kept, save, prepare):
    golden = save("golden.csv", "query,response\nquestion 1?,a\nQUESTION 2,b\n")
    later = {"messages": [ASK, ANSWER, say("user", "Question 2"), ANSWER]}
    assert kept([*numbered(range(4)), later], exclude=golden) == (numbered([0, 3]), {"excluded": 3})
    broken = prepare(sources=save("b.jsonl", numbered([1])), exclude=save("c.jsonl", [{"text": "Question 1"}]))
    assert "exclude cannot be read whole" in broken.errors[0]


@pytest.mark.parametrize("nova", [None, True])
def test_good_and_bad_answers_to_one_prompt_become_pairs(kept, prepare, tmp_path, nova):
    rows = [
        answered("30 days", liked=True),
        {"messages": [say("user", "How long?"), say("assistant", "No idea")], "liked": "👎"},
        answered("A month", liked=1),
        answered("Soon", id=1, liked="up"),
        answered("Soon", id=1, liked="down"),
        answered("Never", liked=-1),
        answered("Lima", "Where?", liked="up"),
        answered("Later"),
    ]
    pairs, dropped = kept(rows, technique="DPO", pairs_from="liked", nova=nova)
    words = {"30 days", "A month"}, {"No idea", "Soon", "Never"}
    sides = [pair["messages"][-1]["candidates"] if nova else (pair["chosen"], pair["rejected"]) for pair in pairs]
    for side in (0, 1):
        assert {word for word in set.union(*words) for both in sides if word in str(both[side])} == words[side]
    assert (len(pairs), dropped) == (3, {"duplicates": 1, "unpaired": 2})
    assert "1 good answer, 0 bad answers and 1 row" in prepare(technique="DPO", pairs_from="liked").warnings[-1]


def test_stars_are_not_taken_for_votes(save, prepare):
    save("a.jsonl", [answered("a", stars=1), answered("b", stars=0), answered("c", stars=5)])
    assert "holds '5', which is neither" in prepare(technique="DPO", pairs_from="stars").errors[0]


@pytest.mark.parametrize("log", logs.LOGS)
def test_a_cut_off_reply_is_not_learned_from_a_later_call(kept, log):
    save, cut_off = logs.LOGS[log]
    start, go_on = [ASK, ANSWER, say("user", "And Quito?")], [say("user", "Go on"), say("assistant", "ador")]
    other = [say("user", "And Cuenca?"), say("assistant", "In Ecu"), *go_on]
    written, dropped = kept(
        [
            save([say("system", "It is later."), *start, say("assistant", "In Ecu"), *go_on], []),
            save([*start, say("assistant", "In Ecu\n") | {"reasoning_content": "Hm."}], [], cut_off),
            save(start[:2], []),
            save(other, []),
        ]
    )
    assert ([row["messages"] for row in written], dropped) == ([start[:2], other], {"cut_off": 1, "after_cut_off": 1})


def test_a_row_that_is_only_a_vote_counts_for_the_row_that_it_names(kept, prepare):
    rows = [
        {"id": 9, "trace_id": "t", "vote": "down", "comment": "Wrong", "user_id": "ana"},
        *(answered("90 days", id=1), {"id": 1, "vote": "down"}, answered("30 days", id=1)),
        *(answered("Lima", "Where?", id=2), {"id": "2", "vote": -1}, {"id": 2, "thumbs_up": True, "timestamp": 5}),
        *(answered("Ana", "Who?", id=3), answered("Ana", "Who?"), {"id": 3, "feedback": "bad", "prompt": ""}),
        answered("Now", "When?", traceId="t"),
        *({"id": 8, "vote": "up"}, {"id": 1, "vote": "down", "Ticket": "Not a vote"}),
    ]
    assert kept(rows) == (rows[3:5], {"votes": 6, "edited": 1, "voted_down": 3, "bad": 1})
    assert "Ignored 1 vote whose id matches no row." in prepare(max_bad_share=1).warnings


@pytest.mark.parametrize("word", ["thumbs-up", "ThumbsUp"])
def test_a_thumbs_up_in_any_spelling_takes_back_a_thumbs_down(kept, word):
    rows = [answered("Soon", id=1), {"id": 1, "vote": "thumbs-down"}, {"id": 1, "vote": word}]
    assert kept(rows) == (rows[:1], {"votes": 2})


def test_votes_in_rows_of_their_own_make_pairs(kept):
    rows = [answered("Soon", id=1), answered("Never", id=2), {"id": 2, "liked": False}, {"id": 1, "liked": True}]
    (pair,), dropped = kept(rows, technique="DPO", pairs_from="liked")
    assert ([pair[side][-1]["content"] for side in ("chosen", "rejected")], dropped) == (
        ["Soon", "Never"],
        {"votes": 2},
    )


def test_a_spreadsheets_votes_count_in_any_case(save, prepare, rows_of):
    save("a.csv", "ID,Prompt,Completion,Thumbs Up\n1,a,b,FALSE\n2,c,d,TRUE\n3,e,f,\n3,,,FALSE\n")
    report = prepare(max_bad_share=1)
    assert rows_of(report.splits["train"].uri) == [{"id": 2, "prompt": "c", "completion": "d", "thumbs_up": True}]
