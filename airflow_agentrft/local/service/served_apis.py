"""Every group of operations that the service serves. One line here adds a group, and its attribute on the service."""

from abc import ABC, abstractmethod
from typing import Generic, Self, overload

from airflow_agentrft.local.service.account import Account, Api, SomeApi
from airflow_agentrft.local.service.apis.functions import Functions
from airflow_agentrft.local.service.apis.hub import Hubs
from airflow_agentrft.local.service.apis.job_api import JobApi
from airflow_agentrft.local.service.apis.mlflow_apps import MlflowApps
from airflow_agentrft.local.service.apis.packages import Registry
from airflow_agentrft.local.service.apis.price_list import PriceLists
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.apis.tags import Tags
from airflow_agentrft.local.service.apis.training_jobs import TrainingApi
from airflow_agentrft.local.service.catalog.judges import FoundationModels
from airflow_agentrft.local.service.serving.autoscaling import AutoScaling
from airflow_agentrft.local.service.serving.bedrock import BedrockTags
from airflow_agentrft.local.service.serving.components import Components
from airflow_agentrft.local.service.serving.custom_models import CustomModels
from airflow_agentrft.local.service.serving.endpoints import Endpoints
from airflow_agentrft.local.service.serving.imports import Imports
from airflow_agentrft.local.service.serving.models import Models
from airflow_agentrft.local.service.serving.quotas import ServingQuotas
from airflow_agentrft.local.service.serving.runtime import Runtime


class Served(Generic[SomeApi]):
    """Registers an `Api`. Read from an instance, it gives that `Api`'s state."""

    def __init__(self, kind: type[SomeApi]) -> None:
        self.kind = kind

    @overload
    def __get__(self, holder: None, _: type) -> Self: ...
    @overload
    def __get__(self, holder: "Apis", _: type) -> SomeApi: ...
    def __get__(self, holder: "Apis | None", _: type) -> SomeApi | Self:
        return self if holder is None else holder.api(self.kind)


class Apis(ABC):
    hubs = Served(Hubs)
    registry = Served(Registry)
    mlflow_apps = Served(MlflowApps)
    endpoints = Served(Endpoints)
    imports = Served(Imports)
    custom_models = Served(CustomModels)
    _training_api = Served(TrainingApi)
    _job_api = Served(JobApi)
    _functions = Served(Functions)
    _foundation_models = Served(FoundationModels)
    _price_lists = Served(PriceLists)
    _quotas = Served(Quotas)
    _tags = Served(Tags)
    _models = Served(Models)
    _components = Served(Components)
    _autoscaling = Served(AutoScaling)
    _bedrock_tags = Served(BedrockTags)
    _runtime = Served(Runtime)
    _serving_quotas = Served(ServingQuotas)

    @abstractmethod
    def api(self, kind: type[SomeApi]) -> SomeApi: ...


class ServedAccount(Account, Apis):
    """An account with an attribute for each registered `Api`."""


REGISTERED: tuple[type[Api], ...] = tuple(entry.kind for entry in vars(Apis).values() if isinstance(entry, Served))
