import socket

import pytest

pytestmark = pytest.mark.usefixtures("libraries_unchecked")

COMMANDS = [("list",), *((name, "demo") for name in ("show", "watch", "logs", "metrics", "stop", "delete"))]
each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])


@pytest.fixture
def dead_endpoint(agentrft, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        yield


@each_command
def test_each_command_explains_its_settings(agentrft, monkeypatch, command):
    assert "list-profiles" in agentrft("jobs", *command, "--profile", "nobody").mistake(2)
    assert "no such region" in agentrft("jobs", *command, "--region", "no such region").mistake(2)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no usable AWS credentials" in agentrft("jobs", *command).mistake(2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "aws configure" in agentrft("jobs", *command).mistake(2)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert "--region" in agentrft("jobs", *command).mistake(2)


@each_command
def test_each_command_survives_an_unreachable_endpoint(agentrft, dead_endpoint, command):
    assert "AWS did not answer" in agentrft("jobs", *command).mistake(4)


@pytest.mark.parametrize("command", COMMANDS[:2], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("access_denied", 2, "not authorized to perform: sagemaker:"),
        ("expired_token", 2, "aws sso login"),
        ("throttle", 4, "Rate exceeded"),
        ("unavailable", 4, "try again"),
        ("drop", 4, "try again"),
        ("malformed", 4, "try again"),
    ],
)
def test_faults(agentrft, local_sagemaker, command, fault, code, words):
    local_sagemaker.inject(fault)
    assert words in agentrft("jobs", *command).mistake(code)


def test_a_denied_log_is_not_an_empty_one(agentrft, local_sagemaker, start):
    start()
    local_sagemaker.inject("access_denied", service="logs")
    assert "logs:DescribeLogStreams" in agentrft("jobs", "logs", "demo").mistake(2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("jbos",), "No such command"),
        (("jobs", "show"), "agentrft jobs show --help"),
        (("jobs", "show", "not_a_name"), "neither the name nor the ARN"),
        (("jobs", "list", "--kind", "PPO"), "not a kind of job"),
        (("jobs", "list", "--status", "Running"), "inprogress"),
        (("jobs", "list", "--since", "yesterday"), "such as 30s"),
        (("jobs", "list", "--since", "1e300d"), "such as 30s"),
        (("jobs", "watch", "demo", "--interval", "0"), "such as 30s"),
        (("jobs", "watch", "demo", "--timeout", ""), "such as 30s"),
        (("doctor", "--technique", "PPO"), "not a kind of job"),
        (("doctor", "--profile", "nobody"), "nobody"),
        (("validate", "data.jsonl"), "--technique"),
        (("bridge", "package", "--prompts", "absent.json"), "absent.json"),
        (("demo", "--kep"), "--keep"),
    ],
)
def test_bad_arguments(agentrft, arguments, words):
    assert words in agentrft(*arguments).mistake(2)


def test_validate_explains_aws_too(agentrft, dead_endpoint, monkeypatch):
    command = ("validate", "s3://bucket/data.jsonl", "-t", "SFT")
    assert "S3 could not be read" in agentrft(*command).mistake(2)
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    assert "nobody" in agentrft(*command).mistake(2)


@pytest.mark.parametrize(("name", "value"), [("AWS_ENDPOINT_URL", "no url"), ("AWS_MAX_ATTEMPTS", "many")])
def test_bad_settings(agentrft, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert value in agentrft("jobs", "list").mistake(2)


def test_a_profile_chooses_keys_and_region(agentrft, local_sagemaker, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile ml]\nregion=eu-west-1\naws_access_key_id=ML\naws_secret_access_key=x\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert agentrft("jobs", "list", "--profile", "ml").code == 0
    assert {(call.access_key, call.region) for call in local_sagemaker.calls} == {("ML", "eu-west-1")}


@pytest.mark.parametrize("option", [("--until", "0001-01-01"), ("--since", "9999-12-31T23:59-23:00")])
def test_a_date_at_the_calendars_end_is_a_mistake(agentrft, option):
    assert "is neither a date" in agentrft("cost", *option).mistake(2)
