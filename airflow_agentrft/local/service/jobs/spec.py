"""One description of a job, whichever API created it."""

from dataclasses import dataclass, field

from airflow_agentrft.local.service.apis.packages import Group, Package
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.outcomes import KINDS

DAY = 86400


@dataclass(slots=True, kw_only=True)
class JobSpec:
    """A job in the terms that both APIs share. `hyperparameters` has the recipe's defaults filled in."""

    name: str
    kind: str
    request: Json
    output_path: str
    document: Json = field(default_factory=dict)
    channels: dict[str, str] = field(default_factory=dict)
    hyperparameters: dict[str, str] = field(default_factory=dict)
    base_model: str = ""
    recipe: str = ""
    source: Package | None = None
    group: Group | None = None
    checkpoint_group: Group | None = None
    evaluator: Json | None = None
    mlflow: Json = field(default_factory=dict)
    max_runtime: float = DAY

    @property
    def in_job_api(self) -> bool:
        return "JobCategory" in self.request

    @property
    def raw(self) -> bool:
        """Whether its category's schema is unknown. Such a job goes through the statuses and makes nothing."""
        return self.kind not in KINDS

    @property
    def namespace(self) -> str:
        return f"job/{self.kind}" if self.in_job_api else "training-job"
