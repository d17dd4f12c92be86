"""A run's outcome in a few lines, for a message to the people who own the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import conf

from airflow_agentrft.jobs.cost.accounting import CAVEAT, COST_KEY
from airflow_agentrft.jobs.cost.prices import dollars
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.registry import verdict as stored
from airflow_agentrft.registry.markdown import escaped, score_table, short_name
from airflow_agentrft.registry.verdict import Review, Row, Verdict
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind

if TYPE_CHECKING:
    from airflow.sdk import Context

Json = dict[str, Any]

_METRICS_SHOWN = 5


def run_summary(context: Context) -> Json:
    """What the run has done so far. Call it from a task, or from a task's callback or notifier.

    Returns plain JSON. `markdown` holds the rest as a message, and `outcome` is one of "failed", "rejected",
    "rolled back", "promoted" and "unchanged".
    """
    run = _Run(context)
    gates = {name: Verdict.from_json(value) for name, value in run.xcoms(TaskKind.GATE, stored.GATE_KEY).items()}
    reviews = [Review.from_json(value) for value in run.xcoms(TaskKind.REVIEW, stored.REVIEW_KEY).values()]
    decisions = [
        stored.Decision.from_json(value).as_event()
        for kind in (TaskKind.PROMOTION, TaskKind.ROLLBACK)
        for value in run.xcoms(kind, stored.DECISION_KEY).values()
    ]
    rejecting = {name for name, gate in gates.items() if gate.failed_task}
    rejecting |= {
        name for name, value in run.xcoms(TaskKind.REVIEW, stored.REVIEW_KEY).items() if not value["approved"]
    }
    failed = [name for name, state in run.states().items() if state == "failed" and name not in rejecting]
    summary = {
        "dag_id": context["ti"].dag_id,
        "run_id": context["ti"].run_id,
        "outcome": _outcome(failed, gates, reviews, decisions),
        "failed_tasks": failed,
        "models": run.xcoms(TaskKind.JOB, "output_model_package_arn"),
        "scores": run.xcoms(TaskKind.EVALUATION, "return_value"),
        "gates": {
            name: {key: asdict(gate)[key] for key in ("passed", "failures", "warnings", "rows")}
            for name, gate in gates.items()
        },
        "reviews": [asdict(review) for review in reviews],
        "decisions": decisions,
        "cost": run.cost(),
        "links": run.links(),
    }
    return summary | {"markdown": "\n\n".join(_paragraphs(summary))}


class _Run:
    def __init__(self, context: Context) -> None:
        self._context, ti = context, context["ti"]
        self._tasks = upstream.as_written(context["task"]).dag.task_dict
        self._states: dict[str, Any] = ti.get_task_states(ti.dag_id, run_ids=[ti.run_id]).get(ti.run_id, {})

    def _instances(self) -> Iterator[tuple[str, upstream.Task, int, str | None]]:
        """Airflow names a mapped instance `<task id>_<index>`, and an id may itself end so."""
        for key, state in sorted(self._states.items()):
            task_id, _, index = key.rpartition("_")
            if key in self._tasks:
                yield key, self._tasks[key], -1, state
            elif task_id in self._tasks:
                yield f"{task_id}[{index}]", self._tasks[task_id], int(index), state

    def states(self) -> dict[str, str | None]:
        return {name: state for name, _, _, state in self._instances()}

    def xcoms(self, kind: TaskKind, key: str) -> Json:
        """A task that was cleared and has not run again still has its old XComs, so those are left out."""
        return {
            name: value
            for name, task, index, state in self._instances()
            if is_kind(task, kind) and state not in (None, "upstream_failed")
            # A mapped gate rejects by skipping itself.
            if state != "skipped" or (index >= 0 and kind is TaskKind.GATE)
            if (value := upstream.pull(self._context, task, index, key)) is not None
        }

    def cost(self) -> Json:
        """`usd` is None unless every job's cost is known, since a part of the sum would pass for the whole."""
        costs = {  # Money stays spent when a task is skipped or cleared.
            name: cost
            for name, task, index, _ in self._instances()
            if is_kind(task, TaskKind.JOB) and (cost := upstream.pull(self._context, task, index, COST_KEY))
            if cost["usd"] != 0 or cost["jobs"]
        }
        by_task = {name: costs.get(name, {}).get("usd") for name in self.xcoms(TaskKind.JOB, "job_arn") | costs}
        return {"usd": None if None in by_task.values() else sum(by_task.values()), "by_task": by_task, "note": CAVEAT}

    def links(self) -> dict[str, str]:
        ti, base = self._context["ti"], conf.get("api", "base_url", fallback=None) or "http://localhost:8080"
        links = {"Run": f"{base.rstrip('/')}/dags/{quote(ti.dag_id, safe='')}/runs/{quote(ti.run_id, safe='')}"}
        return links | {name: url for name, url in self.xcoms(TaskKind.JOB, "_link_ConsoleLink").items() if url}


def _outcome(failed: list[str], gates: dict[str, Verdict], reviews: list[Review], decisions: list[Json]) -> str:
    if failed:
        return "failed"
    if any(decision.get("rolled_back") for decision in decisions):
        return "rolled back"
    if any(each["approval_status"] == "Approved" and "rolled_back" not in each for each in decisions):
        return "promoted"
    refused = [*(not gate.passed for gate in gates.values()), *(not review.approved for review in reviews)]
    return "rejected" if any(refused) or any(d["approval_status"] == "Rejected" for d in decisions) else "unchanged"


def _paragraphs(summary: Json) -> Iterator[str]:
    yield f"**{escaped(summary['dag_id'])}: {summary['outcome']}** ({escaped(summary['run_id'])})"
    if facts := list(_facts(summary)):
        yield "\n".join(f"- {fact}" for fact in facts)
    for gate in summary["gates"].values():
        yield score_table([Row(**row) for row in gate["rows"] if row["rule"]])
        yield from map(escaped, gate["failures"] + gate["warnings"])
    yield " · ".join(f"[{escaped(name)}]({url})" for name, url in summary["links"].items())


def _facts(summary: Json) -> Iterator[str]:
    if summary["failed_tasks"]:
        yield f"Failed: {escaped(', '.join(summary['failed_tasks']))}"
    yield from (f"{escaped(name)} made {short_name(arn)}" for name, arn in summary["models"].items())
    for name, scores in () if summary["gates"] else summary["scores"].items():
        shown = [f"{key} {format_number(value)}" for key, value in scores.items() if not key.endswith("_stderr")]
        yield escaped(f"{name} scored {', '.join(shown[:_METRICS_SHOWN])}")
    for review in summary["reviews"]:
        who = escaped(review["reviewer"] or "The review's default")
        yield f"{who} {'approved' if review['approved'] else 'rejected'} {short_name(review['package'])}"
    for decision in summary["decisions"]:
        if "model_in_use" in decision:
            yield f"In use: {short_name(decision['model_in_use'] or 'nothing')}"
    cost = summary["cost"]
    if unpriced := [name for name, usd in cost["by_task"].items() if usd is None]:
        yield f"Cost: unknown, since that of {escaped(', '.join(unpriced))} is not known"
    elif cost["by_task"]:
        yield f"Cost: about {dollars(cost['usd'])}, estimated without judges, Lambda functions and agents"
