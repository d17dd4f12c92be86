"""The one model of a row. Every layout is read into it, the rules judge it, and every target is written from it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from airflow_agentrft.datasets.schema import Doubt, Row

#: The forms of a row that a job takes. Nova's is followed by the optional parts that the row has.
TEXT, LISTS, WHOLE_CHATS, MESSAGES, CONVERSE = "text", "message lists", "whole chats", "'messages'", "Converse"
NO_PROMPT = "texts with no prompt"
#: The forms that only an evaluation has.
QUERY, COMPLETION, PAIR, VERL = "'query'", "'completion'", "'chosen'", "verl's"

TOOL_ROLES = ("tool", "function", "ipython")


class Tool(Struct, gc=False):
    #: None if it is not a function, such as a vendor's web search. `other` then holds all of it.
    name: str | None
    description: Any = None
    #: The JSON schema of its arguments.
    parameters: Any = None
    other: Any = None


class Call(Struct, gc=False):
    id: Any
    name: Any
    #: A dict, unless they are cut off or malformed.
    arguments: Any
    #: The arguments as OpenAI's form held them, so that writing that form again changes nothing.
    saved: Any = None


class Turn(Struct, gc=False):
    """One message. Each result of a tool is a turn of its own."""

    role: str
    text: str
    #: The row's field that held it, and its index there if that is a list. Findings name them.
    field: str = "messages"
    index: int = -1
    #: Set if the content is more than one text: each text, and each picture or other block as it was saved.
    parts: list[str | Row] | None = None
    reasoning: str = ""
    #: Chat templates disagree on the field that holds reasoning, so a row keeps the name that it came with.
    reasoning_name: str = "reasoning_content"
    calls: Sequence[Call] = ()
    #: The id of the call that a tool's result answers.
    call_id: Any = None
    #: The message's other fields, such as `weight` and `name`.
    marks: Row | None = None

    @property
    def at(self) -> str:
        return self.field if self.index < 0 else f"{self.field}[{self.index}]"

    @property
    def said(self) -> tuple[object, ...]:
        """Equal for turns that a model cannot tell apart, wherever they stand and whatever their calls' ids."""
        calls = [(call.name, call.arguments) for call in self.calls] if self.calls else None
        return self.role, self.text, self.reasoning, self.parts, calls


class Chat(Struct, gc=False):
    #: The row as it was read, after `columns` and `transform`. A log's record says who called, so it is never written.
    record: Row
    #: The row's other fields, such as ids, votes and `metadata`. They are written wherever the target has room.
    fields: Row
    #: The whole chat: the system prompt first, and last the answer to learn or the preferred answer.
    turns: list[Turn] = []
    #: For a pair, the whole chat again, ending with the rejected answer.
    rejected: list[Turn] | None = None
    tools: list[Tool] | None = None
    #: A ground truth that stands beside the chat.
    truth: Any = None
    form: str = MESSAGES
    #: What the row was, such as "the Alpaca layout". None if it is in a form that some job takes.
    layout: str | None = None
    #: Whether the reader corrected the spelling of a role in `record`.
    respelt: bool = False
    #: What the reader could not place, or the writer had no room for.
    lost: list[str] = []
    doubts: list[Doubt] = []
    #: Whether the rules found a picture, a video or a document in it.
    has_media: bool = False

    def fork(self) -> int:
        """How many opening turns the two sides of a pair share. Each side keeps at least its last turn."""
        ours, theirs, shared = self.turns, self.rejected or [], 0
        last = min(len(ours), len(theirs)) - 1
        while shared < last and (ours[shared] is theirs[shared] or ours[shared].said == theirs[shared].said):
            shared += 1
        return shared
