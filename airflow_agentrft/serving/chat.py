"""One chat turn with a deployed model, on an endpoint or in Bedrock. Requests and replies have OpenAI's form."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_transient
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import InvalidInputError, NoAnswerError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import COMPONENTS
from airflow_agentrft.rendered import literal
from airflow_agentrft.serving import bedrock_converse, names
from airflow_agentrft.serving.calls import Calls

log = logging.getLogger(__name__)

Messages = str | Sequence[Mapping[str, Any]]

#: An endpoint's container has 60 s to answer.
MAX_TOKENS = 1024
#: Bedrock unloads an idle model. Loading it again has been seen to take two minutes.
COLD_START_SECONDS = 600.0
_MODEL_ERRORS = {"ModelError", "ModelErrorException", "ModelTimeoutException"}


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: list[Json]
    #: It reached `max_tokens` before the model had finished.
    cut_off: bool

    def for_caller(self, options: Mapping[str, Any]) -> str | Json:
        """The text, or the whole message if the caller offered tools."""
        if not options.get("tools"):
            return self.text
        return {"role": "assistant", "content": self.text, "tool_calls": self.tool_calls}


def as_messages(messages: Any) -> list[Json]:
    if isinstance(messages, str) and messages.strip():
        return [{"role": "user", "content": messages}]
    turns = messages if isinstance(messages, list | tuple) else []
    if not turns or not all(
        isinstance(each, Mapping) and "role" in each and each.keys() & {"content", "tool_calls"} for each in turns
    ):
        raise InvalidInputError(
            f'A prompt must be text, or a list of {{"role": ..., "content": ...}} messages, not {messages!r}.'
        )
    return [dict(each) for each in turns]


def chat(aws: AwsClients, deployment: Mapping[str, Any] | str, messages: Messages, **options: Any) -> str | Json:
    reply = ask(aws, deployment, messages, **options)
    if reply.cut_off:
        log.warning("The reply was cut off at the token limit. Raise max_tokens to get all of it.")
    return reply.for_caller(options)


def ask(aws: AwsClients, deployment: Mapping[str, Any] | str, messages: Messages, **options: Any) -> Reply:
    """Waits through throttling and a cold start."""
    if options.get("stream"):
        raise InvalidInputError("chat returns a whole reply, so it does not take stream.")
    given = {key: value for key, value in options.items() if value is not None}
    limit = {} if "max_completion_tokens" in given else {"max_tokens": MAX_TOKENS}
    request, address = {"messages": as_messages(messages), **limit, **given}, _address(aws, deployment)
    if "model_id" not in address:
        send = partial(_ask_endpoint, aws, address, request)
    else:
        nova = ":custom-model-deployment/" in address["model_id"]
        send = partial(_ask_nova if nova else _ask_imported_model, aws, address["model_id"], request)
    try:
        return retry_transient(send, COLD_START_SECONDS, when=_is_passing)
    except Exception as error:
        if error_code(error) in _MODEL_ERRORS:
            raise NoAnswerError(f"The model failed on the prompt: {error_message(error)}") from error
        raise


def _is_passing(error: BaseException) -> bool:
    return error_code(error) not in _MODEL_ERRORS and is_transient(error)


def _address(aws: AwsClients, deployment: Any) -> Json:
    if isinstance(deployment, str) and deployment.lstrip().startswith("{"):
        deployment = literal(deployment)
    if isinstance(deployment, Mapping) and (deployment.get("endpoint_name") or deployment.get("model_id")):
        return {key: value for key, value in deployment.items() if value}
    arn = parse_arn(deployment)
    if arn and arn.service == "bedrock":
        return {"model_id": deployment}
    if arn or not isinstance(deployment, str):
        raise InvalidInputError(
            "deployment must be what a deploying task returned, an endpoint's name, ENDPOINT/ADAPTER, or the ARN of "
            f"a model in Bedrock, not {deployment!r}."
        )
    endpoint, is_adapter, adapter = deployment.partition("/")
    name = names.endpoint_name(endpoint)
    component = names.adapter(name, names.adapter_name(adapter)) if is_adapter else names.component(name)
    if COMPONENTS.find(Calls(aws, "sagemaker"), component):
        return {"endpoint_name": name, "inference_component_name": component}
    if is_adapter:
        raise InvalidInputError(f"{name} has no adapter {adapter}. See `agentrft endpoints show {name}`.")
    return {"endpoint_name": name}


def _ask_endpoint(aws: AwsClients, address: Json, request: Json) -> Reply:
    component = address.get("inference_component_name")
    reply = aws.client("sagemaker-runtime").invoke_endpoint(
        EndpointName=address["endpoint_name"],
        ContentType="application/json",
        Body=json.dumps(request),
        **({"InferenceComponentName": component} if component else {}),
    )
    return _read(reply["Body"].read())


def _ask_imported_model(aws: AwsClients, model_id: str, request: Json) -> Reply:
    """Converse refuses imported Qwen and GPT-OSS models, and OpenAI's chat format works for all."""
    client = aws.client("bedrock-runtime")
    reply = client.invoke_model(modelId=model_id, contentType="application/json", body=json.dumps(request))
    return _read(reply["body"].read())


def _ask_nova(aws: AwsClients, model_id: str, request: Json) -> Reply:
    reply = aws.client("bedrock-runtime").converse(modelId=model_id, **bedrock_converse.request(request))
    blocks = reply["output"].get("message", {}).get("content", ())
    text = "".join(block.get("text", "") for block in blocks)
    return Reply(text, bedrock_converse.tool_calls(blocks), cut_off=reply.get("stopReason") == "max_tokens")


def _read(body: bytes) -> Reply:
    try:
        choice = json.loads(body)["choices"][0]
        message, cut_off = choice["message"], choice.get("finish_reason") == "length"
        return Reply(str(message.get("content") or ""), list(message.get("tool_calls") or ()), cut_off)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NoAnswerError(f"The model's reply is not a chat completion: {body[:300]!r}") from None
