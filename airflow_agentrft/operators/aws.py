"""The base of every operator that talks to AWS."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow_agentrft.rendered import flag
from airflow_agentrft.runtime import group_use
from airflow_agentrft.runtime.openlineage import ReportsLineage
from airflow_agentrft.runtime.provider_operator import ProviderOperator
from airflow_agentrft.runtime.task_xcoms import skipping

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.hooks.customization import CustomizationHook


class AwsOperator(ReportsLineage, ProviderOperator):
    """Takes the same four connection arguments as the Amazon provider's operators.

    :param aws_conn_id: The Airflow connection. With None, or if ``aws_default`` does not exist, boto3 finds its own
        credentials. Any other missing connection is an error.
    :param region_name: The AWS region, if it is not the connection's.
    :param verify: False to skip TLS verification, or the path of a CA bundle.
    :param botocore_config: Keyword arguments for ``botocore.config.Config``. Put a proxy's password in the connection
        instead, because Airflow stores this argument as plain text.
    """

    template_fields: Sequence[str] = ("aws_conn_id", "region_name", "verify")

    def __init__(
        self,
        *,
        aws_conn_id: str | None = "aws_default",
        region_name: str | None = None,
        verify: bool | str | None = None,
        botocore_config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.aws_conn_id = aws_conn_id
        self.region_name = region_name
        self.verify = verify
        self.botocore_config = botocore_config

    @cached_property
    def hook(self) -> CustomizationHook:
        from airflow_agentrft.hooks.customization import CustomizationHook

        return CustomizationHook(
            self.aws_conn_id, region_name=self.region_name, verify=self.verify, botocore_config=self.botocore_config
        )

    def post_execute(self, context: Context, result: Any = None) -> None:
        super().post_execute(context, result)
        group_use.note_use(self)


class HeedsPlan(AwsOperator):
    """An operator that runs no job, but writes or changes something.

    :param plan_only: Write and change nothing. So `plan_only` in `default_args` makes a whole run harmless.
    """

    def __init__(self, *, plan_only: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_only = plan_only

    def _plans(self, context: Context) -> bool:
        # Rendered here, since each subclass lists its own template fields.
        return flag("plan_only", self.plan_only and self.render_template(self.plan_only, context))


class SkipsInPlan(HeedsPlan):
    """An operator that has no plan to show, and so skips with `plan_only`."""

    def pre_execute(self, context: Context) -> None:
        super().pre_execute(context)
        if self._plans(context):
            raise skipping(context, "plan_only is set, so nothing was changed.")
