"""Reads a request that was saved with its reply, as an application logs its calls to OpenAI, Anthropic or Bedrock."""

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts import tools
from airflow_agentrft.datasets.layouts.fields import one_of, reach
from airflow_agentrft.datasets.layouts.logs import outcomes
from airflow_agentrft.datasets.layouts.logs.calls import is_reply, read_call
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, RowError, Schema

NAME = "a log of requests and replies"
_REQUESTS = ("request", "request_body", "body", "input")
_REPLIES = ("response", "response_body", "reply", "output", "completion", "answer")
#: The fields of a request or a reply that stand in the row itself.
_BODY = frozenset({"messages", "system", "instructions", "choices", *tools.FIELDS, *_REQUESTS, *_REPLIES})


def has_fields(names: frozenset[str]) -> bool:
    if "instruction" in names:
        return False
    has_request = not names.isdisjoint((*_REQUESTS, "messages", "custom_id"))
    return has_request and not names.isdisjoint((*_REPLIES, "choices", "error"))


def holds_reply(row: Row) -> bool:
    """Whether the row holds an API's reply, and not merely an answer as text."""
    for name, value in row.items():
        if (name in _REPLIES or name == "choices") and is_reply(parse_if_json(value)):
            return True
    return False


def read(row: Row, schema: Schema) -> Chat | None:
    request = _request(row)
    if request is None:
        if "custom_id" in row and reach(row, "response", "body"):
            raise RowError(None, "a batch's output holds no prompt. Join it to the input file on 'custom_id' first")
        return None
    if not holds_reply(row) and not _is_answered_in_text(row, request, schema):
        return None
    name = one_of(row, _REPLIES, "the reply")
    reply = row if name is None or (name == "output" and "status" in row) else row[name]
    outcomes.check_status(row)
    if (status := reach(parse_if_json(reply), "status_code")) is not None and not str(status).startswith("2"):
        raise LeftOut("failed")
    if name is None and not row.get("choices"):
        raise LeftOut("failed")
    labels = {name: value for name, value in row.items() if name not in _BODY}
    if reply is row and type(row.get("output")) is str:
        reply = row | {"output": parsed} if type(parsed := parse_if_json(row["output"])) is list else row["output"]
    elif reply is row and type(row.get("choices")) is str:
        reply = {"choices": parse_if_json(row["choices"])}
    elif type(reply) is int:
        reply = str(reply)
    outcomes.check_endings(row, schema)
    return read_call(NAME, row, schema, request, reach(reply, "body") or reply, labels, row.get("model"))


def _request(row: Row) -> Row | None:
    if row.get("messages") is not None:
        return row
    for name in _REQUESTS:
        body = parse_if_json(row.get(name))
        sent = reach(body, "body") or body
        if reach(sent, "messages") is not None or reach(sent, "input") is not None:
            return dict(sent)
        if name == "input" and row.get(name) is not None and (type(body) is list or holds_reply(row)):
            return row | {"input": body} if type(body) is list and body and type(body[0]) is dict else row
    return None


def _is_answered_in_text(row: Row, request: Row, schema: Schema) -> bool:
    """Beside a whole chat, or a prompt for a reward, a text may well be a field of the user's own."""
    if request is not row:
        return True
    if schema.is_rewarded or schema.rule == "preference" or row.get("reference_answer") is not None:
        return False
    messages = parse_if_json(row.get("messages"))
    is_open = type(messages) is list and bool(messages) and reach(messages[-1], "role") in ("user", "tool")
    return is_open and (outcomes.is_set(row.get("error")) or any(name in row for name in _REPLIES))
