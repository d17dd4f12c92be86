"""What AWS's validator for Nova (aws/nova-forge-sdk) refuses. The service may be more lenient, so these only warn."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_agentrft.datasets.chat import CONVERSE, TOOL_ROLES, Chat
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.schema import Doubt, Row

SCHEMA_VERSION = "bedrock-conversation-2024"
FIELDS = frozenset({"schemaVersion", "system", "messages", "toolConfig"})
MEDIA_FORMATS = {"image": ("gif", "jpeg", "png", "webp"), "video": ("mov", "mkv", "mp4", "webm"), "document": ("pdf",)}
_MAX_IN_A_MESSAGE = {"image": 10, "video": 1}
_SPEAKER_OF = dict.fromkeys([*MEDIA_FORMATS, "toolResult"], "user") | dict.fromkeys(
    ["reasoningContent", "toolUse"], "assistant"
)
_TURNS = ("user", "assistant")
_LABELS = ("System:", "SYSTEM:", "User:", "USER:", "Bot:", "BOT:", "Assistant:", "ASSISTANT:", "Thought:")
#: Each group is looked for only in text that holds its one character, which is quick to find.
_RESERVED = {":": _LABELS, "<": ("<image>", "<video>", "<unk>"), "[": ("[EOS]",)}
_PLAIN_URI = re.compile(r"s3://[\w\-/.]+")

_Faults = Iterator[tuple[str, str]]


def is_nova(model: str | None) -> bool | None:
    """Whether a hub id or hub ARN is a Nova model's. A package ARN does not say."""
    return None if not model or ":model-package/" in model else "nova" in model.lower()


def check_converse(row: Row, texts: list[str], chat: Chat, *, needs_version: bool) -> str:
    """Adds the row's faults to `chat.doubts`. Returns its form, which names the optional parts that it has."""
    parts = {"system"} if row.get("system") else set()
    faults = _reserved_words("\n".join(texts))
    if row is chat.record or not _is_sound(row, chat, parts):
        faults[:0] = _message_faults(row["messages"], parts)
    if not FIELDS.issuperset(row):
        faults.append((next(name for name in row if name not in FIELDS), "is not part of the Converse form"))
    if row.get("schemaVersion", None if needs_version else SCHEMA_VERSION) != SCHEMA_VERSION:
        faults.append(("schemaVersion", f"is not {SCHEMA_VERSION!r}"))
    if "toolUse" in parts or row.get("toolConfig") is not None:
        faults += _tool_faults(row.get("toolConfig"))
    if faults:
        chat.doubts += [Doubt(field, f"{reason}, and Nova may refuse that") for field, reason in faults]
    return f"{CONVERSE} with {' and '.join(sorted(parts))}" if parts else CONVERSE


def _is_sound(row: Row, chat: Chat, parts: set[str]) -> bool:
    """Whether the messages that our writer made of the chat need no closer look. Adds the parts that they have."""
    ids = []
    for turn in chat.turns:
        if turn.parts or (turn.reasoning and turn.role != "assistant"):
            return False
        if turn.reasoning and not (chat.rejected and turn is chat.turns[-1]):
            parts.add("reasoningContent")
        if turn.calls and not (chat.rejected and turn is chat.turns[-1]):
            parts.add("toolUse")
            ids += [str(call.id) for call in turn.calls]
        elif turn.role in TOOL_ROLES:
            parts.add("toolResult")
    return bool(row["messages"]) and row["messages"][0]["role"] == "user" and len(ids) == len(set(ids))


def _reserved_words(text: str) -> list[tuple[str, str]]:
    return [
        ("", f"the text holds the reserved marker {word!r}")
        for sign, words in _RESERVED.items()
        if sign in text
        for word in words
        if word in text
    ]


def _message_faults(messages: list[Row], parts: set[str]) -> _Faults:
    in_turn, call_ids = True, list[object]()
    for index, message in enumerate(messages):
        role, blocks = message["role"], message.get("content")
        if in_turn and role != _TURNS[index % 2]:
            in_turn = False
            why = "goes in the row's 'system'" if role == "system" else "is out of turn: user and assistant alternate"
            yield f"messages[{index}]", why
        if len(message) > 2:
            known = ("role", "content", "candidates")
            yield from (
                (f"messages[{index}].{name}", "is not a message's field") for name in message if name not in known
            )
        if type(blocks) is list:
            if len(blocks) != 1 or type(blocks[0]) is not dict or blocks[0].get("text") is None:
                yield from _content_faults(blocks, f"messages[{index}].content", role, parts, call_ids)
        elif blocks is not None:
            yield f"messages[{index}].content", "is not a list of blocks"


def _content_faults(blocks: list[Any], field: str, role: str, parts: set[str], call_ids: list[object]) -> _Faults:
    kinds = []
    for index, block in enumerate(blocks):
        held = [kind for kind in ("text", *_SPEAKER_OF) if isinstance(block, dict) and block.get(kind) is not None]
        if len(held) != 1:
            yield f"{field}[{index}]", f"does not hold exactly one of text, {', '.join(_SPEAKER_OF)}"
        elif (kind := held[0]) != "text":
            kinds.append(kind)
            if role != _SPEAKER_OF[kind]:
                yield f"{field}[{index}].{kind}", f"is not in a message of the {_SPEAKER_OF[kind]}"
            if reason := _block_fault(kind, block[kind], call_ids):
                yield f"{field}[{index}].{kind}", reason
    parts.update(kinds)
    if len({*kinds} - {"toolUse", "toolResult"}) > 1:
        yield field, "has more than one of pictures, video, documents and reasoning"
    yield from (
        (field, f"has more than {most} {kind}") for kind, most in _MAX_IN_A_MESSAGE.items() if kinds.count(kind) > most
    )


def _block_fault(kind: str, part: Any, call_ids: list[object]) -> str | None:
    match kind, part:
        case "reasoningContent", {"reasoningText": {"text": str()}}:
            return None
        case "reasoningContent", _:
            return 'is not {"reasoningText": {"text": ...}}'
        case "toolUse", {"toolUseId": str(call_id)} if call_id.strip() and call_id not in call_ids:
            call_ids.append(call_id)
            return None
        case "toolUse", _:
            return "has no 'toolUseId' of its own"
        case "toolResult", {"toolUseId": str(), "content": [_, *_] as items} if all(map(_is_result, items)):
            return None
        case "toolResult", _:
            return """lacks a 'toolUseId', or a 'content' that lists {"text": ...} or {"json": {...}}"""
        case _:
            return _media_fault(part, MEDIA_FORMATS[kind])


def _is_result(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("text"), str) != isinstance(item.get("json"), dict)


def _media_fault(part: Any, formats: tuple[str, ...]) -> str | None:
    if not isinstance(part, dict) or str(part.get("format")).lower() not in formats:
        return f"has a 'format' other than {', '.join(formats)}"
    match part:
        case {"source": {"s3Location": {"uri": str(uri), "bucketOwner": str()}}}:
            return None if _PLAIN_URI.fullmatch(uri) else "has a 'uri' that is not s3:// and letters, digits or _-/."
        case _:
            return "has no 'source.s3Location' with a 'uri' and a 'bucketOwner'"


def _tool_faults(config: Any) -> _Faults:
    tools = config.get("tools") if isinstance(config, dict) else None
    if not isinstance(tools, list) or not tools:
        yield "toolConfig", "lists no tools"
        return
    names: list[str] = []
    for index, tool in enumerate(tools):
        match tool:
            case {"toolSpec": {"name": str(name), "description": str(about), "inputSchema": {"json": {"type": _}}}} if (
                name.strip() and about.strip()
            ):
                if name in names:
                    yield "toolConfig", f"lists {some([name])} twice"
                names.append(name)
            case _:
                yield f"toolConfig.tools[{index}].toolSpec", "lacks a name, a description or an inputSchema.json.type"
