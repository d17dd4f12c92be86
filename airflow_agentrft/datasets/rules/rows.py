"""The rules for one chat. An error is what would fail the job. What would train the wrong thing is unfit."""

import re
from os.path import commonprefix

import msgspec

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import TOOL_ROLES, Chat, Turn
from airflow_agentrft.datasets.read.parsing import sorted_json
from airflow_agentrft.datasets.rules import marks, pictures
from airflow_agentrft.datasets.rules.tool_calls import call_doubts
from airflow_agentrft.datasets.schema import EVALUATION, ROLES, Doubt, RowError, Schema

_NO_QUESTION = "has no message from the user, so the model would see no question"
_LATE_SYSTEM = "is 'system', but a system message goes first"
_UNKNOWN_ROLE = "is none of system, user, assistant and tool"
_FIRST_SENTENCE = re.compile(r"\s*.*?([.?!。\n]|$)")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_CONVERSE_MEDIA = frozenset({"image", "video", "document", "audio"})


class Example(msgspec.Struct, gc=False):
    """A chat that passed the rules, with what they read in it."""

    #: The texts that the job uses. Ids and other fields are not among them.
    texts: list[str]
    #: What the user says, a message at a time. A row's split follows from them, so they must never change.
    questions: list[str]
    form: str
    #: How many characters of `texts` do not lengthen the model's sequence: a ground truth, or the shorter answer.
    spare: int
    #: The row's JSON, perhaps with white space round it.
    line: bytes
    chat: Chat
    #: How many of `texts` there are up to the end of each of the chat's turns.
    turn_ends: list[int]


def judge(chat: Chat, schema: Schema) -> Example:
    """Raises `RowError`, and adds warnings to `chat.doubts`. The example has no `line` yet."""
    example = Example([sorted_json(chat.tools)] if chat.tools else [], [], chat.form, 0, b"", chat, [])
    texts, questions, rule = example.texts, example.questions, schema.rule
    learns = rule == "demonstration" or rule == "preference"
    if _gather(chat.turns, example, learns):
        chat.doubts += call_doubts(chat.turns, chat.tools)
    if chat.rejected:
        _pair(example, chat.rejected)
    elif rule == "demonstration":
        if chat.turns[-1].role != "assistant":
            _unanswered(chat)
    elif schema.is_rewarded:
        _rewarded(chat, schema)
    if not questions:
        _no_question(example)
    if chat.truth is not None:
        texts.append(sorted_json(chat.truth))
        example.spare += len(texts[-1])
    if schema.takes_tables:
        return example
    fields = chat.fields
    if fields and not marks.FIELDS.isdisjoint(fields):
        _marked(chat, rule)
    # A search for one character is many times faster than one for a word.
    if "images" in fields or "image" in fields or (questions and "<" in questions[0]):
        _pictures(example)
    return example


def cut_back_to_truth(chat: Chat) -> bool:
    """An evaluation's truth is the last assistant text, so what follows it goes. Returns whether anything did."""
    turns = chat.turns
    if chat.truth is not None or (turns[-1].role == "assistant" and not turns[-1].calls and turns[-1].text.strip()):
        return False
    for end in range(len(turns) - 1, 0, -1):
        if turns[end].role == "assistant" and turns[end].text.strip():
            if all(turn.role != "user" for turn in turns[:end]):
                break  # A greeting answers nothing.
            chat.turns = [*turns[:end], msgspec.structs.replace(turns[end], calls=())]
            chat.lost.append("what follows the last assistant text, which is the ground truth")
            return True
    return False


def has_truth(chat: Chat) -> bool:
    if chat.truth is not None:
        return type(chat.truth) is not str or bool(chat.truth.strip())
    return chat.turns[-1].role == "assistant" and bool(chat.turns[-1].text.strip())


def _gather(turns: list[Turn], example: Example, learns: bool) -> bool:
    """Adds what the turns hold to the example. Returns whether one of them calls a tool or answers a call."""
    chat, texts, uses_tools = example.chat, example.texts, False
    for turn in turns:
        role, text = turn.role, turn.text
        if turn.reasoning:
            texts.append(turn.reasoning)
        if turn.parts:
            text = _gather_parts(turn, chat, texts, learns)
        elif text and not text.isspace():
            texts.append(text)
        elif not turn.calls:
            texts.append(text)
            chat.doubts.append(_empty(turn, "is empty", learns))
        for call in turn.calls:
            uses_tools = True
            texts += (str(call.name), sorted_json(call.arguments))
        example.turn_ends.append(len(texts))
        if role == "user":
            example.questions.append(text)
        elif role == "assistant":
            if turn.marks and learns and turn.marks.get("weight") == 0:
                reason = "is 0, but SageMaker may ignore weights and train on the answer"
                chat.doubts.append(Doubt(f"{turn.at}.weight", reason, unfit=True))
        elif role in TOOL_ROLES:
            uses_tools = True
        elif role not in ROLES or (role == "system" and turn.index > 0):
            chat.doubts.append(Doubt(f"{turn.at}.role", _LATE_SYSTEM if role == "system" else _UNKNOWN_ROLE))
    return uses_tools


def _gather_parts(turn: Turn, chat: Chat, texts: list[str], learns: bool) -> str:
    """Returns all that the turn holds as one text."""
    parts, filled = turn.parts or [], bool(turn.calls or turn.text.strip())
    for index, part in enumerate(parts):
        if not isinstance(part, str):
            chat.doubts += pictures.block_doubts(part, f"{turn.at}.content[{index}]", chat.fields)
            if part.get("type") not in _TEXT_TYPES or not _CONVERSE_MEDIA.isdisjoint(part):
                filled = chat.has_media = True
    if not filled:
        chat.doubts.append(_empty(turn, "holds no text", learns))
    found = list(map(sorted_json, parts))
    texts += found
    return "".join(found)


def _empty(turn: Turn, reason: str, learns: bool) -> Doubt:
    at = turn.at if turn.index < 0 else f"{turn.at}.content"
    return Doubt(at, reason, unfit=turn.role == "user" or (turn.role == "assistant" and learns))


def _unanswered(chat: Chat) -> None:
    roles, field = [turn.role for turn in chat.turns], chat.turns[-1].field
    if field == "completion":
        return
    if "assistant" not in roles:
        raise RowError(field, "has no assistant message, so there is nothing to learn. Add the reply")
    chat.doubts.append(Doubt(field, "does not end with an assistant message"))
    if "user" in roles and "assistant" not in roles[roles.index("user") :]:
        chat.doubts.append(Doubt(field, "has no answer to a question", unfit=True))


def _pair(example: Example, rejected: list[Turn]) -> None:
    """Adds the rejected side from where it parts from the chosen one."""
    chat, texts = example.chat, example.texts
    fork, start, doubted = chat.fork(), len(texts), len(chat.doubts)
    _gather(rejected[fork:], Example(texts, [], "", 0, b"", chat, []), learns=False)
    # Being empty, or calling a tool wrongly, may be just why an answer was rejected.
    if len(chat.doubts) > doubted:
        chat.doubts[doubted:] = [doubt._replace(unfit=False) for doubt in chat.doubts[doubted:]]
    chosen, length = chat.turns[fork:], 0
    for turn in chosen:
        length += len(turn.text) + len(turn.reasoning)
    example.spare = min(length, len("".join(texts[start:])))
    if chosen[-1].text == rejected[-1].text and [t.said for t in chosen] == [t.said for t in rejected[fork:]]:
        chat.doubts.append(Doubt("rejected", "is the same as 'chosen', so the row teaches nothing"))
    elif not fork and "system" in (chosen[0].role, rejected[0].role):
        chat.doubts.append(Doubt("rejected", "has another system message than 'chosen'"))


def _no_question(example: Example) -> None:
    chat = example.chat
    if chat.form != forms.NO_PROMPT or not chat.rejected:
        field = next((turn.field for turn in chat.turns if turn.field != "system"), "messages")
        chat.doubts.append(Doubt(field, _NO_QUESTION, unfit=True))
        return
    # Hugging Face's preference format may leave the prompt as the opening that both answers share.
    shared = commonprefix([chat.turns[-1].text, chat.rejected[-1].text])  # noqa: RUF071 (texts, not paths)
    if len(shared.split()) < 2 and shared.isascii():
        chat.doubts.append(Doubt("prompt", "is missing, and the answers do not open with the same question", True))
        return
    chat.doubts.append(Doubt("prompt", "is missing, so the opening that the answers share is taken for it"))
    # The shared opening runs on into the answers for as long as they agree, so only its start is surely the prompt.
    example.questions.append(match[0] if (match := _FIRST_SENTENCE.match(shared)) else shared)


def _rewarded(chat: Chat, schema: Schema) -> None:
    last = chat.turns[-1]
    if last.role == "assistant" and (last.field != "prompt" or chat.truth is None):
        reason = "ends with an answer, which could be the ground truth or part of the prompt. Use a `transform`"
        chat.doubts.append(Doubt(last.field, reason, unfit=True))
    elif chat.truth is None and schema.rule == "verifiable":
        field = "reference_answer" if chat.form == forms.MESSAGES else "reward_model.ground_truth"
        chat.doubts.append(Doubt(field, "is missing, so the reward has no answer to compare with"))


def _marked(chat: Chat, rule: str) -> None:
    if chat.rejected:
        chat.doubts += marks.pair_doubts(chat.fields)
    elif rule == "demonstration" or (rule == EVALUATION and chat.form != forms.VERL and has_truth(chat)):
        chat.doubts += marks.answer_doubts(chat.fields, chat.turns[-1].text if chat.truth is None else str(chat.truth))


def _pictures(example: Example) -> None:
    chat = example.chat
    chat.doubts += pictures.row_doubts(chat.fields, example.questions)
    if attached := pictures.attached(chat.fields):
        chat.has_media = True
        example.texts.append(shown := sorted_json(attached))
        example.spare += len(shown)
        # The same words about another picture are another question.
        example.questions = [question + shown for question in example.questions]
