"""The calls that invoke a deployed model. Its answer says which package gave it, unless the package has a script."""

import json
from itertools import pairwise
from typing import Any

from airflow_agentrft.local.service.account import Api, operation
from airflow_agentrft.local.service.apis.packages import Package
from airflow_agentrft.local.service.errors import ApiError, invalid
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.serving.bedrock import find
from airflow_agentrft.local.service.serving.custom_models import CustomModels
from airflow_agentrft.local.service.serving.endpoints import Endpoints
from airflow_agentrft.local.service.serving.imports import Imports


class Runtime(Api):
    """A real model takes seconds to answer, so these calls hold the lock only to find it."""

    @operation("sagemaker-runtime", locked=False)
    def invoke_endpoint(self, params: Json) -> Json:
        with self.account.cloud.changed:
            package = self._on_endpoint(params["EndpointName"], params.get("InferenceComponentName"))
        if params.get("ContentType") != "application/json":
            raise ApiError("ModelError", "Received client error (415) from primary: unsupported content type.", 424)
        return {"Body": self._completion(package, params["Body"], "ModelError"), "ContentType": "application/json"}

    @operation("bedrock-runtime", locked=False)
    def invoke_model(self, params: Json) -> Json:
        with self.account.cloud.changed:
            model = find(self.account.api(Imports).models, params["modelId"])
            if model.cold_calls > 0:
                model.cold_calls -= 1
                raise ApiError("ModelNotReadyException", "Model is not ready for inference.", 429)
        body = self._completion(model.package, params.get("body", b""), "ModelErrorException")
        return {"body": body, "contentType": "application/json"}

    @operation("bedrock-runtime", locked=False)
    def converse(self, params: Json) -> Json:
        if ":imported-model/" in params["modelId"]:
            raise invalid("This action doesn't support the model that you provided.")
        with self.account.cloud.changed:
            deployment = find(self.account.api(CustomModels).deployments, params["modelId"])
            if deployment.description["status"] != "Active":
                raise invalid(f"The deployment {deployment.name} is not Active.")
            package = deployment.package
        roles = [turn["role"] for turn in params.get("messages", ())]
        if roles[:1] != ["user"] or any(first == second for first, second in pairwise(roles)):
            raise invalid("A conversation must start with a user message, and its roles must alternate.")
        turns = [{"role": "system", "content": params["system"]}] if "system" in params else []
        messages = [
            {"role": turn["role"], "content": "".join(block.get("text", "") for block in turn["content"])}
            for turn in (*turns, *params["messages"])
        ]
        request = {"messages": messages, "max_tokens": params.get("inferenceConfig", {}).get("maxTokens")}
        message = self._answer(package, request, "ModelErrorException")
        blocks: list[Json] = [{"text": message["content"]}] if message.get("content") else []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"toolUse": {"toolUseId": call["id"], "name": name, "input": arguments}})
        reason = "tool_use" if message.get("tool_calls") else "end_turn"
        return {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": "max_tokens" if message.get("finish_reason") == "length" else reason,
        }

    def _on_endpoint(self, name: str, component_name: str | None) -> Package | None:
        endpoint = self.account.api(Endpoints).by_name.get(name.lower())
        if endpoint is None or not endpoint.answers:
            raise ApiError("ValidationError", f"Endpoint {name} not found.")
        if endpoint.model and component_name is None:
            return endpoint.model.package
        if component_name is None:
            raise ApiError("ValidationError", "Inference Component Name header is required for this endpoint.")
        component = endpoint.components.get(component_name)
        if component is None or not component.answers:
            raise ApiError("ValidationError", f"Inference Component {component_name} not found.")
        return component.package

    def _completion(self, package: Package | None, body: bytes, error_code: str) -> bytes:
        try:
            request = json.loads(body)
            request["messages"] = list(request["messages"])
        except (ValueError, LookupError, TypeError):
            raise ApiError(error_code, "The body must be JSON with `messages`.", 424) from None
        message = self._answer(package, request, error_code)
        reason = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "eos_token")
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return json.dumps({"object": "chat.completion", "choices": [choice]}).encode()

    def _answer(self, package: Package | None, request: Json, error_code: str) -> Json:
        """A script returns text, or a message's fields with an optional `finish_reason`."""
        try:
            answer = self._generate(package, request)
        except Exception as error:
            raise ApiError(error_code, f"Received server error (500) from the model: {error}", 424) from error
        return {"role": "assistant", "content": None} | (answer if isinstance(answer, dict) else {"content": answer})

    def _generate(self, package: Package | None, request: Json) -> Any:
        if package is None:
            return "A simulated answer from the base model."
        messages, answer = request["messages"], getattr(self.account.cloud.backend, "answer", None)
        if package.answers:
            return package.answers(request | {"prompt": messages[-1].get("content")})
        if answer and (text := answer(self._adapter_files(package), messages, request.get("max_tokens"))) is not None:
            return str(text)
        return f"A simulated answer from {package.arn}."

    def _adapter_files(self, package: Package) -> dict[str, bytes]:
        storage, folder = self.account.cloud.storage, f"{package.uri}checkpoints/hf/"
        return {uri.removeprefix(folder): storage.get(uri) or b"" for uri in storage.under(folder)}
