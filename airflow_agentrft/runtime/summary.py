"""A run's outcome in a few lines, for a message to the people who own the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec
from airflow.sdk import conf

from airflow_agentrft.jobs.cost.accounting import CAVEAT, COST_KEY, JobCost, TaskCost, Total
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.registry.markdown import escaped, score_table, short_name
from airflow_agentrft.registry.packages import APPROVED, REJECTED, short_model
from airflow_agentrft.registry.verdict import DECISION_KEY, GATE_KEY, REVIEW_KEY, Decision, Review, Row, Verdict
from airflow_agentrft.runtime.cost import recorded_costs
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.reporting import NOT_TRAINED_KEY
from airflow_agentrft.runtime.upstream import Instance, RunReader
from airflow_agentrft.runtime.xcom_values import SkipNote
from airflow_agentrft.serving.status import STATUS_KEY, DeploymentStatus

if TYPE_CHECKING:
    from airflow.sdk import Context

Json = dict[str, Any]

_METRICS_SHOWN = 5
_REVIEW_FIELDS = ("package", "approved", "reviewer", "decided_at", "remains")
_DEPLOYMENT_FIELDS = ("kind", "name", "adapter_name", "state", "model_package_arn", "serving_package_arn", "changed")


def run_summary(context: Context) -> Json:
    """What the run has done so far. Call it from a task, or from a task's callback or notifier.

    Returns plain JSON. `markdown` holds the rest as a message, and `outcome` is one of "failed", "rejected",
    "rolled back", "promoted", "deployed", "deleted" and "unchanged".
    """
    run = _Run(context)
    gates = {name: Verdict.from_json(value) for name, value in run.xcoms(TaskKind.GATE, GATE_KEY).items()}
    reviews = {name: Review.from_json(value) for name, value in run.xcoms(TaskKind.REVIEW, REVIEW_KEY).items()}
    decisions = [
        Decision.from_json(value)
        for kind in (TaskKind.PROMOTION, TaskKind.ROLLBACK)
        for value in run.xcoms(kind, DECISION_KEY).values()
    ]
    deployments = [DeploymentStatus.from_json(value) for value in run.xcoms(TaskKind.DEPLOYMENT, STATUS_KEY).values()]
    rejecting = {name for name, gate in gates.items() if gate.failed_task}
    rejecting |= {name for name, review in reviews.items() if not review.approved}
    failed = [each.label for each in run.instances if each.state == "failed" and each.label not in rejecting]
    # A round that was rejected and followed by another does not make the run a rejection.
    answers = {name: gate.passed for name, gate in gates.items()}
    answers |= {name: review.approved or bool(review.remains) for name, review in reviews.items()}
    is_rejected = any(not answers.get(each.label, True) for each in run.last_rounds())
    summary = {
        "dag_id": context["ti"].dag_id,
        "run_id": context["ti"].run_id,
        "outcome": _outcome(failed, is_rejected, decisions, deployments),
        "failed_tasks": failed,
        "models": run.xcoms(TaskKind.JOB, "output_model_package_arn"),
        "not_trained": run.xcoms(TaskKind.JOB, NOT_TRAINED_KEY),
        "reused": [name for name, job in run.xcoms(TaskKind.JOB, "job").items() if job.get("reused")],
        "skipped_data": run.skipped_data(),
        "scores": run.xcoms(TaskKind.EVALUATION, "return_value"),
        "gates": {
            name: {key: asdict(gate)[key] for key in ("passed", "failures", "warnings", "rows")}
            for name, gate in gates.items()
        },
        "reviews": [{key: getattr(review, key) for key in _REVIEW_FIELDS} for review in reviews.values()],
        "decisions": [decision.as_event() for decision in decisions],
        "deployments": [{key: getattr(each, key) for key in _DEPLOYMENT_FIELDS} for each in deployments],
        "cost": run.cost(),
        "links": run.links(),
    }
    return summary | {"markdown": "\n\n".join(_paragraphs(summary))}


class _Run:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.instances = RunReader(context).instances(all_iterations=True)

    def last_rounds(self) -> list[Instance]:
        """The instances outside loops, and those of each loop's last round."""
        last = {each.id.task_id: each.id.iteration for each in sorted(self.instances, key=lambda each: each.id)}
        return [each for each in self.instances if each.id.iteration == last[each.id.task_id]]

    def xcoms(self, kind: TaskKind, key: str) -> Json:
        """On Airflow 3.3 a task that was cleared and has not run again keeps its old XComs, so those are left out."""
        return {
            each.label: value
            for each in self.instances
            if is_kind(each.task, kind) and each.state not in (None, "upstream_failed")
            # A mapped gate rejects by skipping itself.
            if each.state != "skipped" or (each.id.is_mapped and kind is TaskKind.GATE)
            if (value := each.pull(key)) is not None
        }

    def skipped_data(self) -> dict[str, str]:
        """Why each data task skipped itself. One that follows a skipped task may hold an earlier try's note."""
        skipped = [each for each in self.instances if each.state == "skipped"]
        task_ids = {each.id.task_id for each in skipped}
        return {
            each.label: SkipNote.from_json(note).reason
            for each in skipped
            if is_kind(each.task, TaskKind.DATA) and not each.task.upstream_task_ids & task_ids
            if (note := each.pull(SkipNote.key))
        }

    def cost(self) -> Json:
        jobs = {name: [JobCost.unread(arn)] for name, arn in self.xcoms(TaskKind.JOB, "job_arn").items()}
        jobs |= recorded_costs(self._context)  # Airflow 3.4 deletes a cleared task's XComs, but its money stays spent.
        for each in self.instances:
            stored = each.pull(COST_KEY) if is_kind(each.task, TaskKind.JOB) else None
            if stored and (listed := TaskCost.from_json(stored).jobs):
                jobs[each.label] = listed
        return {
            "usd": Total.of(job for listed in jobs.values() for job in listed).usd,
            "by_task": {name: Total.of(listed).usd for name, listed in jobs.items()},
            "note": CAVEAT,
        }

    def links(self) -> dict[str, str]:
        ti, base = self._context["ti"], conf.get("api", "base_url", fallback=None) or "http://localhost:8080"
        links = {"Run": f"{base.rstrip('/')}/dags/{quote(ti.dag_id, safe='')}/runs/{quote(ti.run_id, safe='')}"}
        return links | {name: url for name, url in self.xcoms(TaskKind.JOB, "_link_ConsoleLink").items() if url}


def _outcome(
    failed: list[str], is_rejected: bool, decisions: list[Decision], deployments: list[DeploymentStatus]
) -> str:
    if failed:
        return "failed"
    if any(decision.rolled_back for decision in decisions):
        return "rolled back"
    promotions = [each for each in decisions if each.rolled_back is None]
    if any(each.approval_status == APPROVED and not each.is_without_effect for each in promotions):
        return "promoted"
    if is_rejected or any(each.approval_status == REJECTED for each in decisions):
        return "rejected"
    if any(each.state == "serving" and each.changed for each in deployments):
        return "deployed"
    return "deleted" if any(each.state == "deleted" for each in deployments) else "unchanged"


def _paragraphs(summary: Json) -> Iterator[str]:
    yield f"**{escaped(summary['dag_id'])}: {summary['outcome']}** ({escaped(summary['run_id'])})"
    if facts := list(_facts(summary)):
        yield "\n".join(f"- {fact}" for fact in facts)
    for name, gate in summary["gates"].items():
        if len(summary["gates"]) > 1:
            yield f"**{escaped(name)}**"
        yield score_table([msgspec.convert(row, Row) for row in gate["rows"] if row["rule"]])
        yield from map(escaped, gate["failures"] + gate["warnings"])
    yield " · ".join(f"[{escaped(name)}]({url})" for name, url in summary["links"].items())


def _facts(summary: Json) -> Iterator[str]:
    if summary["failed_tasks"]:
        yield f"Failed: {escaped(', '.join(summary['failed_tasks']))}"
    yield from (escaped(f"{name} skipped: {why}") for name, why in summary["skipped_data"].items())
    for name, arn in summary["models"].items():
        if name in summary["not_trained"]:
            yield f"{escaped(name)} had too few rows to train on, so the run went on with {short_name(arn)}"
        else:
            yield f"{escaped(name)} {'reused' if name in summary['reused'] else 'made'} {short_name(arn)}"
    for name, scores in () if summary["gates"] else summary["scores"].items():
        shown = [f"{key} {format_number(value)}" for key, value in scores.items() if not key.endswith("_stderr")]
        yield escaped(f"{name} scored {', '.join(shown[:_METRICS_SHOWN])}")
    yield from (_review_fact(Review(**review)) for review in summary["reviews"])
    for decision in summary["decisions"]:
        yield from _decision_facts(msgspec.convert(decision, Decision), summary["deployments"])
    yield from map(_deployment_fact, summary["deployments"])
    cost = summary["cost"]
    if unpriced := [name for name, usd in cost["by_task"].items() if usd is None]:
        yield f"Cost: unknown, since that of {escaped(', '.join(unpriced))} is not known"
    elif cost["by_task"]:
        yield f"Cost: about {dollars(cost['usd'])}, estimated without judges, Lambda functions and agents"


def _decision_facts(decision: Decision, deployments: list[Json]) -> Iterator[str]:
    """These lines keep the registry's model in use apart from the model that serves, since the two can differ."""
    if decision.model_in_use is msgspec.UNSET:
        return
    package, in_use = decision.model_package_arn, short_name(decision.model_in_use or "nothing")
    states = {each["state"] for each in deployments if each["model_package_arn"] == decision.model_in_use}
    if decision.rolled_back:
        yield f"Rolled back from {', '.join(map(short_name, decision.rolled_back))} to {in_use}"
    if decision.is_without_effect:
        yield f"Approved {short_name(str(package))}, but {in_use} stays in use"
    elif "smoke_test_failed" in states and "serving" not in states:
        yield f"Approved {in_use}, which then failed its smoke test"
    elif decision.model_in_use and "serving" not in states:
        yield f"In use: {in_use}. This run has not deployed it"
    else:
        yield f"In use: {in_use}"


def _review_fact(review: Review) -> str:
    who = escaped(review.reviewer or "The review's default")
    if not review.remains:
        return f"{who} {'approved' if review.approved else 'rejected'} {short_name(review.package)}"
    fact = f"{who} answered Reject after the model had been approved. {escaped(review.what_remains)}"
    group = short_model(review.package).partition("/")[0]
    return f"{fact} Use the Models page, or `agentrft models rollback {group}`" if review.remains == "in use" else fact


def _deployment_fact(deployment: Json) -> str:
    address = "/".join(filter(None, [deployment["name"], deployment["adapter_name"]]))
    where = escaped(f"{'The endpoint' if deployment['kind'] == 'endpoint' else 'In Bedrock,'} {address}")
    state, package, serving = (deployment[key] for key in ("state", "model_package_arn", "serving_package_arn"))
    if state == "serving":
        return f"{where} {'now' if deployment['changed'] else 'still'} serves {short_name(package)}"
    if state == "deleted":
        return f"{where} is deleted"
    wanted = short_name(package) if package else "its deletion"
    fact = f"{where}, for {wanted}: {state.replace('_', ' ')}"
    return f"{fact}. It serves {short_name(serving)}" if serving else fact
