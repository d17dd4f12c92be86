"""The private part of the Amazon provider that turns an Airflow connection into a boto3 session."""

from __future__ import annotations

from typing import Any

PRIVATE_NAMES = {
    "airflow.providers.amazon.aws.utils.connection_wrapper:AwsConnectionWrapper": (
        "conn",
        "region_name",
        "verify",
        "botocore_config",
    ),
    "airflow.providers.amazon.aws.utils.connection_wrapper:AwsConnectionWrapper.get_service_endpoint_url": (),
    "airflow.providers.amazon.aws.hooks.base_aws:AwsBaseHook.conn_config": (),
}


def session_and_settings(connection: Any, **overrides: Any) -> tuple[Any, Any]:
    """`overrides` are `region_name`, `verify` and `botocore_config`. The settings have the same attributes."""
    from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
    from airflow.providers.amazon.aws.utils.connection_wrapper import AwsConnectionWrapper

    # The hook gets a connection that is already looked up. If its own lookup failed, it would use another identity.
    hook = AwsBaseHook(aws_conn_id=None, client_type="sagemaker")
    settings = hook.conn_config = AwsConnectionWrapper(conn=connection, **overrides)
    return hook.get_session(region_name=settings.region_name), settings
