import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from airflow_agentrft.datasets import check_dataset
from tests.datasets import logs
from tests.datasets.chats import ANSWER, ASK, NOVA_ANSWER, NOVA_ASK, VERSION, calls, say

CHAT = [ASK, ANSWER]
REQUEST, REPLY = logs.completions(CHAT, [])
GOOD = logs.exchange(REQUEST, REPLY)


@pytest.mark.parametrize("log", logs.LOGS)
def test_a_cut_off_call_is_counted_and_who_called_stays_out(check, rows_of, log):
    save, cut_off = logs.LOGS[log]
    report = check([save(CHAT, []), save([ASK, say("assistant", "In Pe")], [], cut_off)])
    assert (rows_of(report.usable_uri), report.left_out) == ([{"messages": CHAT}], {"cut_off": 1})
    assert report.lost == {"the log's other fields, which may say who called": 1}
    assert "Left out: 1 row whose reply was cut off." in report.warnings


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (logs.exchange(REQUEST, {"error": {"message": "Rate limit"}}), "failed"),
        (logs.exchange(REQUEST, None), "failed"),
        (logs.exchange(REQUEST, {"status_code": 500, "body": {}}), "failed"),
        ({"messages": [ASK, ANSWER, ASK], "error": "Timeout"}, "failed"),
        (logs.exchange(*logs.completions(CHAT, [], "content_filter")), "failed"),
        (logs.bedrock(*logs.converse(CHAT, [], "guardrail_intervened")), "failed"),
        (logs.bedrock(REQUEST, None) | {"errorCode": "ThrottlingException"}, "failed"),
        (logs.litellm(REQUEST, {}) | {"status": "failure"}, "failed"),
        (logs.langfuse(REQUEST, "Timeout") | {"level": "ERROR"}, "failed"),
        (logs.span(CHAT, []) | {"status": {"code": 2}}, "failed"),
        (logs.bedrock({"inputText": "Lima"}, {"embedding": [0.1]}), "not_a_chat"),
        (logs.litellm(REQUEST, {}) | {"call_type": "aembedding"}, "not_a_chat"),
        (logs.langfuse(REQUEST, REPLY) | {"type": "SPAN"}, "not_a_chat"),
        ({"spanId": "1", "attributes": {"http.method": "GET"}}, "not_a_chat"),
        (logs.bedrock(REQUEST, REPLY) | {"input": {"inputBodyS3Path": "s3://logs/data/a.json.gz"}}, "incomplete"),
        (
            logs.exchange({"input": "Why?", "previous_response_id": "r"}, logs.responses(CHAT, [])[1]),
            "incomplete",
        ),
        (logs.litellm({"messages": [say("user", "redacted-by-litellm")]}, REPLY), "incomplete"),
    ],
)
def test_a_call_with_nothing_to_learn_is_left_out(check, record, reason):
    report = check([GOOD, record])
    assert (report.errors, report.rows, report.left_out) == ([], 1, {reason: 1})


def events(*texts):
    deltas = [{"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}} for text in texts]
    start = {"type": "content_block_start", "content_block": {"type": "text", "text": ""}}
    return [{"type": "message_start"}, start, *deltas, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]


PREFILLED = [ASK, say("assistant", "In"), say("assistant", " Peru")]
GENERATION = logs.langfuse([ASK], ANSWER) | {"traceId": "t"}


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (logs.bedrock(*logs.anthropic(PREFILLED, [])), {}),
        (logs.bedrock(*logs.converse(PREFILLED, [])), {}),
        (logs.litellm(*logs.completions(PREFILLED, [])) | {"model": "claude-sonnet"}, {}),
        (logs.bedrock(logs.anthropic(CHAT, [])[0], events("In ", "Peru")), {}),
        ({"messages": [ASK], "response": "In Peru"}, {}),
        ({"messages": [ASK]} | REPLY, {}),
        ({"TYPE": "generation", "Input ": [ASK], "OUTPUT": ANSWER, "Trace ID": "t"}, {"trace_id": "t"}),
        ({"conversations": [{"from": "human", "value": ASK["content"], "role": None}, ANSWER]}, {}),
        ({"input": ASK["content"], "output": logs.responses(CHAT, [])[1]["output"]}, {}),
        ({"type": "GENERATION", "input": ASK["content"], "output": "In Peru"}, {}),
        ({"trace": {"sessionId": "s"}, "observations": [GENERATION]}, {"session_id": "s", "trace_id": "t"}),
        (GOOD | {"language": "es", "clientIp": "x", "origin": "10.0.0.1", "headers": {}}, {"language": "es"}),
        (logs.exchange({"messages": [ASK | {"name": "Ana"}]}, REPLY), {}),
    ],
)
def test_a_call_gives_its_chat(check, rows_of, record, fields):
    assert rows_of(check([record]).usable_uri) == [{"messages": CHAT} | fields]


def test_a_mapped_log_is_not_taken_for_novas_form_and_keeps_no_caller(check, rows_of):
    record = logs.bedrock(REQUEST, REPLY) | {"prompt": "a", "completion": "b"}
    (row,) = rows_of(check([record], nova=False).usable_uri)
    assert (row["prompt"], row["completion"], logs.CALLER in json.dumps(row)) == ("a", "b", False)


@pytest.mark.parametrize(
    ("record", "technique", "message"),
    [
        (logs.exchange(*logs.completions(PREFILLED, [])), "SFT", "could be a prefill or an earlier answer"),
        (GOOD | {"output": "In Chile"}, "SFT", "the reply could be any of"),
        (logs.bedrock(REQUEST, REPLY) | logs.capture(REQUEST, REPLY), "SFT", "the row could be any of"),
        ({"custom_id": "1", "response": {"status_code": 200, "body": REPLY}}, "SFT", "Join it to the input file"),
        (logs.exchange({"input": [ASK, {"type": "custom_tool_call"}]}, REPLY), "SFT", "which a chat cannot hold"),
        (GOOD, "DPO", "`pairs_from`"),
        ({"messages": CHAT}, "RLVR", "could be the ground truth or part of the prompt"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(check, record, technique, message):
    assert message in check([record], technique).errors[0]


@pytest.mark.parametrize("layout", sorted(logs.LAYOUTS.keys() - {"messages", "Nova"}))
def test_a_trainer_refuses_a_layout_and_says_what_converts_it(check, layout):
    (error,) = check([logs.LAYOUTS[layout]([ASK, calls("a")], [])], convert=False).errors
    assert "`agentrft prepare` converts it" in error


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_survives_under_each_name(check, rows_of, name):
    row = logs.sharegpt([ASK, ANSWER | {name: "Hm."}], [])
    assert rows_of(check([row]).usable_uri) == [{"messages": [ASK, ANSWER | {name: "Hm."}]}]
    assert rows_of(check([row], nova=True).usable_uri) == [logs.nova([ASK, ANSWER | {"reasoning_content": "Hm."}], [])]


def test_what_novas_form_cannot_hold_is_counted(check, rows_of):
    report = check([{"messages": [ASK | {"name": "Ana"}, ANSWER], "id": 1}] * 2, nova=True)
    assert rows_of(report.usable_uri) == [VERSION | {"messages": [NOVA_ASK, NOVA_ANSWER]}] * 2
    assert {part.partition(",")[0]: rows for part, rows in report.lost.items()} == {
        "the field 'id'": 2,
        "a message's 'name'": 2,
    }


def test_a_logged_picture_gets_the_form_that_chat_templates_read(check, rows_of):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 64}}
    (row,) = rows_of(check([logs.exchange({"messages": [say("user", [picture])]}, REPLY)]).usable_uri)
    assert row["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'A' * 64}"}}
    ]


def test_a_chat_in_json_text_is_read_as_a_chat_and_a_trainer_warns_of_it(check, rows_of):
    row = {"prompt": json.dumps([ASK]), "completion": json.dumps(ANSWER)}
    assert rows_of(check([row]).usable_uri) == [{"prompt": [ASK], "completion": [ANSWER]}]
    assert "holds a chat as JSON text" in check([row], convert=False).warnings[0]


SCORED = {
    "messages": [ASK],
    "answer": "Peru",
    "ground_truth": "In Peru",
    "scores": {"r": 1},
    "query": "a",
    "id": 1,
}


@pytest.mark.parametrize(
    ("technique", "row"),
    [
        ("SFT", {"messages": [ASK, say("assistant", "Peru")], "ground_truth": "In Peru", "scores": {"r": 1}}),
        ("evaluation", {"messages": CHAT}),
        ("RLVR", {"prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "In Peru"}}),
    ],
)
def test_an_evaluations_rows_are_a_source(check, rows_of, technique, row):
    assert rows_of(check([SCORED], technique).usable_uri) == [row | {"id": 1}]
    prepared_for_sft = rows_of(check([SCORED], "SFT").usable_uri)
    assert check(prepared_for_sft, "SFT", convert=False).errors == []
    if technique != "SFT":
        assert rows_of(check(prepared_for_sft, technique).usable_uri) == [row | {"id": 1}]


def otel_ending(reasons):
    return {
        "gen_ai.input.messages": [ASK],
        "gen_ai.output.messages": [say("assistant", "In")],
        "gen_ai.response.finish_reasons": reasons,
    }


BLOCKED = {"content": [{"type": "text", "text": "Sorry"}], "stop_reason": "end_turn"}
GUARDRAIL = {"amazon-bedrock-guardrailAction": "INTERVENED"}


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (logs.bedrock(REQUEST, BLOCKED | GUARDRAIL), "failed"),
        (logs.bedrock(REQUEST, [*events("Sorry"), GUARDRAIL]), "failed"),
        (logs.exchange(REQUEST, {"object": "error", "message": "Too long"}), "failed"),
        ({"messages": [ASK], "response": "Bad gateway", "status": 502}, "failed"),
        ({"messages": [ASK], "response": "Try again", "success": False}, "failed"),
        (otel_ending(["SAFETY"]), "failed"),
        (otel_ending('["MAX_TOKENS"]'), "cut_off"),
        ({"messages": [ASK, say("assistant", "In")], "finish_reason": "length"}, "cut_off"),
        ({"prompt": "Where?", "completion": "In", "stop_reason": "max_tokens"}, "cut_off"),
        (GENERATION | {"metadata": {"finish_reason": "length"}}, "cut_off"),
        (GENERATION | {"modelParameters": {"max_tokens": "64"}, "usageDetails": {"output": 64}}, "cut_off"),
        (GENERATION | {"output": "<truncated due to size exceeding limit>"}, "incomplete"),
        (logs.litellm({"messages": [say("user", "Wh... (litellm_truncated 900 chars)")]}, REPLY), "incomplete"),
        (logs.exchange({"input": "Why?", "prompt": {"id": "pmpt_1"}}, logs.responses(CHAT, [])[1]), "incomplete"),
    ],
)
def test_part_of_a_call_is_not_learned_as_a_whole_one(check, record, reason):
    report = check([GOOD, record])
    assert (report.errors, report.rows, report.left_out) == ([], 1, {reason: 1})


def test_a_tables_words_for_no_error_are_no_error(check):
    table = io.StringIO()
    cells = [[json.dumps(REQUEST), json.dumps(REPLY), error, "200.0"] for error in ("False", "null", "", "Timeout")]
    csv.writer(table).writerows([["request", "response", "error", "status_code"], *cells])
    report = check(table.getvalue(), name="log.csv")
    assert (report.rows, report.left_out) == (3, {"failed": 1})


def test_only_known_labels_of_your_own_log_are_kept(check, rows_of):
    labels = {"id": 1, "conversationId": "c", "topic": "maps", "created_at": "2026-01-31", "user_vote": "up"}
    callers = dict.fromkeys(("uid", "created_by", "sub", "login", "usuario", "device_id", "msisdn", "用户"), "ann")
    whole_chat = {"messages": CHAT, "user_id": "ann", "email": "ann@example.com", "shelf": 3}
    report = check([{"request": REQUEST, "response": REPLY} | labels | callers, whole_chat])
    assert rows_of(report.usable_uri) == [{"messages": CHAT} | labels, {"messages": CHAT, "shelf": 3}]
    assert report.lost == {"the log's other fields, which may say who called": 2}


def test_a_prefill_keeps_its_reasoning_and_an_answers_schema_is_counted(check, rows_of):
    prefill = say("assistant", "In") | {"prefix": True, "reasoning_content": "Lima. ", "name": "guide"}
    request = {"messages": [ASK, prefill], "response_format": {"json_schema": {"name": "place"}}}
    report = check([{"request": request, "response": say("assistant", " Peru") | {"reasoning_content": "So Peru."}}])
    assert rows_of(report.usable_uri) == [{"messages": [ASK, ANSWER | {"reasoning_content": "Lima. So Peru."}]}]
    assert set(report.lost) == {"a message's 'name'", "the JSON schema that the request set for its answer"}


def test_guarded_text_is_kept_and_a_results_json_type_is_counted(check, rows_of):
    messages = [
        say("user", [{"guardContent": {"text": {"text": "Where?"}}}]),
        say("assistant", [{"toolUse": {"toolUseId": "1", "name": "find", "input": {}}}]),
        say("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"in": "Peru"}}]}}]),
    ]
    report = check([{"request": {"messages": messages}, "response": REPLY}])
    [row] = rows_of(report.usable_uri)
    assert [message["content"] for message in row["messages"]] == ["Where?", "", '{"in": "Peru"}', "In Peru"]
    assert "the JSON type of a tool's result, which is written as text" in report.lost


def test_a_spans_attributes_may_be_a_parquet_map(check, rows_of):
    attributes = [("gen_ai.input.messages", json.dumps([ASK])), ("gen_ai.output.messages", json.dumps([ANSWER]))]
    column, file = pyarrow.array([attributes], pyarrow.map_(pyarrow.string(), pyarrow.string())), io.BytesIO()
    parquet.write_table(pyarrow.table({"span_id": ["1"], "attributes": column}), file)
    assert rows_of(check(file.getvalue(), name="spans.parquet").usable_uri) == [{"messages": CHAT}]


def chunks(*deltas, ending="stop"):
    ends = [{"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]}, {"choices": [], "usage": {}}]
    return [*({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas), *ends]


def sent(stream):
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in stream) + "data: [DONE]\n\n"


@pytest.mark.parametrize("saved", [list, json.dumps, sent])
def test_a_stream_is_joined(check, rows_of, saved):
    def call(index, **fields):
        return {"tool_calls": [{"index": index, **fields}]}

    words = [{"role": "assistant", "content": "In "}, {"content": "Peru"}]
    starts = [call(n, id=name, function={"name": "atlas", "arguments": '{"city"'}) for n, name in enumerate("ab")]
    ends = [call(n, function={"arguments": ': "Lima"}'}) for n in (1, 0)]
    created = {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    streams = [
        chunks(*words),
        events("In ", "Peru"),
        [created, {"type": "response.completed", "response": logs.responses(CHAT, [])[1]}],
        chunks(*starts, *ends, ending="tool_calls"),
        *(chunks(*words, ending="length"), chunks(*words)[:2], [created]),
        *(chunks({"refusal": "No"}), [*chunks(*words)[:2], {"error": {"message": "Overloaded"}}]),
    ]
    report = check([{"request": REQUEST, "response": saved(stream)} for stream in streams])
    assert [row["messages"] for row in rows_of(report.usable_uri)] == [CHAT] * 3 + [[ASK, calls("a", "b")]]
    assert report.left_out == {"cut_off": 3, "failed": 2}


@pytest.mark.parametrize("cut_off_file", ["a.jsonl", "c.jsonl"])
def test_a_clean_copy_lacks_the_calls_that_go_on_from_a_cut_off_reply(check, rows_of, tmp_path, cut_off_file):
    start = [ASK, say("assistant", "In Pe")]
    check([logs.exchange(*logs.completions(start, [], "length"))], name=cut_off_file)
    check([{"messages": [*start, say("user", "Go on"), say("assistant", "ru")]}, {"messages": CHAT}], name="b.jsonl")
    report = check_dataset(str(tmp_path / "source"), "SFT", destination=str(tmp_path / "copy"))
    assert (rows_of(report.usable_uri), report.rows) == ([{"messages": CHAT}], 1)
    assert report.left_out == {"cut_off": 1, "after_cut_off": 1}
