import gzip
import json
import threading

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from airflow_agentrft.datasets import check_dataset, dataset_version
from airflow_agentrft.datasets.manifest import read_manifest
from airflow_agentrft.datasets.storage import AccessError, ChangedError


def lines(*numbers):
    return "".join(json.dumps({"prompt": f"q{n}", "completion": "a"}) + "\n" for n in numbers).encode()


@pytest.fixture
def s3(local_sagemaker):
    return local_sagemaker.client("s3")


@pytest.fixture
def root(local_sagemaker):
    return f"s3://{local_sagemaker.bucket}/checked"


@pytest.fixture
def put(local_sagemaker, root):
    def run(key, content):
        local_sagemaker.put(f"{root}/{key}", content)
        return f"{root}/{key}"

    return run


def test_a_prefix_is_read_as_one_dataset(s3, root, put):
    put("d/a.jsonl", lines(1, 2))
    put("d/deep/b #1?.jsonl", lines(2, 3))
    put("d/_SUCCESS", b"")
    put("d/photo.png", b"\x89PNG")
    report = check_dataset(f"{root}/d/", "sft", s3=s3, validation=put("v.jsonl", lines(3, 4)), batch_size=4)
    assert (report.errors, report.usable_uri, report.usable_validation_uri) == ([], f"{root}/d/", f"{root}/v.jsonl")
    assert report.summary() == f"{root}/d/: 4 SFT rows in 2 files, 1 duplicate, 2 validation rows (1 also in training)"
    assert "photo.png" in report.warnings[0]


def test_an_error_names_the_object_within_the_prefix(s3, root, put):
    put("d/a.jsonl", lines(1))
    bad = put("d/b.jsonl", lines(2) + b'{"prompt": "q"}')
    assert check_dataset(f"{root}/d", "SFT", s3=s3).errors[0].startswith(f"{bad}, line 2: 'completion'")


def test_a_prefix_without_a_slash_warns_of_its_neighbours(s3, root, put):
    put("d/a.jsonl", lines(1))
    put("d-old/a.jsonl", lines(2))
    report = check_dataset(f"{root}/d", "SFT", s3=s3)
    assert (report.rows, "End it with '/'" in report.warnings[0]) == (2, True)


def test_an_object_is_copied_away_from_keys_that_start_with_its_name(local_sagemaker, s3, root, put):
    source = put("t.jsonl", lines(1))
    put("t.jsonl.bak", lines(2))
    report = check_dataset(source, "SFT", s3=s3, destination=f"{root}/out")
    assert (report.rows, local_sagemaker.read(report.usable_uri)) == (1, lines(1))
    assert "t.jsonl.bak" in report.warnings[0]


def test_a_copy_is_named_by_its_source_and_contents(local_sagemaker, s3, root, put):
    def usable(content, **options):
        return check_dataset(put("t.jsonl", content), "SFT", s3=s3, destination=f"{root}/out/", **options).usable_uri

    planned = usable(gzip.compress(lines(1), mtime=1), write=False)
    assert s3.list_objects_v2(Bucket=local_sagemaker.bucket, Prefix="checked/out")["KeyCount"] == 0
    assert usable(gzip.compress(lines(1), mtime=2)) == planned
    assert usable(gzip.compress(lines(2))) != planned
    assert local_sagemaker.read(planned) == lines(1)


def test_a_copy_leads_back_to_its_sources(s3, root, put):
    source = put("t.jsonl", gzip.compress(lines(1)))
    copy = check_dataset(source, "SFT", s3=s3, destination=f"{root}/out").usable_uri
    (listed,) = read_manifest(copy, s3).to_json()["sources"]
    stored = s3.head_object(Bucket=source.split("/")[2], Key="checked/t.jsonl")
    assert listed == {"uri": source, "version": stored["ETag"].strip('"'), "bytes": stored["ContentLength"]}
    assert read_manifest(source, s3) is None
    put("manifest.json", b'{"version": 7}')
    assert read_manifest(source, s3) is None


def test_small_objects_are_fetched_together_and_read_in_order(local_sagemaker, root, put):
    for n in range(4):
        put(f"d/{n}.jsonl", lines(n) + b"\n")
    s3, together = boto3.client("s3"), threading.Barrier(4, timeout=30)

    def wait_for_the_others(**_):
        together.wait()

    s3.meta.events.register("before-call.s3.GetObject", wait_for_the_others)
    copy = check_dataset(f"{root}/d/", "SFT", s3=s3, destination=f"{root}/out").usable_uri
    assert local_sagemaker.read(copy) == lines(0, 1, 2, 3)


def test_the_validation_set_gets_its_own_copy(local_sagemaker, s3, root, put):
    source, validation = put("t.jsonl", lines(1)), put("v.jsonl", lines(2).decode().encode("utf-16"))
    report = check_dataset(source, "SFT", s3=s3, validation=validation, destination=f"{root}/out", kms_key_id="key-1")
    assert (report.usable_uri, local_sagemaker.read(report.usable_validation_uri)) == (source, lines(2))
    bucket, key = report.usable_validation_uri.removeprefix("s3://").split("/", 1)
    assert s3.head_object(Bucket=bucket, Key=key)["SSEKMSKeyId"] == "key-1"


@pytest.mark.parametrize("destination", ["d/clean", "d-clean", "v"])
def test_a_copy_never_becomes_part_of_the_data(local_sagemaker, s3, root, put, destination):
    put("d/a.jsonl", gzip.compress(lines(1)))
    put("v/a.jsonl", lines(2))
    report = check_dataset(f"{root}/d", "SFT", s3=s3, validation=f"{root}/v/", destination=f"{root}/{destination}")
    assert "Choose a place outside the data" in report.errors[0]
    assert s3.list_objects_v2(Bucket=local_sagemaker.bucket, Prefix="checked/")["KeyCount"] == 2


def test_without_a_destination_the_need_for_a_copy_is_a_warning(s3, put):
    report = check_dataset(put("t.jsonl", gzip.compress(lines(1))), "SFT", s3=s3)
    assert (report.errors, report.usable_uri, "Set destination" in report.warnings[0]) == ([], report.source, True)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("{root}/absent.jsonl", "There is nothing at"),
        ("s3://no-such-bucket/a", "the bucket does not exist"),
        ("s3://bad name/a", "not a valid S3 URI"),
        ("gs://bucket/a", "neither an S3 URI nor a local path"),
    ],
)
def test_a_wrong_location_is_an_error(s3, root, uri, message):
    assert message in check_dataset(uri.format(root=root), "SFT", s3=s3).errors[0]


@pytest.mark.parametrize("operations", ["GetObject", "*"])
def test_a_denied_read_warns_and_keeps_the_uri(local_sagemaker, s3, put, operations):
    source = put("t.jsonl", b"not a dataset")
    local_sagemaker.inject("access_denied", operations, service="s3")
    report = check_dataset(source, "SFT", s3=s3, batch_size=32)
    assert (report.errors, report.usable_uri, report.complete) == ([], source, False)
    assert "was denied" in report.warnings[0]


def test_an_object_is_checked_though_listing_is_denied(local_sagemaker, s3, put):
    source = put("t.jsonl", lines(1))
    local_sagemaker.inject("access_denied", "List*", service="s3")
    report = check_dataset(source, "SFT", s3=s3)
    assert (report.rows, report.complete, "was denied" in report.warnings[0]) == (1, True, True)


@pytest.mark.parametrize(("content", "refused"), [(gzip.compress(lines(1), mtime=0), True), (lines(1) + b"\n", False)])
def test_a_denied_write_refuses_only_data_that_cannot_work(local_sagemaker, s3, root, put, content, refused):
    source = put("t.jsonl", content)
    local_sagemaker.inject("access_denied", "PutObject", service="s3")
    report = check_dataset(source, "SFT", s3=s3, destination=f"{root}/out")
    assert "no clean copy could be written" in (report.errors if refused else report.warnings)[0]
    assert (bool(report.errors), report.usable_uri) == (refused, source)


def test_an_outage_is_raised_so_that_the_task_retries(local_sagemaker, put):
    source = put("t.jsonl", lines(1))
    local_sagemaker.inject("server_error", "GetObject", service="s3")
    with pytest.raises(ClientError):
        check_dataset(source, "SFT", s3=boto3.client("s3", config=Config(retries={"total_max_attempts": 1})))


def test_an_object_replaced_during_the_check_is_not_copied(local_sagemaker, root, put):
    source, s3 = put("t.jsonl", gzip.compress(lines(1))), boto3.client("s3")
    s3.meta.events.register("after-call.s3.GetObject", lambda **_: put("t.jsonl", b"unchecked"))
    with pytest.raises(ChangedError):
        check_dataset(source, "SFT", s3=s3, destination=f"{root}/out")


def test_a_registered_dataset_passes_unchecked():
    arn = "arn:aws:sagemaker:us-west-2:123456789012:hub-content/hub/DataSet/d/1.0.0"
    report = check_dataset(arn, "SFT", batch_size=32)
    assert (report.errors, report.usable_uri, len(report.warnings)) == ([], arn, 1)
    assert dataset_version(arn, None) != dataset_version(arn.replace("1.0.0", "2.0.0"), None)


def test_the_version_follows_every_object_that_the_job_would_read(local_sagemaker, s3, put):
    source = put("t.jsonl", lines(1))
    first = dataset_version(source, s3)
    put("t.jsonl", lines(1))
    put("other.jsonl", lines(1))
    assert dataset_version(source, s3) == first
    second = dataset_version(put("t.jsonl", lines(2)), s3)
    put("t.jsonl.bak", lines(1))
    assert len({first, second, dataset_version(source, s3)}) == 3
    local_sagemaker.inject("access_denied", "List*", service="s3")
    with pytest.raises(AccessError):
        dataset_version(source, s3)
