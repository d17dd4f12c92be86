"""The last task of a run, which says how the run went."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_agentrft.runtime.provider_operator import ProviderOperator
from airflow_agentrft.runtime.summary import run_summary

if TYPE_CHECKING:
    from airflow.sdk import Context


class RunSummaryOperator(ProviderOperator):
    """Log the run's outcome, scores and cost, and return them as :func:`run_summary` does.

    Put it last. It is a teardown, so it also runs after a rejection or a failure, and does not decide the run's state.
    To send the message, give it a notifier as `on_success_callback`, with the text
    ``{{ ti.xcom_pull(ti.task_id).markdown }}``.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.as_teardown()

    def execute(self, context: Context) -> dict[str, Any]:
        summary = run_summary(context)
        self.log.info("%s", summary["markdown"])
        return summary
