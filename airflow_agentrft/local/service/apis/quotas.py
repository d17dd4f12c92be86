"""Limits on concurrent jobs, and the Service Quotas call that reports them."""

from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.outcomes import SINGLE_TURN

_UNLIMITED = 100_000


def quota_of(kind: str) -> str:
    """Guess: each category of the Job API has a quota of its own, as the two agent categories do."""
    return "customization" if kind in SINGLE_TURN else kind.lower() if kind in ("Evaluation", "Training") else kind


class Quotas(Api):
    quota_codes: ClassVar[Mapping[str, str | None]] = {
        "customization": "L-92BDBBEF",
        "evaluation": "L-619D690E",
        "AgentRFT": "L-A9CEE0B1",
        "AgentRFTEvaluation": "L-2633C043",
        "training": None,
    }

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self._slots_taken: Counter[str] = Counter()

    def limit(self, name: str) -> int:
        return self.account.cloud.quotas.get(name, _UNLIMITED)

    def check_free_slot(self, kind: str) -> None:
        quota = quota_of(kind)
        limit, used = self.limit(quota), self._slots_taken[quota]
        if used >= limit:
            # Guess: the wording is that of SageMaker's other quotas.
            raise ApiError(
                "ResourceLimitExceeded",
                f"The account-level service limit 'Concurrent {quota} jobs' is {limit} Jobs, with current utilization"
                f" of {used} Jobs and a request delta of 1 Jobs. Please use AWS Service Quotas to request an increase.",
            )

    def take_slot(self, kind: str) -> None:
        self._slots_taken[quota_of(kind)] += 1

    def free_slot(self, kind: str) -> None:
        self._slots_taken[quota_of(kind)] -= 1

    @operation("service-quotas")
    def get_service_quota(self, params: Json) -> Json:
        code = params["QuotaCode"]
        name = next((name for name, known in self.account.cloud.quota_codes.items() if known == code), None)
        if params["ServiceCode"] != "sagemaker" or name is None:
            raise ApiError("NoSuchResourceException", f"The local service has no quota {code}.")
        value = float(self.limit(name))
        return {"Quota": params | {"QuotaName": f"Concurrent {name} jobs", "Value": value, "Adjustable": True}}
