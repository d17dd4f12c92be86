"""Runs the user's smoke test against a deployment, and decides whether a failure is the model's or the test's."""

from __future__ import annotations

import dis
import inspect
import logging
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.errors import (
    DeploymentError,
    DeploymentFailedError,
    InvalidInputError,
    NoAnswerError,
    SmokeTestError,
)
from airflow_agentrft.formats import Json
from airflow_agentrft.rendered import is_empty, literal
from airflow_agentrft.serving.chat import MAX_TOKENS, Messages, Reply, as_messages, ask

log = logging.getLogger(__name__)

#: Takes a prompt and options, as `CustomizationHook.chat` does.
Chat = Callable[..., Any]
Check = Callable[[Chat], object]

#: For a second request, when the default limit has cut a reasoning model off.
MORE_TOKENS = 4 * MAX_TOKENS
# The container refused our request, or our time ran out. Guess: the wording of a timeout.
_NOT_THE_MODELS_FAULT = re.compile(r"client error \(4|timed out|timeout", re.I)
_REASONING = re.compile(r"<think>.*?(</think>|$)", re.DOTALL)


def prompts_check(prompts: Any) -> Check | None:
    """A check that each prompt gets an answer. None if there are no prompts."""
    if is_empty(prompts):
        return None
    if isinstance(prompts, str):
        parsed = literal(prompts)
        prompts = parsed if isinstance(parsed, list) else [prompts]
    if not isinstance(prompts, list | tuple):
        raise InvalidInputError(f"smoke_test must be a list of prompts or a function, not {prompts!r}.")
    conversations = [as_messages(prompt) for prompt in prompts]

    def check(chat: Chat) -> None:
        for number, messages in enumerate(conversations, 1):
            if not chat(messages).strip():
                raise NoAnswerError(f"The answer to prompt {number} is empty.")

    return check if conversations else None


def run_smoke_test(aws: AwsClients, check: Check, deployment: Json) -> None:
    """Raises `SmokeTestError` only for a verdict on the model, since that takes the package out of use.

    A test that reaches no verdict raises another `DeploymentError`, so the model does not serve either.
    """
    package, chat = deployment["model_package_arn"], _Chat(aws, deployment)
    refusal = bug = None
    try:
        verdict = check(chat)
        _check_is_a_verdict(check, verdict)
        if verdict is not None and not verdict:
            refusal = f"The function returned {verdict!r}."
    except NoAnswerError as error:
        refusal = str(error)
    except Exception as error:
        refusal = f"The function raised {error!r}."
        # A ValueError after a reply is how json.loads() or int() refuses that reply.
        if not isinstance(error, AssertionError | SmokeTestError) and not (
            isinstance(error, ValueError) and chat.replies
        ):
            bug = error
    no_verdict = f"The smoke test reached no verdict on {package}."
    if refusal and (failed := chat.failed_call):
        kind = DeploymentError if is_transient(failed) else DeploymentFailedError
        raise kind(f"{no_verdict} It could not reach the model, or its request was refused: {failed}") from failed
    if cut_off := [each for each in chat.replies if each.cut_off and (refusal or not _has_answer(each))]:
        raise DeploymentFailedError(
            f"{no_verdict} The token limit cut {len(cut_off)} of {len(chat.replies)} replies off. In a smoke "
            "function, pass chat a higher max_tokens, or an option that shortens the model's reasoning."
        )
    if bug:
        raise DeploymentFailedError(
            f"{no_verdict} {refusal} Fix the function. To refuse a model, it should return False or fail an assert."
        ) from bug
    if refusal:
        raise SmokeTestError(f"{package} failed its smoke test. {refusal}")
    log.info("%s passed its smoke test.", package)


def _check_is_a_verdict(check: Check, result: object) -> None:
    """Raises for a result that would count as a pass, though its author may have meant a refusal."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise TypeError("It must be a plain function, with no async or yield.")
    if result is None and _returns_values(check):
        raise TypeError("It returned None, as re.search() does with no match. Return True or False, or use no return.")
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple | set) else ()
    if any(part is False or part is None for part in parts):
        raise TypeError("It returned several results, and not all are true. Return one, as all() does.")


def _returns_values(check: Check) -> bool:
    """Whether the function has a `return` with a value. If so, a result of None is a mistake and not a pass."""
    while isinstance(check, partial):
        check = check.func
    if (code := getattr(inspect.unwrap(check), "__code__", None)) is None:
        return False
    return any(
        (step.opname == "RETURN_CONST" and step.argval is not None)
        or (step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, step in pairwise(dis.get_instructions(code))
    )


class _Chat:
    """The `chat` that a check is given. It keeps what happened, since the check may catch an error."""

    def __init__(self, aws: AwsClients, deployment: Json) -> None:
        self._aws, self._deployment = aws, deployment
        self.replies: list[Reply] = []
        #: The last error that says nothing about the model.
        self.failed_call: Exception | None = None

    def __call__(self, messages: Messages, **options: Any) -> str | Json:
        try:
            reply = ask(self._aws, self._deployment, messages, **options)
            if reply.cut_off and not options.keys() & {"max_tokens", "max_completion_tokens"}:
                reply = self._at_length(messages, options) or reply
        except Exception as error:
            if not isinstance(error, NoAnswerError) or _NOT_THE_MODELS_FAULT.search(str(error)):
                self.failed_call = error
            raise
        self.replies.append(reply)
        return reply.for_caller(options)

    def _at_length(self, messages: Messages, options: Json) -> Reply | None:
        """None if so many tokens do not fit the model's context, or the endpoint's 60 seconds."""
        try:
            return ask(self._aws, self._deployment, messages, **options, max_tokens=MORE_TOKENS)
        except NoAnswerError:
            return None


def _has_answer(reply: Reply) -> bool:
    return bool(reply.tool_calls or _REASONING.sub("", reply.text).strip())
