"""The rules for one row. An error is what would fail the job. What would train the wrong thing is unfit."""

import re
from collections.abc import Callable
from os.path import commonprefix

import msgspec

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.rules import marks, nova, pictures
from airflow_agentrft.datasets.rules.chats import EMPTY, ChatRules
from airflow_agentrft.datasets.schema import EVALUATION, Doubt, Row, RowError, Schema, kind_of

#: The forms of a row. Nova's is followed by the optional parts that the row has.
TEXT, LISTS, WHOLE_CHATS, MESSAGES, CONVERSE = "text", "message lists", "whole chats", "'messages'", "Converse"
_NO_QUESTION = "has no message from the user, so the model would see no question"
_OTHER_PROMPT_NAMES = frozenset({"instruction", "question", "query", "context", "conversation", "conversations"})
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uu?id|guid|idx|index|key)$|^unnamed)|[a-z]I[dD]$")
_ID_VALUE = re.compile(r"\d+|[0-9a-fA-F-]{32,}")
_FIRST_SENTENCE = re.compile(r"\s*.*?([.?!。\n]|$)")


class Example(msgspec.Struct, gc=False):
    """What the rules read in a row."""

    #: The texts that the job uses. Ids and other extras are not among them.
    texts: list[str]
    #: What the user says, a message at a time.
    questions: list[str]
    form: str
    #: How many characters of `texts` do not lengthen the model's sequence: a ground truth, or the shorter answer.
    spare: int
    #: The row's JSON, perhaps with white space round it.
    line: bytes


class Rules(ChatRules):
    """Judges the rows of one file.

    :param scorer: for evaluation rows, the name or ARN of the scorer that will compare answers with their ground truth.
    """

    def __init__(self, schema: Schema, nova: bool | None, scorer: str | None = None) -> None:
        super().__init__(schema, nova)
        self._nova = None if schema.rule == EVALUATION else nova
        self._scorer = scorer
        judges: dict[str, Callable[[Row], str]] = {
            "demonstration": self._sft,
            "preference": self._dpo,
            "judged": self._reinforcement,
            "verifiable": self._reinforcement,
            "agent_task": self._agent,
            EVALUATION: self._evaluation,
        }
        self._judge = judges[schema.rule]
        self._shows_pictures = not schema.takes_tables
        self._spare = 0
        self.prompt_column: str | None = None

    def check(self, row: Row, line: bytes = b"") -> Example:
        """Raises `RowError`. Leaves the row's warnings in `doubts`."""
        self._row, self._tools, self._spare = row, None, 0
        self._texts, self._questions, self.doubts = [], [], []
        form = self._judge(row)
        if self._shows_pictures:
            questions = self._questions
            # A search for one character is many times faster than one for a word.
            if "images" in row or "image" in row or (questions and "<" in questions[0]):
                self._pictures(row)
            if row.get("tools"):
                self._keep(row["tools"])
        return Example(self._texts, self._questions, form, self._spare, line)

    def _sft(self, row: Row) -> str:
        if row.get("messages") is None or (row.get("completion") is not None and not self._nova):
            if self._nova:
                self._refuse_open_weight(row, "prompt")
            form = self._prompt(row, "prompt")
            self._text_or_chat("completion", "assistant")
            form = form if type(row["completion"]) is str else LISTS
        else:
            form, roles = self._messages(row)
            if "assistant" not in roles:
                raise RowError("messages", "has no assistant message, so there is nothing to learn. Add the reply")
            if roles[-1] != "assistant":
                self.doubts.append(Doubt("messages", "does not end with an assistant message"))
                if "user" in roles and "assistant" not in roles[roles.index("user") :]:
                    self.doubts.append(Doubt("messages", "has no answer to a question", unfit=True))
        if len(row) > 1 and not marks.FIELDS.isdisjoint(row):
            self.doubts += marks.answer_doubts(row, self._texts[-1] if self._texts else "")
        return form

    def _dpo(self, row: Row) -> str:
        if not marks.FIELDS.isdisjoint(row):
            self.doubts += marks.pair_doubts(row)
        if row.get("messages") is not None and row.get("chosen") is None and (self._nova or nova.is_converse(row)):
            return self._messages(row, ends_in_candidates=True)[0]
        if self._nova:
            self._refuse_open_weight(row, "chosen")
        chosen, rejected = self._require(row, "chosen"), self._require(row, "rejected")
        if prompt := pair_prompt_field(row):
            form = self._prompt(row, prompt)
        else:
            form = "texts with no prompt" if isinstance(chosen, str) else WHOLE_CHATS
            self._system(row)
        self._answers(lambda field: self._text_or_chat(field, "assistant"))
        if type(chosen) is not type(rejected):
            raise RowError("rejected", f"is {kind_of(rejected)}, but 'chosen' is {kind_of(chosen)}. Use one form")
        if not self._questions and not prompt:
            self._prompt_within(row, chosen, rejected)
        if chosen == rejected:
            self.doubts.append(Doubt("rejected", "is the same as 'chosen', so the row teaches nothing"))
        elif isinstance(chosen, list) and _system_message(chosen) != _system_message(rejected):
            self.doubts.append(Doubt("rejected", "has another system message than 'chosen'"))
        return LISTS if prompt and isinstance(chosen, list) else form

    def _answers(self, read: Callable[[str], object]) -> None:
        """Reads "chosen" and then "rejected". An opening that both repeat is kept once."""
        texts, start = self._texts, len(self._texts)
        read("chosen")
        middle, asked, doubted = len(texts), len(self._questions), len(self.doubts)
        self._tools = None
        read("rejected")
        del self._questions[asked:]
        if len(self.doubts) > doubted:
            # Being empty, or calling a tool wrongly, may be just why an answer was rejected.
            kept = [doubt for doubt in self.doubts[doubted:] if not doubt.unfit or doubt.reason == EMPTY]
            self.doubts[doubted:] = [doubt._replace(unfit=False) for doubt in kept]
        while start + 1 < middle < len(texts) - 1 and texts[start] == texts[middle]:
            del texts[middle]
            start += 1
        self._spare = min(len("".join(texts[start:middle])), len("".join(texts[middle:])))

    def _prompt_within(self, row: Row, chosen: object, rejected: object) -> None:
        """Hugging Face's preference format may leave the prompt as the opening that both answers share."""
        if "prompt" in row or not _OTHER_PROMPT_NAMES.isdisjoint(row):
            self._require(row, "prompt")
        if not isinstance(chosen, str) or not isinstance(rejected, str):
            self.doubts.append(Doubt("chosen", _NO_QUESTION, unfit=True))
            return
        shared = commonprefix([chosen, rejected])  # noqa: RUF071 (texts, not paths)
        if len(shared.split()) < 2 and shared.isascii():
            self.doubts.append(Doubt("prompt", "is missing, and the answers do not open with the same question", True))
            return
        self.doubts.append(Doubt("prompt", "is missing, so the opening that the answers share is taken for it"))
        # The shared opening runs on into the answers for as long as they agree, so only its start is surely the prompt.
        self._questions.append(match[0] if (match := _FIRST_SENTENCE.match(shared)) else shared)

    def _reinforcement(self, row: Row) -> str:
        if row.get("messages") is not None and (self._nova or row.get("prompt") is None):
            self._chat(row["messages"], "messages")
            self._needs_question("messages")
            if self._nova is False:
                self.doubts.append(Doubt("messages", "is Nova's form. Open-weight models read 'prompt'"))
            if not self._truth(row.get("reference_answer")) and self._schema.rule == "verifiable":
                reason = "is missing, so the reward has no answer to compare with"
                self.doubts.append(Doubt("reference_answer", reason))
            return MESSAGES
        self._text_or_chat("prompt", "user")
        self._needs_question("prompt")
        if self._nova:
            self.doubts.append(Doubt("prompt", "is the open-weight form. Nova models read 'messages'"))
        if not self._truth(_reward_model(row).get("ground_truth")) and self._schema.rule == "verifiable":
            self.doubts.append(Doubt("reward_model.ground_truth", "is missing, and preset rewards compare with it"))
        return TEXT if type(row["prompt"]) is str else LISTS

    def _agent(self, row: Row) -> str:
        if self.prompt_column is None:
            if not row:
                self._require(row, "prompt")
            self.prompt_column = "prompt" if "prompt" in row else next(iter(row))
        column = self.prompt_column
        if column != "prompt" and "prompt" in row:
            raise RowError("prompt", "is here but not in the file's first row. Give every row a 'prompt'")
        if type(prompt := row.get(column)) is not str:
            prompt = self._require(row, column)
        if column != "prompt":
            self._first_column(row, column)
        if type(prompt) is str:
            self._texts.append(prompt)
            if not prompt or prompt.isspace():
                self._empty(column, "user")
        else:
            self.doubts.append(Doubt(column, f"is {kind_of(prompt)}, but the agent is handed text"))
            self._keep(prompt)
        self._questions = self._texts
        return TEXT

    def _first_column(self, row: Row, column: str) -> None:
        prompt, named = row[column], some([column])
        if isinstance(prompt, dict | list) and column != "messages":
            raise RowError("prompt", f"is missing, and the first column, {named}, is {kind_of(prompt)}", misnamed=True)
        taken = f"is missing, so the service silently takes the first column, {named}"
        is_nested = any(isinstance(value, dict) and "prompt" in value for value in row.values())
        if is_nested or _ID_NAME.search(column):
            raise RowError("prompt", f"{taken}, which is an id. Name the prompt's column 'prompt'", misnamed=True)
        if _ID_VALUE.fullmatch(str(prompt)):
            self.doubts.append(Doubt("prompt", f"{taken}, which holds an id", unfit=True))
        else:
            self.doubts.append(Doubt("prompt", f"{taken}, as the prompt"))

    def _evaluation(self, row: Row) -> str:
        """The five formats of AWS's guide: its own, OpenAI's, Hugging Face's two, and verl's."""
        if row.get("query") is not None or all(row.get(name) is None for name in ("messages", "prompt", "chosen")):
            self._must_be_text(self._require(row, "query"), "query")
            self._prompt(row, "query")
            form, field, truth = "'query'", "response", row.get("response")
            if self._truth(truth) and not isinstance(truth, str):
                self.doubts.append(Doubt("response", f"is {kind_of(truth)}, not text"))
        elif row.get("chosen") is not None:
            self._dpo(row)
            form, field, truth = "'chosen'", "chosen", _last_answer(row["chosen"])
        elif row.get("prompt") is None or (row.get("messages") is not None and row.get("completion") is None):
            form, field = self._messages(row, ends_in_candidates=nova.has_candidates(row))[0], "messages"
            truth = _last_answer(row["messages"])
            if truth is None and self._truth(row.get("reference_answer")):  # A slice of Nova's RLVR data.
                truth = row["reference_answer"]
        elif row.get("completion") is not None:
            self._prompt(row, "prompt")
            self._text_or_chat("completion", "assistant")
            form, field, truth = "'completion'", "completion", _last_answer(row["completion"])
        else:
            self._prompt(row, "prompt")
            form, field, truth = "verl's", "reward_model.ground_truth", _reward_model(row).get("ground_truth")
            if truth is None and isinstance(extra := row.get("extra_info"), dict):
                truth = extra.get("answer")
            self._truth(truth)
        if self._scorer:
            self._needs_truth(row, field, truth)
        return form

    def _needs_truth(self, row: Row, field: str, truth: object) -> None:
        # prime_code runs the test cases in `metadata`.
        if self._scorer == "prime_code" and row.get("metadata"):
            return
        if truth is None or (isinstance(truth, str) and not truth.strip()):
            self.doubts.append(Doubt(field, "holds no ground truth, so the scorer has nothing to compare with", True))

    def _prompt(self, row: Row, field: str) -> str:
        if "system" in row:
            self._system(row)
        self._text_or_chat(field, "user")
        if type(row[field]) is str:
            return TEXT
        self._needs_question(field)
        return LISTS

    def _messages(self, row: Row, *, ends_in_candidates: bool = False) -> tuple[str, list[str]]:
        """The form and the roles of a row whose chat is in `messages`."""
        converse = self._nova or nova.is_converse(row)
        if self._nova is False and "schemaVersion" in row:
            raise RowError("schemaVersion", "marks Nova's Converse form, but the model is not a Nova model")
        if row.get("system") and converse:
            self._content(row["system"], "system", "system")
        elif "system" in row and not converse:
            self._system(row)
        roles = self._chat(row["messages"], "messages", ends_in_candidates=ends_in_candidates)
        if ends_in_candidates:
            self._candidates(row["messages"][-1], f"messages[{len(roles) - 1}]")
        self._needs_question("messages")
        return self._converse(row) if converse else MESSAGES, roles

    def _converse(self, row: Row) -> str:
        if self._schema.rule == EVALUATION:
            self.doubts.append(Doubt("messages", "is in Nova's Converse form, which AWS does not list for evaluation"))
            return CONVERSE
        if self._nova is False:
            self.doubts.append(Doubt("messages", "looks like Nova's Converse form, but the model is not a Nova model"))
            return CONVERSE
        if row.get("toolConfig"):
            self._keep(row["toolConfig"])
        needs_version = bool(self._nova) and self._schema.rule == "demonstration"
        doubts, parts = nova.check_converse(row, self._texts, needs_version=needs_version)
        self.doubts += doubts
        return f"{CONVERSE} with {' and '.join(sorted(parts))}" if parts else CONVERSE

    def _candidates(self, message: Row, at: str) -> None:
        candidates, field = self._require(message, "candidates", at), f"{at}.candidates"
        if not isinstance(candidates, list) or not all(isinstance(candidate, dict) for candidate in candidates):
            raise RowError(field, 'must be a list of {"content": ..., "preferenceLabel": ...}')
        labels = [candidate.get("preferenceLabel") for candidate in candidates]
        if "preferred" not in labels or "non-preferred" not in labels:
            raise RowError(field, "needs one candidate with preferenceLabel 'preferred' and one with 'non-preferred'")

        def read(side: str) -> None:
            for index, candidate in enumerate(candidates):
                if (labels[index] == "preferred") == (side == "chosen"):
                    place = f"{field}[{index}]"
                    self._content(self._require(candidate, "content", place), f"{place}.content", "assistant")

        self._answers(read)

    def _needs_question(self, field: str) -> None:
        if not self._questions:
            self.doubts.append(Doubt(field, _NO_QUESTION, unfit=True))

    def _truth(self, truth: object) -> bool:
        """Keeps a ground truth, which sets rows apart although the model never sees it. False if there is none."""
        if truth is not None:
            self._keep(truth)
            self._spare += len(self._texts[-1])
        return truth is not None

    def _pictures(self, row: Row) -> None:
        self.doubts += pictures.row_doubts(row, self._questions)
        if attached := pictures.attached(row):
            self._keep(attached)
            self._spare += len(self._texts[-1])
            # The same words about another picture are another question.
            self._questions = [question + self._texts[-1] for question in self._questions]

    def _refuse_open_weight(self, row: Row, field: str) -> None:
        self._require(row, field if field in row else "messages")
        raise RowError(field, "is the open-weight form. Nova models need 'messages' in the Converse form")

    def _system(self, row: Row) -> None:
        system = row.get("system")
        if isinstance(system, str):
            self._texts.extend([system] if system else [])
        elif system is not None:
            self.doubts.append(Doubt("system", f"is {kind_of(system)}, not text"))


def pair_prompt_field(row: Row) -> str | None:
    """A pair's prompt may be named "input". Beside an "instruction", that is only half of the prompt."""
    if row.get("prompt") is not None:
        return "prompt"
    return "input" if row.get("input") is not None and row.get("instruction") is None else None


def _reward_model(row: Row) -> Row:
    reward = row.get("reward_model")
    if reward is not None and not isinstance(reward, dict):
        raise RowError("reward_model", f'is {kind_of(reward)}. Write {{"style": ..., "ground_truth": ...}}')
    return reward or {}


def _last_answer(value: str | list[Row]) -> object:
    if isinstance(value, str):
        return value
    answers = [message for message in value if message["role"] == "assistant"]
    return next(filter(None, map(answers[-1].get, ("tool_calls", "candidates", "content"))), None) if answers else None


def _system_message(messages: list[Row]) -> object:
    return messages[0].get("content") if messages[0]["role"] == "system" else None
