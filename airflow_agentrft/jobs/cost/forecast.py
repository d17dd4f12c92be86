"""What another task's job will cost, from as many of its arguments as the run has settled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.estimates import estimate
from airflow_agentrft.jobs.cost.prices import PriceList
from airflow_agentrft.jobs.cost.unchecked_data import measure
from airflow_agentrft.jobs.job import ANSWERS_ONLY, EVALUATION, TRAINING_JOB, Job
from airflow_agentrft.jobs.requests import hyperparameters, lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.recipes import Recipe, find_recipe, read_spec
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.rendered import names
from airflow_agentrft.techniques import technique_named

#: The arguments that decide a job's price, and those that decide its size.
PRICE_ARGUMENTS = ("hub_name", "training_type", "instance_type", "instance_count")
SIZE_ARGUMENTS = (
    "training_dataset",
    "validation_dataset",
    "dataset",
    "check_dataset",
    "hyperparameters",
    "sequence_length",
    "max_runtime",
    "benchmark",
    "subtasks",
    "evaluator_model",
    "request_overrides",
)


@dataclass(frozen=True)
class FutureJob:
    #: A technique's name, `EVALUATION`, or None for a job on instances.
    technique: str | None
    runs_agent: bool
    #: `model`, and the arguments above.
    given: Mapping[str, Any]
    #: Whether all of `SIZE_ARGUMENTS` are known.
    sized: bool

    def forecast(self, aws: AwsClients, prices: PriceList) -> Charge | None:
        """None if the model cannot be found. It has no estimate if the size is unknown. Raises `NoPriceError`."""
        arguments = Arguments(self.given, aws.region)
        if self.technique is None:
            instance = arguments.text("instance_type") or ""
            job = self._job(arguments, instances={instance: int(arguments.text("instance_count") or 1)})
            price = prices.of_job(job)
            return Charge("", job.kind, aws.region, price=price, estimate=estimate(job, Workload(), price))
        if (model := lookups.resolve_model(aws, arguments)) is None:
            return None
        lora = (arguments.text("training_type") or "LORA").upper() == "LORA"
        job = self._job(arguments, base_model_arn=model.arn, training_config={"Peft": lora})
        price = prices.of_job(job)
        # An override can change anything in a request, so then only the task itself can tell.
        sized = self.sized and not arguments.mapping("request_overrides")
        workload = self._workload(aws, arguments) if sized else None
        if workload is None:
            return Charge("", job.kind, aws.region, price=price)
        workload.defaults = self._defaults(aws, arguments, model, lora=lora)
        return Charge("", job.kind, aws.region, price=price, estimate=estimate(job, workload, price))

    def _job(self, arguments: Arguments, **details: Any) -> Job:
        kind = TRAINING_JOB
        if self.runs_agent:
            kind = "AgentRFTEvaluation" if self.technique == EVALUATION else "AgentRFT"
        # A judge's settings are for its second job.
        settings = {"task": ANSWERS_ONLY} if arguments.text("evaluator_model") else arguments.mapping("hyperparameters")
        if benchmark := arguments.text("benchmark"):
            settings = settings | {"task": benchmark.lower(), "subtask": ",".join(names(self.given.get("subtasks")))}
        inputs = {"validation": uri} if (uri := arguments.text("validation_dataset")) else {}
        details |= {"hyperparameters": settings, "inputs": inputs, "max_runtime": arguments.max_runtime()}
        return Job("", kind, "", "Planned", technique=self.technique, **details)

    def _workload(self, aws: AwsClients, arguments: Arguments) -> Workload | None:
        """None if the data cannot be read yet, as when a task in between will write it."""
        from airflow_agentrft.datasets import check_dataset

        if arguments.text("benchmark"):
            return Workload()
        dataset = arguments.text("training_dataset") or arguments.text("dataset") or ""
        if not arguments.flag("check_dataset", default=True):
            return measure(aws, dataset)
        if not (location := lookups.dataset_location(aws, dataset)):
            return None
        rows = "AgentRFT" if self.runs_agent else "evaluation" if self.technique == EVALUATION else self.technique
        report = check_dataset(location, rows or "", s3=aws.client("s3"), convert=False, write=False)
        return Workload().take_size(report) if report.complete and report.rows else None

    def _defaults(self, aws: AwsClients, arguments: Arguments, model: lookups.Model, *, lora: bool) -> dict[str, str]:
        if self.technique != EVALUATION:
            name, length = technique_named(self.technique).name, arguments.text("sequence_length")
            return hyperparameters.defaults(find_recipe(aws, model, name, lora=lora, sequence_length=length))
        for entry in (model.document or {}).get("RecipeCollection", ()):
            if not self.runs_agent and entry.get("EvaluationType", "").startswith("Deterministic"):
                return hyperparameters.defaults(Recipe(read_spec(aws, entry)))
        return {}
