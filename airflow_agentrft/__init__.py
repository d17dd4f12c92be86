"""SageMaker model customization as deferred Airflow tasks.

Names resolve on first use, so that provider discovery and DAG parsing pay only for what they touch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_agentrft.hooks.customization import CustomizationHook
    from airflow_agentrft.hooks.sandbox import SandboxHook
    from airflow_agentrft.jobs.job import Job
    from airflow_agentrft.operators.bedrock import DeleteBedrockOperator, DeployBedrockOperator
    from airflow_agentrft.operators.best_model import BestModelOperator
    from airflow_agentrft.operators.dataset import ValidateDatasetOperator
    from airflow_agentrft.operators.evaluation import AgentEvaluationOperator, ModelEvaluationOperator
    from airflow_agentrft.operators.evaluator import RegisterEvaluatorOperator
    from airflow_agentrft.operators.gate import QualityGateOperator
    from airflow_agentrft.operators.gepa import GEPAOperator
    from airflow_agentrft.operators.orphans import StopOrphanedJobsOperator
    from airflow_agentrft.operators.prepare import PrepareDatasetOperator
    from airflow_agentrft.operators.registry import LatestModelOperator, PromoteModelOperator, RollbackModelOperator
    from airflow_agentrft.operators.review import ReviewModelOperator
    from airflow_agentrft.operators.sandbox import SandboxDatasetOperator, SandboxRolloutOperator
    from airflow_agentrft.operators.serving import DeleteEndpointOperator, DeployEndpointOperator
    from airflow_agentrft.operators.stop import StopJobOperator
    from airflow_agentrft.operators.submit import SubmitJobOperator
    from airflow_agentrft.operators.summary import RunSummaryOperator
    from airflow_agentrft.operators.training import (
        AgentRFTOperator,
        DPOOperator,
        RLAIFOperator,
        RLVROperator,
        SFTOperator,
    )
    from airflow_agentrft.operators.verl import VERLOperator
    from airflow_agentrft.runtime.loops import until_passed
    from airflow_agentrft.runtime.summary import run_summary
    from airflow_agentrft.sensors.job import JobSensor
    from airflow_agentrft.sensors.sandbox import SandboxSensor
    from airflow_agentrft.stopping import (
        History,
        MaxCandidates,
        MaxMetricCalls,
        MaxSteps,
        MaxTokens,
        NoImprovement,
        ScoreThreshold,
        StopCondition,
        StopFile,
        Timeout,
        WorseThanPeers,
    )
    from airflow_agentrft.triggers.model_in_use import ModelInUseTrigger

__version__ = "0.3.0"

_MODULES = {
    "AgentEvaluationOperator": "operators.evaluation",
    "AgentRFTOperator": "operators.training",
    "BestModelOperator": "operators.best_model",
    "CustomizationHook": "hooks.customization",
    "DPOOperator": "operators.training",
    "DeleteBedrockOperator": "operators.bedrock",
    "DeleteEndpointOperator": "operators.serving",
    "DeployBedrockOperator": "operators.bedrock",
    "DeployEndpointOperator": "operators.serving",
    "GEPAOperator": "operators.gepa",
    "History": "stopping",
    "Job": "jobs.job",
    "JobSensor": "sensors.job",
    "LatestModelOperator": "operators.registry",
    "MaxCandidates": "stopping",
    "MaxMetricCalls": "stopping",
    "MaxSteps": "stopping",
    "MaxTokens": "stopping",
    "ModelEvaluationOperator": "operators.evaluation",
    "ModelInUseTrigger": "triggers.model_in_use",
    "NoImprovement": "stopping",
    "PrepareDatasetOperator": "operators.prepare",
    "PromoteModelOperator": "operators.registry",
    "QualityGateOperator": "operators.gate",
    "RLAIFOperator": "operators.training",
    "RLVROperator": "operators.training",
    "RegisterEvaluatorOperator": "operators.evaluator",
    "ReviewModelOperator": "operators.review",
    "RunSummaryOperator": "operators.summary",
    "RollbackModelOperator": "operators.registry",
    "SFTOperator": "operators.training",
    "SandboxDatasetOperator": "operators.sandbox",
    "SandboxHook": "hooks.sandbox",
    "SandboxRolloutOperator": "operators.sandbox",
    "SandboxSensor": "sensors.sandbox",
    "ScoreThreshold": "stopping",
    "StopCondition": "stopping",
    "StopFile": "stopping",
    "StopJobOperator": "operators.stop",
    "StopOrphanedJobsOperator": "operators.orphans",
    "SubmitJobOperator": "operators.submit",
    "Timeout": "stopping",
    "VERLOperator": "operators.verl",
    "ValidateDatasetOperator": "operators.dataset",
    "WorseThanPeers": "stopping",
    "run_summary": "runtime.summary",
    "until_passed": "runtime.loops",
}

__all__ = [
    "AgentEvaluationOperator",
    "AgentRFTOperator",
    "BestModelOperator",
    "CustomizationHook",
    "DPOOperator",
    "DeleteBedrockOperator",
    "DeleteEndpointOperator",
    "DeployBedrockOperator",
    "DeployEndpointOperator",
    "GEPAOperator",
    "History",
    "Job",
    "JobSensor",
    "LatestModelOperator",
    "MaxCandidates",
    "MaxMetricCalls",
    "MaxSteps",
    "MaxTokens",
    "ModelEvaluationOperator",
    "ModelInUseTrigger",
    "NoImprovement",
    "PrepareDatasetOperator",
    "PromoteModelOperator",
    "QualityGateOperator",
    "RLAIFOperator",
    "RLVROperator",
    "RegisterEvaluatorOperator",
    "ReviewModelOperator",
    "RollbackModelOperator",
    "RunSummaryOperator",
    "SFTOperator",
    "SandboxDatasetOperator",
    "SandboxHook",
    "SandboxRolloutOperator",
    "SandboxSensor",
    "ScoreThreshold",
    "StopCondition",
    "StopFile",
    "StopJobOperator",
    "StopOrphanedJobsOperator",
    "SubmitJobOperator",
    "Timeout",
    "VERLOperator",
    "ValidateDatasetOperator",
    "WorseThanPeers",
    "run_summary",
    "until_passed",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
