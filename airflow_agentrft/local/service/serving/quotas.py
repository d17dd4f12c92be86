"""The quotas on serving, as Service Quotas lists them. Guess: the code of each instance type."""

import zlib

from airflow_agentrft.local.service.account import Api, operation
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.serving.catalog import INSTANCES
from airflow_agentrft.local.service.serving.imports import DEFAULT_QUOTAS


class ServingQuotas(Api):
    @operation("service-quotas")
    def list_service_quotas(self, params: Json) -> Json:
        instances = self.account.api(Quotas).limit("endpoint instances")
        models = self.account.cloud.quotas.get("imported models", DEFAULT_QUOTAS["imported models"])
        quotas = {
            "sagemaker": [
                (f"L-{zlib.crc32(each.encode()):08X}", f"{each} for endpoint usage", instances) for each in INSTANCES
            ],
            "bedrock": [("L-45B04988", "Imported models per account", models)],
        }.get(params["ServiceCode"], [])
        return {"Quotas": [{"QuotaCode": code, "QuotaName": name, "Value": value} for code, name, value in quotas]}
