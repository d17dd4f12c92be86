"""Makes a chat of one logged call: a request and its reply, each in the form of any API that we know."""

from typing import Any

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Chat, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts import tools
from airflow_agentrft.datasets.layouts.fields import reach, take_truth
from airflow_agentrft.datasets.layouts.logs import outcomes, responses, streams
from airflow_agentrft.datasets.layouts.logs.callers import without_callers
from airflow_agentrft.datasets.layouts.logs.parts import with_content
from airflow_agentrft.datasets.layouts.messages import read_turns, with_system
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.rules import marks
from airflow_agentrft.datasets.schema import LeftOut, Row, RowError, Schema

#: Fields that users add to a vendor's record.
_ADDED = frozenset({*marks.FIELDS, "reward_model", "reference_answer", "language"})
#: Where each API takes the schema of an answer. The model was shown it, but a chat has no place for it.
_SCHEMAS = (
    ("response_format", "json_schema"),
    ("text", "format", "schema"),
    ("output_format", "schema"),
    ("output_config", "format"),
    ("outputConfig", "textFormat"),
)
_SCHEMA_FIELDS = frozenset(path[0] for path in _SCHEMAS)


def read_call(layout: str, row: Row, schema: Schema, request: Any, reply: Any, labels: Row, model: Any = None) -> Chat:
    """Raises `LeftOut` for a call that failed, was cut off, or is no chat.

    :param labels: the record's fields that may go into the training file, unless they say who called.
    """
    chat = Chat(row, {}, layout=layout)
    # Plain text stays text, even if it is a question or an answer in JSON.
    if type(request) is str and _is_request(parsed := parse_if_json(request)):
        request = parsed
    if type(reply) is str and is_reply(parsed := parse_if_json(reply)):
        reply = parsed
    answer, continues = _reply(reply, chat, schema)
    chat.turns = _request(request, chat)
    outcomes.check_whole(chat.turns if schema.is_rewarded else chat.turns + answer)
    if schema.rule == "preference":
        raise RowError(None, "a logged call has one answer, and DPO needs two. Pair them by votes, with `pairs_from`")
    prefill = chat.turns.pop() if chat.turns[-1].role == "assistant" and not chat.turns[-1].calls else None
    if not _ADDED.isdisjoint(row):
        labels = labels | {name: row[name] for name in row if name in _ADDED}
    chat.fields = without_callers(labels, chat, schema) if labels else {}
    if schema.is_rewarded:
        chat.truth, chat.form = take_truth(chat.fields), forms.LISTS
        chat.lost.append("the logged reply, since the model writes its own")
        if prefill:
            chat.lost.append("the request's prefill, since the model writes its own answer")
    else:
        if prefill:
            model = str(model or reach(request, "model")).lower()
            _join(prefill, answer[0], continues or "claude" in model or bool(reach(request, "continue_final_message")))
            _drop_marks(prefill, chat)
            if prefill.marks:
                answer[0].marks = prefill.marks | (answer[0].marks or {})
        chat.turns += answer
    for turn in chat.turns:
        if turn.marks:
            _drop_marks(turn, chat)
    return chat


def vendor_labels(chat_ids: dict[str, Any]) -> Row:
    """The ids that tie a vendor's records together. The None stands for the rest of the record, which is left out."""
    return {name: value for name, value in chat_ids.items() if value} | {"": None}


def is_reply(value: Any) -> bool:
    """Whether it is an API's reply, or the list of messages, items, choices or events in one."""
    if type(value) is list:
        return bool(value) and (responses.is_item(value[0]) or streams.is_stream(value) or is_reply(value[0]))
    match value:
        case {"choices": [{}, *_] | []} | {"role": "assistant"} | {"message": {"role": _}} | {"error": {"message": _}}:
            return True
        case {"stop_reason": _} | {"stopReason": _} | {"output": {"message": _}} | {"status_code": _, "body": _}:
            return True
        case {"output": [item, *_]} if responses.is_item(item):
            return True
        case _:
            return reach(value, "object") == "response" or streams.is_stream(value)


def _is_request(value: Any) -> bool:
    first = value[0] if type(value) is list and value else value
    if type(first) is not dict:
        return False
    return "role" in first or "messages" in first or "contents" in first or {"model", "input"} <= first.keys()


def _request(request: Any, chat: Chat) -> list[Turn]:
    if not request:
        raise LeftOut("incomplete")
    body = request if type(request) is dict and "role" not in request else {"messages": request}
    if body.get("previous_response_id") or body.get("conversation"):
        raise LeftOut("incomplete")  # The earlier turns stayed on OpenAI's servers.
    if "prompt" in body and reach(body, "prompt", "id"):
        raise LeftOut("incomplete")  # So did the stored prompt.
    if not _SCHEMA_FIELDS.isdisjoint(body) and any(reach(body, *path) for path in _SCHEMAS):
        chat.lost.append("the JSON schema that the request set for its answer")
    messages = parse_if_json(body["messages"]) if body is request and "messages" in body else body.get("messages")
    if (messages := messages or body.get("input")) is None:
        raise RowError(None, f"the request has {some(list(body))}, but no 'messages'. Read it in a `transform`")
    if not tools.FIELDS.isdisjoint(body):
        tools.take_tools(dict(body), chat)
    turns = [Turn("user", messages, "request")] if type(messages) is str else _turns(messages, "request", chat)
    if not turns:
        raise LeftOut("incomplete")
    return with_system(turns, body.get("system") or body.get("instructions"), chat)


def _reply(reply: Any, chat: Chat, schema: Schema) -> tuple[list[Turn], bool]:
    """The reply's turns, and whether its API goes on from a request's last assistant message."""
    if type(reply) is not dict and streams.is_stream(reply):
        reply = streams.joined(reply)
    if not reply or (type(reply) is dict and _has_failed(reply)):
        raise LeftOut("failed")
    if type(reply) is str:
        if reply.startswith(("data:", "event:")):
            raise RowError(None, "the reply is a stream of events that cannot be read. Join them in a `transform`")
        return [Turn("assistant", reply, "reply")], False
    messages, ending, continues = _messages_of(reply, chat) if type(reply) is dict else (reply, None, False)
    last = messages[-1] if type(messages) is list and messages else messages
    outcomes.check_ending(ending or reach(last, "finish_reason"), schema)
    if not messages or reach(last, "refusal"):
        raise LeftOut("failed")
    turns = _turns(messages, "reply", chat)
    if not turns or turns[0].role != "assistant":
        raise RowError(None, "the reply does not start with an assistant's message. Read it in a `transform`")
    return turns, continues


def _has_failed(reply: Row) -> bool:
    """With InvokeModel, a guardrail's stock text ends like any other reply."""
    is_blocked = reply.get("amazon-bedrock-guardrailAction") == "INTERVENED"
    return bool(is_blocked or reply.get("error") or reply.get("object") == "error")


def _messages_of(reply: Row, chat: Chat) -> tuple[Any, Any, bool]:
    """The reply's messages, why it ended, and whether its API takes a prefill."""
    if type(choices := reply.get("choices")) is list:
        if len(choices) > 1:
            chat.lost.append("all of a reply's choices but the first")
        choice = choices[0] if choices else None
        if (message := reach(choice, "message")) is None and reach(choice, "text") is not None:
            raise LeftOut("not_a_chat")
        return message, reach(choice, "finish_reason"), False
    if type(reply.get("output")) is list:
        return reply["output"], responses.ending(reply), False
    if (message := reach(reply, "output", "message")) is not None:
        return message, reply.get("stopReason"), True
    if "stop_reason" in reply and "content" in reply:
        return {"role": "assistant", "content": reply["content"]}, reply["stop_reason"], True
    if "role" in reply:
        return reply, None, False
    if not {"data", "embedding", "embeddings", "images", "artifacts"}.isdisjoint(reply):
        raise LeftOut("not_a_chat")
    raise RowError(None, f"the reply has {some(list(reply))}, but no message. Read it in a `transform`")


def _turns(messages: Any, field: str, chat: Chat) -> list[Turn]:
    messages = messages if type(messages) is list else [messages]
    for message in messages:
        if type(message) is not dict or "content" not in message or "role" not in message:
            messages = with_content(responses.as_messages(messages, chat))
            break
    return read_turns(messages, field, chat) if messages else []


def _join(prefill: Turn, answer: Turn, continues: bool) -> None:
    """A prefill is the start of the answer, which the caller wrote. The reply holds only the rest."""
    if not continues and not reach(prefill.marks, "prefix") and not answer.text.startswith(prefill.text):
        raise RowError(None, "the request's last message could be a prefill or an earlier answer. Use a `transform`")
    if not answer.reasoning.startswith(prefill.reasoning):
        answer.reasoning = prefill.reasoning + answer.reasoning
    if continues or not answer.text.startswith(prefill.text):
        answer.text = prefill.text + answer.text
        if answer.parts and all(type(part) is str for part in answer.parts):
            answer.parts = None
        elif answer.parts:
            answer.parts.insert(0, prefill.text)


def _drop_marks(turn: Turn, chat: Chat) -> None:
    """A user's `name` says who called, and the rest is the API's bookkeeping."""
    wanted = ("name", "is_error") if turn.role in forms.TOOL_ROLES else ("weight",)
    found = turn.marks or {}
    turn.marks = {name: found[name] for name in wanted if name in found} or None
    ignored = (*wanted, "finish_reason", "type", "id", "status", "prefix")
    chat.lost += [f"a message's {some([name])}" for name, value in found.items() if value and name not in ignored]
