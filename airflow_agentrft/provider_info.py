"""What Airflow's provider discovery reads."""

from typing import Any

_INTEGRATION = "Amazon SageMaker model customization"


def _modules(package: str, *names: str) -> list[dict[str, Any]]:
    modules = [f"airflow_agentrft.{package}.{name}" for name in names]
    return [{"integration-name": _INTEGRATION, "python-modules": modules}]


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-agentrft",
        "name": "SageMaker model customization",
        "description": "SFT, DPO, RLAIF, RLVR and AgentRFT jobs as deferred tasks.",
        "integrations": [{"integration-name": _INTEGRATION, "tags": ["aws"]}],
        "operators": _modules(
            "operators",
            "bedrock",
            "best_model",
            "dataset",
            "evaluation",
            "evaluator",
            "gate",
            "gepa",
            "orphans",
            "prepare",
            "registry",
            "review",
            "sandbox",
            "serving",
            "stop",
            "submit",
            "summary",
            "training",
            "verl",
        ),
        "sensors": _modules("sensors", "job", "sandbox"),
        "hooks": _modules("hooks", "customization", "sandbox"),
        "triggers": _modules("triggers", "deployment", "job", "model_in_use", "sandbox"),
        "extra-links": [
            f"airflow_agentrft.links.job.{name}" for name in ("ConsoleLink", "LogsLink", "MlflowLink", "PackageLink")
        ]
        + [f"airflow_agentrft.links.deployment.{name}" for name in ("DeploymentLink", "ContainerLogLink")],
        "plugins": [{"name": "agentrft", "plugin-class": "airflow_agentrft.ui.plugin.AgentRFTPlugin"}],
        "config": {
            "agentrft": {
                "description": "Options of the airflow-agentrft provider.",
                "options": {
                    "outage_limit": {
                        "description": "Seconds without any status of a job after which its task fails.",
                        "version_added": "0.1.0",
                        "type": "float",
                        "example": None,
                        "default": "3600",
                    },
                    "prices": {
                        "description": "Your own prices in US dollars, as JSON. They come before AWS's Price List.",
                        "version_added": "0.2.0",
                        "type": "string",
                        "example": '{"RLVR/LORA/*": {"hour": 64}}',
                        "default": "",
                    },
                    "price_cache": {
                        "description": "The folder, from AIRFLOW_HOME, that keeps list prices for a day. May be empty.",
                        "version_added": "0.2.0",
                        "type": "string",
                        "example": None,
                        "default": "agentrft-prices",
                    },
                },
            },
        },
    }
