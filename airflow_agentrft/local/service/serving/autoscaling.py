"""Application Auto Scaling's targets. Nothing is scaled: they only block changes. Guess: which, and the wording."""

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.errors import ApiError, invalid
from airflow_agentrft.local.service.http.wire import Json


class AutoScaling(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.targets: dict[str, Json] = {}

    def refuse_if_registered(self, resource: str) -> None:
        if resource in self.targets:
            raise invalid(f"{resource} must not be registered as a scalable target for this change.")

    @operation("application-autoscaling")
    def register_scalable_target(self, params: Json) -> Json:
        self.targets[params["ResourceId"]] = params | {"CreationTime": self.account.now()}
        return {}

    @operation("application-autoscaling")
    def describe_scalable_targets(self, params: Json) -> Json:
        wanted = params.get("ResourceIds", self.targets)
        return {"ScalableTargets": [target for resource, target in self.targets.items() if resource in wanted]}

    @operation("application-autoscaling")
    def deregister_scalable_target(self, params: Json) -> Json:
        if self.targets.pop(params["ResourceId"], None) is None:
            raise ApiError("ObjectNotFoundException", f"No scalable target is registered for {params['ResourceId']}.")
        return {}
