"""The Bedrock models that may judge an evaluation."""

import json
from datetime import datetime

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.wire import Json

#: Guess: AWS's own list was not seen. These are the judges that its SDK names, for evaluations or for RLAIF.
JUDGES = (
    *(f"amazon.nova-{size}-v1:0" for size in ("micro", "pro", "premier", "2-lite")),
    *(f"anthropic.claude-{name}-v1:0" for name in ("haiku-4-5-20251001", "sonnet-4-5-20250929", "opus-4-5-20251101")),
    *(
        f"anthropic.claude-3-{name}"
        for name in ("haiku-20240307-v1:0", "5-sonnet-20240620-v1:0", "5-sonnet-20241022-v2:0")
    ),
    "meta.llama3-1-70b-instruct-v1:0",
    "mistral.mistral-large-2402-v1:0",
    "openai.gpt-oss-120b-1:0",
    "openai.gpt-oss-20b-1:0",
)


def judge_list(region: str) -> tuple[str, str]:
    """The URI and the content of the file in which AWS lists them."""
    uri = f"s3://jumpstart-cache-prod-{region}/fmhMetadata/supported-llmaj-judge-models.json"
    return uri, json.dumps({"supported_judge_models": [{"model_id": judge} for judge in JUDGES]})


class FoundationModels(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        #: When Bedrock retires a model, by its id.
        self.end_of_life: dict[str, datetime] = {}

    @operation("bedrock")
    def get_foundation_model(self, params: Json) -> Json:
        if (model := params["modelIdentifier"]) not in JUDGES:
            raise ApiError("ResourceNotFoundException", f"The local service has no foundation model {model}.", 404)
        arn = f"arn:aws:bedrock:{self.account.region}::foundation-model/{model}"
        end = self.end_of_life.get(model)
        lifecycle = {"status": "LEGACY", "endOfLifeTime": end.timestamp()} if end else {"status": "ACTIVE"}
        return {"modelDetails": {"modelArn": arn, "modelId": model, "modelLifecycle": lifecycle}}
