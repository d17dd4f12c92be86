"""The rules for messages and their content, which the rows of every technique share."""

import json
from typing import Any

import msgspec

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.rules import pictures
from airflow_agentrft.datasets.rules.tool_calls import ToolCalls
from airflow_agentrft.datasets.schema import NULL, ROLES, Doubt, Row, RowError, Schema, kind_of

EMPTY = "is empty"
_TOOL_ROLES = ("tool", "function", "ipython")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_OTHER_CONVERSE_BLOCKS = frozenset({"image", "video", "document", "audio", "toolUse", "toolResult"})
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class ChatRules:
    """Walks the texts of one row at a time, and gathers them with what is odd about them."""

    def __init__(self, schema: Schema, nova: bool | None) -> None:
        self._schema = schema
        self._learns_answers = schema.rule in ("demonstration", "preference")
        self._needs_blocks = nova and self._learns_answers
        self._row: Row = {}
        self._texts: list[str] = []
        self._questions: list[str] = []
        self._tools: ToolCalls | None = None
        #: The last row's warnings.
        self.doubts: list[Doubt] = []

    def _text_or_chat(self, field: str, role: str) -> None:
        """A field that holds the words of `role`, as text or as messages."""
        if type(value := self._row.get(field)) is not str:
            value = self._require(self._row, field)
            if isinstance(value, list):
                if "assistant" not in self._chat(value, field) and role == "assistant":
                    self.doubts.append(Doubt(field, "has no assistant message", unfit=self._learns_answers))
                return
            self._must_be_text(value, field)
        self._texts.append(value)
        if role == "user":
            self._questions.append(value)
        if not value or value.isspace():
            self._empty(field, role)

    def _chat(self, messages: object, field: str, *, ends_in_candidates: bool = False) -> list[str]:
        """Returns the roles. The content of a last message that holds candidates is left to the caller."""
        if not isinstance(messages, list) or not messages:
            found = "empty" if messages == [] else kind_of(messages)
            raise RowError(field, f'is {found}. Write a list of {{"role": ..., "content": ...}}')
        roles, last = [], len(messages) - 1 if ends_in_candidates else -1
        for index, message in enumerate(messages):
            # Most messages are a usual role and some text. Naming their place would cost more than judging them.
            if type(message) is dict and len(message) == 2 and index != last:
                role: Any = message.get("role")
                text = message.get("content")
                if type(text) is list and len(text) == 1 and type(text[0]) is dict:
                    text = text[0].get("text")
                elif self._needs_blocks:
                    text = None
                usual = role == "user" or role == "assistant" or (role == "system" and not index)
                if usual and type(text) is str and text and not text.isspace():
                    roles.append(role)
                    self._texts.append(text)
                    if role == "user":
                        self._questions.append(text)
                    if self._tools:
                        self._tools.chat_goes_on(role)
                    continue
            at = f"{field}[{index}]"
            roles.append(self._role(message, at, index))
            if index != last:
                self._message(message, at, roles[-1])
        return roles

    def _role(self, message: object, at: str, index: int) -> str:
        if not isinstance(message, dict):
            raise RowError(at, f'is {kind_of(message)}. Write {{"role": ..., "content": ...}}')
        role = self._require(message, "role", at)
        if not isinstance(role, str):
            raise RowError(f"{at}.role", f"is {kind_of(role)}, not text")
        if role not in ROLES:
            self.doubts.append(Doubt(f"{at}.role", "is none of system, user, assistant and tool"))
        elif role == "system" and index:
            self.doubts.append(Doubt(f"{at}.role", "is 'system', but a system message goes first"))
        return role

    def _message(self, message: Row, at: str, role: str) -> None:
        content = message.get("content")
        if role == "assistant" and message.get("weight") == 0 and self._learns_answers:
            self.doubts.append(Doubt(f"{at}.weight", "is 0, but nothing says that SageMaker skips the answer", True))
        if calls := message.get("tool_calls") or message.get("function_call"):
            if content:
                self._keep(content)
            for name, arguments in self._tool_calls().openai_calls(calls, f"{at}.tool_calls", role):
                self._keep(name)
                self._keep(arguments)
            return
        if content is None:
            self._require(message, "content", at)
        if role in _TOOL_ROLES:
            self._tool_calls().result(message.get("tool_call_id"), at)
        start = len(self._texts)
        if self._content(content, f"{at}.content", role) or role in _TOOL_ROLES:
            return
        if role == "user":
            self._questions.append("".join(self._texts[start:]))
        if self._tools:
            self._tools.chat_goes_on(role)

    def _content(self, content: object, field: str, role: str) -> bool:
        """Returns whether it holds a tool's call or result."""
        if isinstance(content, list):
            return self._blocks(content, field, role)
        if self._needs_blocks:
            raise RowError(field, f'is {kind_of(content)}. Nova models need a list such as [{{"text": ...}}]')
        if isinstance(content, dict):
            self.doubts.append(Doubt(field, "is an object, not text"))
        elif not self._must_be_text(content, field).strip():
            self._empty(field, role)
        self._keep(content)
        return False

    def _blocks(self, blocks: list[Any], field: str, role: str) -> bool:
        filled = uses_tools = False
        for index, block in enumerate(blocks):
            at = f"{field}[{index}]"
            if not isinstance(block, dict):
                raise RowError(at, f'is {kind_of(block)}. Write {{"text": ...}}')
            if block.get("text") is not None:
                self._texts.append(self._must_be_text(block["text"], f"{at}.text"))
                filled = filled or bool(block["text"].strip())
            elif block.get("toolUse") is not None or block.get("toolResult") is not None:
                filled = uses_tools = True
                for part in self._tool_calls().converse_block(block, at, role):
                    self._keep(part)
            else:
                self.doubts += pictures.block_doubts(block, at, self._row)
                filled = filled or block.get("type") not in _TEXT_TYPES or not _OTHER_CONVERSE_BLOCKS.isdisjoint(block)
                self._keep(block)
        if not filled:
            self._empty(field, role, "holds no text" if blocks else EMPTY)
        return uses_tools

    def _empty(self, field: str, role: str, reason: str = EMPTY) -> None:
        self.doubts.append(Doubt(field, reason, role == "user" or (role == "assistant" and self._learns_answers)))

    def _tool_calls(self) -> ToolCalls:
        if self._tools is None:
            self._tools = ToolCalls(self._row, self.doubts)
        return self._tools

    def _must_be_text(self, value: object, field: str) -> str:
        if not isinstance(value, str):
            raise RowError(field, f"is {kind_of(value)}. Write it as text, in double quotes")
        return value

    def _keep(self, value: object) -> None:
        try:
            self._texts.append(value if isinstance(value, str) else _encode_sorted(value).decode())
        except UnicodeError:  # msgspec refuses half a surrogate pair.
            self._texts.append(json.dumps(value, sort_keys=True))

    def _require(self, holder: Row, name: str, at: str = "") -> Any:
        if (value := holder.get(name)) is not None:
            return value
        field = f"{at}.{name}" if at else name
        if name in holder:
            raise RowError(field, NULL)
        found = f"Found {some(list(holder), 6)}" if holder else "The object is empty"
        raise RowError(field, f"is missing, and {self._schema.name} needs it. {found}", misnamed=not at)
