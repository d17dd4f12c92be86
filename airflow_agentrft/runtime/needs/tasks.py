"""Reads from a task's arguments what it will need of the account."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from airflow.sdk import XComArg

from airflow_agentrft import rendered
from airflow_agentrft.aws import permissions
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.cost.prices import NoPriceError
from airflow_agentrft.jobs.requests import lookups
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.registry.packages import model_in_use
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.needs import account
from airflow_agentrft.runtime.needs.findings import Check, Verdict, at_most_a_warning, verdict_of
from airflow_agentrft.runtime.needs.roles import Role
from airflow_agentrft.runtime.needs.serving import ServingCheckup
from airflow_agentrft.runtime.other_jobs import caps_of, forecast, value_of
from airflow_agentrft.runtime.preflight import LaterTask, NotKnownYet
from airflow_agentrft.serving.hosting_configs import offered
from airflow_agentrft.serving.inventory import on_endpoint
from airflow_agentrft.serving.packages import TrainedModel

_DATA = ("sources", "exclude", "training_dataset", "validation_dataset", "dataset")


@dataclass(frozen=True)
class Need:
    name: str
    check: Check
    #: The verdict's other inputs. Needs with the same name and the same inputs are checked only once.
    depends_on: object = None


def uses_aws(task: upstream.Task) -> bool:
    ours = any(each.__module__.startswith("airflow_agentrft.") for each in task.operator_class.__mro__)
    return ours and "aws_conn_id" in task.template_fields


def not_known(argument: object) -> Verdict:
    return "unchecked", f"Its {argument} is known only once the run gets there."


class TaskNeeds:
    """:param beside: All the tasks being checked. A deployment may serve the model that one of them trains."""

    def __init__(self, later: LaterTask, beside: Sequence[LaterTask]) -> None:
        self._later, self._task, self._beside = later, later.task, beside
        self._fields = set(self._task.template_fields)
        self._is_job = is_kind(self._task, TaskKind.JOB) and "role" in self._fields
        self._deploys = is_kind(self._task, TaskKind.DEPLOYMENT) and "role" in self._fields
        self._evaluates = is_kind(self._task, TaskKind.EVALUATION)
        self._technique: str | None = getattr(self._task.operator_class, "technique", None)
        self._agents = "agent_env" in self._fields
        self._has_recipe = self._is_job and (self._evaluates or self._technique is not None)

    def __iter__(self) -> Iterator[Need]:
        """An unknown or invalid argument hides only the needs that depend on it. The others are still listed."""
        readers: list[Callable[[], Iterator[Need]]] = [
            self._role,
            *(partial(self._bucket, name) for name in ("s3_output_path", "destination")),
            *(partial(self._data, name) for name in _DATA),
            *(partial(self._group, name) for name in ("model_package_group", "checkpoint_package_group")),
            self._model,
            self._job,
            self._price,
            self._serving,
        ]
        for read in readers:
            try:
                yield from read()
            except NotKnownYet as unknown:
                yield Need(f"{unknown} of {self._task.task_id}", partial(not_known, unknown), self._task.dag_id)
            except Exception as error:
                yield Need(f"arguments of {self._task.task_id}", partial(_raise, error), repr(error))

    def verdict(self, need: Need) -> Verdict:
        """Raises as `verdict_of` does."""
        key = ("need", need.name, repr(need.depends_on), id(self._later.aws))
        try:
            return self._later.once(key, partial(verdict_of, need.check))
        except NotKnownYet as unknown:
            return not_known(unknown)

    def _text(self, name: str) -> str | None:
        return rendered.text(name, value_of(self._later, name))

    def _required(self, name: str) -> str:
        """An empty value counts as unknown: it may be a param that the user fills in when triggering the DAG."""
        if value := self._text(name):
            return value
        raise NotKnownYet(name)

    def _is_set(self, name: str) -> bool:
        try:
            return not rendered.is_empty(value_of(self._later, name))
        except NotKnownYet:
            return True

    def _role(self) -> Iterator[Need]:
        if self._is_job:
            kind, work = "job", "agents" if self._agents else "jobs"
        elif self._deploys:
            kind, work = "serving", "endpoints" if "endpoint_name" in self._fields else "bedrock"
        elif "lambda_role" in self._fields and upstream.argument(self._task, "reward_function"):
            kind, work = "reward", "rewards"
            if upstream.argument(self._task, "lambda_role") is None and not self._is_set("lambda_role"):
                raise InvalidInputError("reward_function needs lambda_role. Give it the stack's output LambdaRole.")
        else:
            return
        argument = "lambda_role" if kind == "reward" else "role"
        aws, arn = self._later.aws, self._required(argument)
        role = self._later.once(("role", id(aws), argument, arn), partial(Role, aws, argument, arn))
        name, trust = f"role {role.name}", permissions.trust(kind, [work])
        yield Need(name, partial(role.trusts, trust), [role.arn, trust])
        try:
            _ = role.described
        except Exception:
            return  # The trust check above reports this error.
        yield self._documented(role, kind, work)
        for action, uri in self._files_of_role():
            yield Need(f"{name} on {uri}", partial(role.may_use, action, uri), action)
        if kind != "reward" and (key := self._text("kms_key_id")):
            yield Need(f"{name} on the KMS key", partial(role.may_use_key, key), key)
        if self._is_set("evaluator_model"):
            yield Need(f"{name} with a judge", role.may_run_a_judge)
        if self._is_set("alarms"):
            yield Need(f"{name} on alarms", role.may_read_alarms)

    def _documented(self, role: Role, kind: str, work: str) -> Need:
        """The permissions that the template of `agentrft init` gives for what this task does."""
        aws, group, mlflow = self._later.aws, self._text("model_package_group"), self._text("mlflow_resource_arn")
        scorers = (upstream.argument(self._task, name) for name in ("evaluator", "custom_reward_function"))
        uses = {
            work: not self._agents,  # The user's agent may not have the stack's name prefix.
            "jobs": self._is_job,
            "registry": group,
            "mlflow": mlflow,
            "rewards": kind == "reward" or any(isinstance(each, XComArg) or "arn:" in str(each) for each in scorers),
            "judges": self._technique == "RLAIF",
            "vpc": self._is_set("networking"),
        }
        names = permissions.Names(
            partition=role.arn.split(":")[1],
            region=aws.region,
            account=aws.account,
            bucket=split_s3_uri(self._text("s3_output_path") or "s3://*")[0],
            group=(group or "*").rpartition("/")[2],
            mlflow=mlflow or "*",
            job_role=role.arn,
        )
        grants = permissions.grants(kind, [feature for feature, used in uses.items() if used])
        return Need(f"role {role.name}'s permissions", partial(role.may, grants.values(), names), [*grants, names])

    def _files_of_role(self) -> Iterator[tuple[str, str]]:
        """What AWS does in S3 as the role: each action, with its object or folder."""
        places: list[str | None] = []
        if self._deploys:
            with suppress(NotKnownYet):
                if ":model-package/" in (model := self._base_model()):
                    places.append(TrainedModel.read(self._later.aws, model).prefix)
        elif self._is_job:
            if is_s3_uri(output := self._text("s3_output_path") or ""):
                yield "s3:PutObject", output
            for name in self._fields.intersection(_DATA):
                with suppress(NotKnownYet):
                    writers = map(self._later.other, upstream.sources(self._task, name))
                    places += self._sources(name) or [value_of(each, "destination") for each in writers]
        yield from (("s3:GetObject", uri) for uri in sorted(filter(None, places)) if is_s3_uri(uri))

    def _bucket(self, name: str) -> Iterator[Need]:
        uri = self._text(name) or ""
        if self._is_job and name == "s3_output_path":
            arguments = Arguments({name: uri}, self._later.aws.region)
            arguments.s3_uri(name)
            arguments.problems.raise_any()
        if is_s3_uri(uri):
            bucket, prefix = split_s3_uri(uri)
            yield Need(f"bucket {bucket}", partial(account.bucket, self._later.aws, bucket, prefix))

    def _sources(self, name: str) -> list[str]:
        """The data that the argument names. Another task's output is for that task to write."""
        if name not in self._fields or isinstance(upstream.argument(self._task, name), XComArg):
            return []
        given = rendered.literal(value_of(self._later, name))
        listed = given if isinstance(given, list | tuple) else [given]
        return [each.strip() for each in listed if isinstance(each, str) and each.strip()]

    def _data(self, name: str) -> Iterator[Need]:
        sources = self._sources(name)
        needs_rows = name != "exclude" and len(sources) == 1

        def check(source: str) -> Verdict:
            if not source.startswith(("s3://", "arn:")):
                if name in {"sources", "exclude"}:
                    return "unchecked", "It is not in S3, so it must be on the worker's disk."
                return "unchecked", "It is neither an s3:// URI nor a dataset's ARN."
            look = partial(account.data, self._later.aws, source, needs_rows=needs_rows)
            if (verdict := verdict_of(look))[0] == "fail":
                self._later.require_final_inputs()
            return verdict

        yield from (Need(f"data {source}", partial(check, source), needs_rows) for source in sources)

    def _group(self, name: str) -> Iterator[Need]:
        if group := self._text(name):
            yield Need(
                f"group {group.rpartition('/')[2]}", partial(account.package_group, self._later.aws, name, group)
            )

    def _base_model(self) -> str:
        """The task's model. If an upstream task has yet to supply it, the model that task is expected to give."""
        try:
            return self._later.model_to_come()
        except NotKnownYet:
            for lookup in upstream.sources(self._task, "model"):
                if is_kind(lookup, TaskKind.LOOKUP):
                    other = self._later.other(lookup)
                    group = rendered.required_text("model_package_group", value_of(other, "model_package_group"))
                    in_use = None
                    with suppress(Exception):  # The group has a check of its own.
                        in_use = model_in_use(other.aws.client("sagemaker"), group)
                    fallback = rendered.text("fallback", value_of(other, "fallback"))
                    if model := in_use or fallback or self._trained(group):
                        return model
            raise

    def _trained(self, group: str) -> str | None:
        """The model that another task being checked fine-tunes into this group."""
        for other in self._beside:
            if getattr(other.task.operator_class, "technique", None):
                with suppress(NotKnownYet):
                    if value_of(other, "model_package_group") == group:
                        return other.model_to_come()
        return None

    def _model(self) -> Iterator[Need]:
        if not self._has_recipe:
            return
        given = {name: value_of(self._later, name) for name in ("hub_name", "training_type", "accept_eula")}
        given["model"] = model = self._base_model()
        if any(is_kind(each, TaskKind.JOB) for each in upstream.sources(self._task, "model")):
            given["accept_eula"] = True  # The licence is for the task that trains the model to accept.
        check = partial(account.model, self._later.aws, given, self._technique)
        yield Need(f"model {model}", check, [given, self._technique])

    def _job(self) -> Iterator[Need]:
        if not self._has_recipe:
            return
        aws = self._later.aws
        work = (account.AGENT_KINDS if self._agents else ("customization", "evaluation"))[self._evaluates]
        yield Need(f"{work} quota", partial(account.job_quota, aws, work))
        arn = self._text("mlflow_resource_arn")
        yield Need("MLflow", partial(account.mlflow, aws, arn, agents=self._agents), [arn, self._agents])

    def _price(self) -> Iterator[Need]:
        def check() -> Verdict:
            try:
                model = self._base_model() if self._has_recipe else None
                charge = forecast(self._later, model, price_only=True)
            except NoPriceError as error:
                if error.__cause__:
                    raise error.__cause__ from None
                return "fail", f"Its cap would let it create no job. {error}"
            if charge is None or isinstance(charge.price, str):
                return "unchecked", "The model was not found."
            return "ok", f"{charge.price.product}: {charge.price}"

        if self._is_job and caps_of(self._later):
            yield Need(f"price of {self._task.task_id}", check, self._task.dag_id)

    def _serving(self) -> Iterator[Need]:
        if not self._deploys:
            return
        aws = self._later.aws
        serving = self._later.once(("serving", id(aws)), lambda: ServingCheckup(aws))
        if "endpoint_name" not in self._fields:
            yield Need("Bedrock", serving.imports)
            return
        name = self._required("endpoint_name")
        # A broken endpoint only warns, because this task will repair it.
        yield Need(f"endpoint {name}", partial(at_most_a_warning, partial(serving.endpoint, name)))
        types = rendered.names(value_of(self._later, "instance_type"))
        if not types and not any(on_endpoint(aws, name)):  # An endpoint that exists keeps its instances.
            types = [self._default_instance()]
        if types:
            yield Need(f"{' or '.join(types)} quota", lambda: min(map(serving.instance_quota, types), key=_badness))

    def _default_instance(self) -> str:
        aws, model = self._later.aws, self._base_model()
        if ":model-package/" in model:
            return next(iter(offered(TrainedModel.read(aws, model))))
        if (found := lookups.resolve_model(aws, Arguments({"model": model}, aws.region))) is None:
            raise NotKnownYet("model")
        # A model that is still to be trained is taken to be a LoRA adapter, as trainers make by default.
        to_be_trained = bool(upstream.sources(self._task, "model"))
        base = TrainedModel(aws, found.hub_id, found.hub_id, None, "", "", restricted=False)
        return next(iter(offered(base, for_adapters=to_be_trained)))


def _badness(verdict: Verdict) -> int:
    return ["ok", "warn", "fail"].index(verdict[0])


def _raise(error: Exception) -> Verdict:
    raise error
