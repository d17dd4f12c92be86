"""AWS's Price List for SageMaker. A rate is either one that a user recorded on AWS, or says that it is made up."""

import json
from collections.abc import Iterator

from airflow_agentrft.local.service.account import Api, operation
from airflow_agentrft.local.service.catalog.recipes import MODELS
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.paging import page
from airflow_agentrft.local.service.http.wire import Json

_MADE_UP = "made up by the local service"
_RECORDED = "as recorded on AWS"
_SERVED_FROM = ("us-east-1", "eu-central-1", "ap-south-1")
_REGIONS = {"us-east-1": "USE1", "us-west-2": "USW2", "eu-west-1": "EU", "ap-northeast-1": "APN1"}
_TOKENS, _HOURS = "1M tokens", "Hrs"

#: By technique: the unit, the rates for LoRA and for all weights, and where they come from.
_FINE_TUNING = {
    "SFT": (_TOKENS, 2, 4, _MADE_UP),
    "DPO": (_TOKENS, 3, 6, _MADE_UP),
    "RLVR": (_HOURS, 80, 100, _RECORDED),
    "RLAIF": (_HOURS, 80, 100, _RECORDED),
}
#: Recorded for this model. The other models use the same rates.
_AGENT_MODEL, _AGENT_TOKENS = "openai-reasoning-gpt-oss-20b", {"Prefill": 0.12, "Sample": 0.30, "Train": 0.36}
_RECORDED_HOSTING = {"ml.g6e.12xlarge": 13.1158}
_INSTANCES = {
    "ml.g5.xlarge": 1.5,
    "ml.g5.12xlarge": 7,
    "ml.g6.12xlarge": 6,
    "ml.g6e.xlarge": 2.5,
    "ml.g6e.12xlarge": 13,
    "ml.g6e.48xlarge": 38,
    "ml.p4d.24xlarge": 25,
    "ml.p5.48xlarge": 63,
}


class PriceLists(Api):
    @operation("pricing", rate=5)
    def get_products(self, params: Json) -> Json:
        if self.account.region not in _SERVED_FROM:
            raise ApiError("UnknownOperationException", f"AWS serves the Price List only from {_SERVED_FROM}.", 404)
        products = _products() if params["ServiceCode"] == "AmazonSageMaker" else ()
        filters = params.get("Filters", ())
        matching = [each for each in products if all(_matches(each["product"]["attributes"], f) for f in filters)]
        found, token = page(list(enumerate(matching)), lambda entry: entry[:1], params, size=100)
        return {"FormatVersion": "aws_v1", "PriceList": [json.dumps(product) for _, product in found], **token}


def _matches(attributes: Json, condition: Json) -> bool:
    value, wanted = str(attributes.get(condition["Field"], "")).lower(), str(condition["Value"]).lower()
    if condition["Type"] in ("ANY_OF", "NONE_OF"):
        return value in wanted.split(",") if condition["Type"] == "ANY_OF" else value not in wanted.split(",")
    return wanted in value if condition["Type"] == "CONTAINS" else wanted == value


def _products() -> Iterator[Json]:
    for region, code in _REGIONS.items():
        for usage, unit, usd, origin, attributes in _rates():
            rate = {"unit": unit, "pricePerUnit": {"USD": f"{usd:.10f}"}, "description": origin}
            yield {
                "product": {"attributes": {"regionCode": region, "usagetype": f"{code}-{usage}", **attributes}},
                "serviceCode": "AmazonSageMaker",
                "terms": {"OnDemand": {"term": {"priceDimensions": {"rate": rate}}}},
            }


def _rates() -> Iterator[tuple[str, str, float, str, Json]]:
    for instance, usd in _INSTANCES.items():
        origin = _RECORDED if instance in _RECORDED_HOSTING else _MADE_UP
        yield f"Host:{instance}", _HOURS, _RECORDED_HOSTING.get(instance, usd), origin, {"instanceName": instance}
        yield f"Train:{instance}", _HOURS, usd, _MADE_UP, {"instanceName": instance}
        yield f"Notebk:{instance}", _HOURS, 2 * usd, _MADE_UP, {"instanceName": instance}
    for model, offered in MODELS.items():
        for technique, lora in sorted({(recipe.technique, recipe.lora) for recipe in offered.recipes}):
            if technique in _FINE_TUNING:
                unit, lora_usd, full_usd, origin = _FINE_TUNING[technique]
                usage = f"ServerlessTraining:FineTuning-{technique}-{'LORA' if lora else 'FULLRANK'}-{model}"
                yield usage, unit, lora_usd if lora else full_usd, origin, {"modelname": model}
            elif technique.startswith("MTRL"):
                yield from _agent_rates(model, "Finetuning" if technique == "MTRL" else "Evaluation")
        # Guess: the whole entry. It has the attributes that AWS's entries for agent jobs have.
        for token_type, usd in (("Input", 0.25), ("Output", 0.5)):
            attributes = {"modelname": model, "component": "Serverless:Evaluation", "tokentype": token_type}
            yield f"Serverless:Eval-{token_type}-{model}", _TOKENS, usd, _MADE_UP, attributes


def _agent_rates(model: str, work: str) -> Iterator[tuple[str, str, float, str, Json]]:
    for token_type, usd in _AGENT_TOKENS.items():
        if work == "Finetuning" or token_type != "Train":
            attributes = {"modelname": model, "component": f"MultiTurnRFT:{work}", "tokentype": token_type}
            origin = _RECORDED if model == _AGENT_MODEL else _MADE_UP
            yield f"MultiTurnRFT:{work}-LORA-{token_type}-{model}", _TOKENS, usd, origin, attributes
