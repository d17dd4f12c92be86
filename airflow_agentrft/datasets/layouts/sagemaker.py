"""Reads the rows that SageMaker's jobs take, for open-weight models and for Nova."""

from collections.abc import Callable
from typing import Any

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Chat, Turn
from airflow_agentrft.datasets.layouts import tools
from airflow_agentrft.datasets.layouts.fields import as_text, reach, required, take_truth
from airflow_agentrft.datasets.layouts.messages import read_turns, read_words, with_system
from airflow_agentrft.datasets.schema import EVALUATION, Doubt, Row, RowError, Schema, kind_of

AFTER_AN_ANSWER = "could follow the chat's last answer or replace it. End the chat with the question"
_OTHER_PROMPT_NAMES = frozenset({"instruction", "question", "query", "context", "conversation", "conversations"})


def read(row: Row, schema: Schema, nova: bool | None) -> Chat:
    """`nova` only settles which form a row is read in, if it has the fields of both."""
    chat = Chat(row, row.copy())
    _READERS[schema.rule](chat, schema, nova)
    if fields := chat.fields:
        if type(system := fields.get("system")) is str or (type(system) is list and "messages" in row):
            del fields["system"]
            chat.turns = with_system(chat.turns, system, chat)
            chat.rejected = chat.rejected and with_system(chat.rejected, system, chat)
        elif system is not None:
            chat.doubts.append(Doubt("system", f"is {kind_of(system)}, not text"))
        if not tools.FIELDS.isdisjoint(fields):
            tools.take_tools(fields, chat)
    return chat


def join_pair(chat: Chat, prompt: list[Turn], chosen: list[Turn], rejected: list[Turn]) -> None:
    chat.turns, chat.rejected = _after(prompt, chosen), _after(prompt, rejected)


def _after(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Many datasets repeat the prompt, or its end, at the start of each answer's chat."""
    if len(answer) > 1 and prompt:
        asked, own = [turn.said for turn in prompt], [turn.said for turn in answer[:-1]]
        if own[0][0] == "system" and own[1 : len(asked) + 1] == asked:
            return answer
        for start in range(len(asked)):
            if own[: len(asked) - start] == asked[start:]:
                return prompt + answer[len(asked) - start :]
    return prompt + answer


def _take(chat: Chat, name: str, schema: Schema) -> Any:
    value = chat.fields.pop(name, None)
    return required(chat.record, name, schema.name) if value is None else value


def _demonstration(chat: Chat, schema: Schema, nova: bool | None) -> None:
    row = chat.record
    if row.get("messages") is not None and (row.get("completion") is None or (nova and row["messages"])):
        _messages(chat, schema)
        return
    prompt, completion = chat.fields.pop("prompt", None), chat.fields.pop("completion", None)
    if type(prompt) is str and type(completion) is str:
        chat.turns, chat.form = (
            [Turn("user", prompt, "prompt"), Turn("assistant", completion, "completion")],
            forms.TEXT,
        )
    else:
        prompt, completion = required(row, "prompt", schema.name), required(row, "completion", schema.name)
        chat.turns = read_words(prompt, "prompt", "user", chat) + _answer(completion, "completion", schema, chat)
        chat.form = forms.LISTS


def _answer(value: Any, field: str, schema: Schema, chat: Chat) -> list[Turn]:
    turns = read_words(value, field, "assistant", chat)
    if turns[-1].role != "assistant" and not any(turn.role == "assistant" for turn in turns):
        chat.doubts.append(Doubt(field, "has no assistant message", schema.rule != EVALUATION and field != "rejected"))
    return turns


def _messages(chat: Chat, schema: Schema) -> None:
    chat.turns = read_turns(_take(chat, "messages", schema), "messages", chat)
    if _is_converse(chat.record):
        chat.form = forms.CONVERSE
        chat.fields.pop("schemaVersion", None)


def _preference(chat: Chat, schema: Schema, nova: bool | None) -> None:
    row = chat.record
    if row.get("chosen") is None and row.get("messages") is not None and (_has_candidates(row) or _is_converse(row)):
        _candidates(chat, schema)
        return
    chosen, rejected = _take(chat, "chosen", schema), _take(chat, "rejected", schema)
    if type(chosen) is str and type(rejected) is str and type(row.get("prompt")) is str:
        asked, chat.form = Turn("user", chat.fields.pop("prompt"), "prompt"), forms.TEXT
        chat.turns = [asked, Turn("assistant", chosen, "chosen")]
        chat.rejected = [asked, Turn("assistant", rejected, "rejected")]
        return
    # The prompt may be named "input". Beside an "instruction", that is only half of the prompt.
    name = "input" if row.get("prompt") is None and row.get("instruction") is None else "prompt"
    prompt = [] if row.get(name) is None else read_words(chat.fields.pop(name), name, "user", chat)
    if not prompt and type(chosen) is str and type(row.get("messages")) is list:
        prompt = read_turns(chat.fields.pop("messages"), "messages", chat)
        chat.layout = chat.layout or "a layout of pairs beside their chat"
        if prompt[-1].role == "assistant":
            raise RowError("chosen", AFTER_AN_ANSWER)
    join_pair(chat, prompt, _answer(chosen, "chosen", schema, chat), _answer(rejected, "rejected", schema, chat))
    if type(chosen) is not type(rejected):
        raise RowError("rejected", f"is {kind_of(rejected)}, but 'chosen' is {kind_of(chosen)}. Use one form")
    if prompt:
        chat.form = forms.TEXT if type(chosen) is str and type(row.get(name)) is str else forms.LISTS
        return
    chat.form = forms.NO_PROMPT if type(chosen) is str else forms.WHOLE_CHATS
    if ("prompt" in row or not _OTHER_PROMPT_NAMES.isdisjoint(row)) and all(t.role != "user" for t in chat.turns):
        required(row, "prompt", schema.name)


def _candidates(chat: Chat, schema: Schema) -> None:
    """Nova's pair: the last message holds both answers."""
    messages = _take(chat, "messages", schema)
    if not _has_candidates(chat.record):
        read_turns(messages, "messages", chat)
    at = f"messages[{len(messages) - 1}]"
    candidates, field = required(messages[-1], "candidates", schema.name, at), f"{at}.candidates"
    if type(candidates) is not list or not all(type(candidate) is dict for candidate in candidates):
        raise RowError(field, 'must be a list of {"content": ..., "preferenceLabel": ...}')
    labels = [candidate.get("preferenceLabel") for candidate in candidates]
    if "preferred" not in labels or "non-preferred" not in labels:
        raise RowError(field, "needs one candidate with preferenceLabel 'preferred' and one with 'non-preferred'")
    if len(labels) > 2:
        chat.lost.append("all candidates but the first preferred and the first non-preferred one")
    answers = [{"role": "assistant", "content": candidate.get("content")} for candidate in candidates]
    turns = read_turns(answers, field, chat)
    chosen = [turn for turn in turns if turn.index == labels.index("preferred")]
    rejected = [turn for turn in turns if turn.index == labels.index("non-preferred")]
    opening = messages[:-1]
    join_pair(chat, read_turns(opening, "messages", chat), chosen, rejected)
    messages[:-1] = opening  # With any roles that were respelt.
    chat.form = forms.CONVERSE
    chat.fields.pop("schemaVersion", None)


def _rewarded(chat: Chat, schema: Schema, nova: bool | None) -> None:
    row = chat.record
    if row.get("messages") is not None and (nova or row.get("prompt") is None):
        chat.turns = read_turns(chat.fields.pop("messages"), "messages", chat)
        chat.truth = chat.fields.pop("reference_answer", None)
        if chat.truth is None and not nova:
            chat.truth = reach(row, "reward_model", "ground_truth")
        return
    prompt = _take(chat, "prompt", schema)
    chat.turns, chat.truth = read_words(prompt, "prompt", "user", chat), take_truth(chat.fields)
    chat.form = forms.TEXT if type(prompt) is str else forms.LISTS


def _evaluation(chat: Chat, schema: Schema, nova: bool | None) -> None:
    """The five formats of AWS's guide: its own, OpenAI's, Hugging Face's two, and verl's."""
    row, fields = chat.record, chat.fields
    if row.get("query") is not None or all(row.get(name) is None for name in ("messages", "prompt", "chosen")):
        chat.turns = [Turn("user", as_text(_take(chat, "query", schema), "query"), "query")]
        chat.form, chat.truth = forms.QUERY, fields.pop("response", None)
        if chat.truth is not None and type(chat.truth) is not str:
            chat.doubts.append(Doubt("response", f"is {kind_of(chat.truth)}, not text"))
    elif row.get("chosen") is not None:
        _preference(chat, schema, None)
        chat.form = forms.NO_PROMPT if chat.form == forms.NO_PROMPT else forms.PAIR
    elif row.get("prompt") is None or (row.get("messages") is not None and row.get("completion") is None):
        (_candidates if _has_candidates(row) else _messages)(chat, schema)
        if chat.turns[-1].role != "assistant":  # A slice of Nova's RLVR data.
            chat.truth = fields.pop("reference_answer", None)
    elif row.get("completion") is not None:
        _demonstration(chat, schema, None)
        chat.form = forms.COMPLETION
    else:
        chat.turns, chat.form = read_words(fields.pop("prompt"), "prompt", "user", chat), forms.VERL
        if (truth := take_truth(fields)) is None:
            truth = reach(row, "extra_info", "answer")
        chat.truth = truth


def _is_converse(row: Row) -> bool:
    """Open-weight vision models take content blocks too, but theirs have a "type"."""
    if "schemaVersion" in row and str(row["schemaVersion"]).startswith("bedrock"):
        return True
    if type(messages := row["messages"]) is not list or not messages:
        return False
    blocks = messages[0].get("content") if type(messages[0]) is dict else None
    return type(blocks) is list and bool(blocks) and type(blocks[0]) is dict and "type" not in blocks[0]


def _has_candidates(row: Row) -> bool:
    messages = row["messages"]
    return type(messages) is list and bool(messages) and type(messages[-1]) is dict and "candidates" in messages[-1]


_READERS: dict[str, Callable[[Chat, Schema, bool | None], None]] = {
    "demonstration": _demonstration,
    "preference": _preference,
    "judged": _rewarded,
    "verifiable": _rewarded,
    EVALUATION: _evaluation,
}
