"""Every group of operations that the service serves."""

from airflow_agentrft.local.service.account import Api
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

SERVED_APIS: tuple[type[Api], ...] = (
    *(Hubs, Registry, MlflowApps, TrainingApi, JobApi, Functions, FoundationModels, PriceLists, Quotas, Tags),
    *(Endpoints, Models, Components, AutoScaling, Imports, CustomModels, BedrockTags, Runtime, ServingQuotas),
)
