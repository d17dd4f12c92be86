"""What every operator and sensor of this provider shares: its default retry policy, and events for asset aliases."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias, BaseOperator, RetryAction, RetryDecision, RetryPolicy

from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.runtime import loops
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


class ProviderOperator(BaseOperator):
    """Skips the retries of an error that another try cannot fix, unless the task's `retry_policy` says otherwise."""

    _users_retry_policy: RetryPolicy | None = None

    # A property, so that it also covers a policy that is set after `__init__`, as a cluster policy does.
    @property
    def retry_policy(self) -> RetryPolicy | None:
        return _FailOnFinalErrors(self, self._users_retry_policy)

    @retry_policy.setter
    def retry_policy(self, policy: RetryPolicy | None) -> None:
        self._users_retry_policy = policy

    def is_final(self, error: BaseException) -> bool:
        """Whether another try would fail in the same way."""
        return isinstance(error, AgentRFTError) and not error.retryable

    def render_template_fields(self, context: Context, jinja_env: Any = None) -> None:
        loops.use_last_round(context, self)
        super().render_template_fields(context, jinja_env)

    def pre_execute(self, context: Context) -> None:
        super().pre_execute(context)
        ours = next(each for each in type(self).__mro__ if each.__module__.startswith("airflow_agentrft."))
        if ours is not type(self):
            TaskXComs.of(context["ti"]).note_base_class(ours.__name__)

    def post_execute(self, context: Context, result: Any = None) -> None:
        """Airflow sends an event for each `Asset` outlet, but for an alias only if the task adds an asset to it."""
        super().post_execute(context, result)
        for alias in (outlet for outlet in self.outlets if isinstance(outlet, AssetAlias)):
            events = context["outlet_events"][alias]
            if not events.asset_alias_events:
                # One asset for each alias, so that the event starts no DAG that waits on something else.
                events.add(Asset(f"agentrft/{alias.name}"), extra=events.extra)


@dataclass
class _FailOnFinalErrors(RetryPolicy):
    task: ProviderOperator
    users_policy: RetryPolicy | None

    def evaluate(
        self, exception: BaseException, try_number: int, max_tries: int, context: Context | None = None
    ) -> RetryDecision:
        decision = RetryDecision.default()
        if self.users_policy:
            try:
                decision = self.users_policy.evaluate(
                    exception=exception, try_number=try_number, max_tries=max_tries, context=context
                )
            except Exception:
                log.exception("The task's retry_policy raised, so the default applies.")
        if decision.action is RetryAction.DEFAULT and self.task.is_final(exception):
            return RetryDecision.fail(f"A retry cannot fix this {type(exception).__name__}.")
        return decision
