"""What `chat` sends and returns, and which outcomes of a smoke test are a verdict on the model."""

import json
import re
from functools import partial

import pytest

from airflow_agentrft import errors
from airflow_agentrft.serving.smoke_test import prompts_check, run_smoke_test
from tests.serving.tasks import NOVA, QWEN

TOOLS = [{"type": "function", "function": {"name": "find_order", "parameters": {"type": "object"}}}]
CALL = {"id": "call1", "type": "function", "function": {"name": "find_order", "arguments": '{"number": 7}'}}

pytestmark = pytest.mark.usefixtures("in_us_east_1")


def deploy(service, tasks, where, answers):
    package = service.add_package(model=NOVA if where == "nova" else QWEN, answers=answers)
    return (tasks.endpoint if where == "endpoint" else tasks.bedrock)(package, smoke_test=None).run()


def thinker(row):
    """Needs 1,500 tokens for "Plan", never ends for "Ponder", and answers anything else at once."""
    if row["prompt"] == "Crash":
        raise RuntimeError("out of memory")
    if row["prompt"] == "Ponder aloud":
        return {"content": "<think>First the trains", "finish_reason": "length"}
    if row["prompt"] == "Ramble":
        return {"content": "Go by train, and then", "finish_reason": "length"}
    if row["prompt"] == "Ponder" or (row["prompt"] == "Plan" and row["max_tokens"] < 1500):
        return {"finish_reason": "length"}
    return "Go by train."


def asserts_bus(chat):
    assert "bus" in chat("Hi")


def asserts_word(word, chat):
    for prompt in ("Hi", "Hello"):
        assert word in chat(prompt)


def has_no_else(chat):  # noqa: RET503
    if "bus" in chat("Hi"):
        return True


async def forgets_to_run(chat):
    return False


PASSES, VERDICT = None, errors.SmokeTestError
CHECKS = {
    "reasons past the default limit": (prompts_check(["Plan"]), PASSES),
    "raises the limit itself": (lambda chat: "train" in chat("Plan", max_tokens=2000), PASSES),
    "is satisfied with the start of a reply": (lambda chat: "train" in chat("Ramble"), PASSES),
    "never ends its reasoning": (prompts_check(["Ponder"]), "token limit"),
    "never ends its reasoning, in the text": (prompts_check(["Ponder aloud"]), "token limit"),
    "sets too low a limit": (lambda chat: "train" in chat("Plan", max_tokens=100), "token limit"),
    "misses what was cut off": (lambda chat: "bus" in chat("Ramble"), "token limit"),
    "has a typo": (lambda chat: chat("Hi").lowercase(), "Fix the function"),
    "breaks before it asks": (lambda chat: int("x"), "Fix the function"),
    "only asserts": (partial(asserts_word, "train"), PASSES),
    "finds a match": (lambda chat: re.search("train", chat("Hi")), PASSES),
    "finds no match": (lambda chat: re.search("bus", chat("Hi")), "returned None"),
    "has no else": (has_no_else, "returned None"),
    "returns a list": (lambda chat: [word in chat("Hi") for word in ("train", "bus")], "several results"),
    "returns a reason too": (lambda chat: ("bus" in chat("Hi"), "No bus."), "several results"),
    "is async": (forgets_to_run, "plain function"),
    "sends a bad prompt": (lambda chat: chat("Hi") and chat([{"text": "Hi"}]), "A prompt must be"),
    "returns False": (lambda chat: "bus" in chat("Hi"), VERDICT),
    "asserts": (asserts_bus, VERDICT),
    "cannot parse the reply": (lambda chat: json.loads(chat("Hi")), VERDICT),
    "crashes the model": (prompts_check(["Crash"]), VERDICT),
}


@pytest.mark.parametrize("where", ["endpoint", "nova"])
def test_only_what_the_model_did_wrong_is_a_verdict(service, tasks, hook, subtests, where):
    deployment = deploy(service, tasks, where, thinker)

    for name, (check, expected) in CHECKS.items():
        with subtests.test(name):
            if expected is PASSES:
                run_smoke_test(hook.aws, check, deployment)
                continue
            with pytest.raises(errors.DeploymentFailedError, match=None if expected is VERDICT else expected) as caught:
                run_smoke_test(hook.aws, check, deployment)
            assert isinstance(caught.value, VERDICT) == (expected is VERDICT)


@pytest.mark.parametrize("where", ["endpoint", "import", "nova"])
def test_chat_carries_a_tool_call_there_and_back(service, tasks, hook, where):
    deployment = deploy(
        service, tasks, where, lambda row: {"tool_calls": [CALL]} if len(row["messages"]) == 1 else "Sent"
    )
    question = {"role": "user", "content": "Where is order 7?"}

    message = hook.chat(deployment, [question], tools=TOOLS, temperature=0, stop="END")
    result = {"role": "tool", "tool_call_id": "call1", "content": "It left today."}

    assert message == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert hook.chat(deployment, [question, message, result], tools=TOOLS)["content"] == "Sent"
    if where == "nova":
        first, second = (call.params for call in service.calls_to("Converse"))
        assert first["inferenceConfig"] == {"maxTokens": 1024, "temperature": 0, "stopSequences": ["END"]}
        assert first["toolConfig"]["tools"][0]["toolSpec"]["name"] == "find_order"
        assert second["messages"][2]["content"][0]["toolResult"]["toolUseId"] == "call1"


def test_options_reach_the_container_and_nova_refuses_one_that_it_would_drop(service, tasks, hook):
    echo = deploy(service, tasks, "endpoint", lambda row: f"{row['temperature']} {row['seed']} {row['max_tokens']}")

    assert hook.chat(echo, "Hi", temperature=0, seed=1) == "0 1 1024"
    with pytest.raises(errors.InvalidInputError, match="does not take seed"):
        hook.chat(deploy(service, tasks, "nova", None), "Hi", seed=1)
