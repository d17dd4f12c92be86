"""ARNs and S3 URIs among a task's arguments."""

import pytest

from airflow_agentrft.jobs.requests.arguments import Arguments


@pytest.mark.parametrize(("partition", "region"), [("aws-cn", "cn-north-1"), ("aws-us-gov", "us-gov-west-1")])
def test_arns_of_other_partitions_pass(partition, region):
    given = {
        "role": f"arn:{partition}:iam::123456789012:role/path/trainer",
        "data": f"arn:{partition}:sagemaker:{region}:123456789012:hub-content/hub/DataSet/chats/1.0.0",
    }
    arguments = Arguments(given, region)

    assert (arguments.arn("role", "role"), arguments.dataset("data")) == (given["role"], given["data"])
    assert arguments.problems == []


@pytest.mark.parametrize("uri", ["s3://", "s3:///key", "s3://my bucket/key", "bucket/key", "https://bucket/key"])
def test_a_uri_without_a_bucket_is_refused(uri):
    arguments = Arguments({"path": uri}, "us-west-2")

    assert arguments.s3_uri("path") is None
    assert "S3 URI" in arguments.problems[0]
