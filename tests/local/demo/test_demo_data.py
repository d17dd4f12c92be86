import pytest

from airflow_agentrft.datasets import check_dataset
from airflow_agentrft.local.demo.examples import enlarge_rl_data


@pytest.mark.parametrize("technique", ["RLVR", "RLAIF"])
def test_the_demos_rows_earn_no_warning(local_sagemaker, technique):
    enlarge_rl_data(local_sagemaker)
    uri = f"s3://{local_sagemaker.bucket}/data/{technique.lower()}.jsonl"
    report = check_dataset(uri, technique, s3=local_sagemaker.client("s3"), batch_size=128, split_ratio=0.9)
    assert (report.complete, report.errors, report.warnings) == (True, [], [])
