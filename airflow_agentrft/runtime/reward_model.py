"""Finds the models that will train on a reward, before their trainers have run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow_agentrft.rendered import is_empty
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.upstream import Task

if TYPE_CHECKING:
    from airflow.sdk import Context

_REWARD = "custom_reward_function"


def models_trained_on(context: Context) -> list[str]:
    """The `model` of each trainer that takes the running task's output as its reward, as far as the DAG tells."""
    me = upstream.as_written(context["task"])
    trainers = [
        task
        for task in me.get_flat_relatives(upstream=False)
        if _REWARD in task.template_fields and me.task_id in {one.task_id for one in upstream.sources(task, _REWARD)}
    ]
    return sorted({model for trainer in trainers for model in _first_models(context, trainer, "model")})


def _first_models(context: Context, task: Task, name: str) -> Iterator[str]:
    """Follows a chain such as `model=sft.output` back to its start, since every stage keeps the base model."""
    if sources := upstream.sources(task, name):
        for source in sources:
            if is_kind(source, TaskKind.JOB | TaskKind.LOOKUP):
                yield from _first_models(context, source, "model" if is_kind(source, TaskKind.JOB) else "fallback")
        return
    written: Any = upstream.argument(task, name)
    for each in written if isinstance(written, list | tuple) else [written]:
        model = each.get(name) if isinstance(each, dict) else each  # A dict is an entry of `expand_kwargs`.
        if isinstance(model, str) and not is_empty(model := _rendered(context, model)):
            yield str(model).strip()


def _rendered(context: Context, template: str) -> Any:
    try:
        return context["task"].render_template(template, context)
    except Exception:
        return None  # It may use the trainer's own params. If it is wrong, the trainer says so.
