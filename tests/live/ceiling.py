"""The most that `make test-aws` can cost, by the provider's own high estimates at the account's prices."""

import math
import os

from airflow_agentrft.jobs.cost.estimates import estimate
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
from airflow_agentrft.jobs.job import EVALUATION, Job
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.serving.hosting_configs import offered
from airflow_agentrft.serving.packages import TrainedModel
from tests.live.account import AGENT_STEPS, BATCH, HOUR, ROWS
from tests.live.loop import RUN_CAP

#: After this long with an endpoint, the run is interrupted and cleans up.
ENDPOINT_HOURS = 4
#: More than any row of the checks' own data has.
_ROW_TOKENS = 100


def in_words(account):
    parts = _parts(account)
    lines = [f"  {what}: {'no price is known' if usd == math.inf else f'${usd:,.2f}'}" for what, usd in parts.items()]
    total = sum(parts.values())
    most = "is unknown, since a price is missing" if total == math.inf else f"is ${math.ceil(total):,}"
    rest = "Not counted: the time to stop a job or delete an endpoint, storage, Lambda, your agent, and Bedrock."
    return "\n".join([f"The most that it can cost {most}:", *lines, rest])


def _parts(account):
    prices = PriceList(account.aws, os.environ.get("AIRFLOW__AGENTRFT__PRICES"))

    def job(model, technique, rows, kind="TrainingJob", **hyperparameters):
        arn = f"arn:aws:sagemaker:{account.aws.region}:aws:hub-content/SageMakerPublicHub/Model/{model}/1.0.0"
        details = {"base_model_arn": arn, "training_config": {"Peft": "LORA"}, "max_runtime": HOUR}
        planned = Job("", kind, "", "Planned", technique=technique, hyperparameters=hyperparameters, **details)
        try:
            return estimate(planned, Workload(rows, rows * _ROW_TOKENS), prices.of_job(planned)).high or math.inf
        except NoPriceError:
            return math.inf

    def endpoint(model):
        try:
            return 2 * ENDPOINT_HOURS * prices.of_hosting(instance_for(account, model)).hourly
        except NoPriceError:
            return math.inf

    epoch = {"max_epochs": 1, "global_batch_size": BATCH}
    parts = {
        "the training jobs": sum(job(account.model, each, ROWS, **epoch) for each in ("SFT", "SFT", "DPO")),
        "the evaluation": job(account.model, EVALUATION, 8, max_new_tokens=128),
    }
    if "agent_env" in account.settings:
        steps = {"global_batch_size": 32, "group_size": 2, "max_steps": AGENT_STEPS}
        parts["the agent jobs"] = 2 * job(account.agent_model, "AgentRFT", 64, "AgentRFT", **steps) + job(
            account.agent_model, EVALUATION, 64, "AgentRFTEvaluation"
        )
    hours = f"2 instances for {ENDPOINT_HOURS} hours, if you agree when asked"
    if "lambda_role" in account.settings:
        parts["the loop's two runs, by their caps"] = 2 * RUN_CAP
        parts[f"the loop's endpoint, {hours}"] = endpoint(account.small_model)
    return parts | {f"the serving checks' endpoint, {hours}": endpoint(account.model)}


def instance_for(account, model):
    trained = TrainedModel(account.aws, model, model, None, "", "", restricted=False)
    return account.settings.get("instance_type") or next(iter(offered(trained, for_adapters=True)))
