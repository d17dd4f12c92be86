"""`agentrft doctor DAG_FILE`, on the README's own file."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

README = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
HEAD = "from airflow.sdk import DAG, task\nimport airflow_agentrft as rft\n"


@pytest.fixture
def doctor(agentrft, tmp_path):
    def check(source=README, *options):
        """Each line's status and message, by its need."""
        (tmp_path / "support.py").write_text(source)
        result = agentrft("doctor", tmp_path / "support.py", "--json", *options)
        lines = sorted(result.json["checks"], key=lambda each: each["status"] == "fail")
        failed = lines[-1]["status"] == "fail"
        assert (result.code, result.json["ok"]) == (int(failed), not failed)
        return {each["check"]: f"{each['status']}: {each['message']}" for each in lines}

    return check


@pytest.fixture
def ready(service):
    for name, trusted in {"agentrft-job": "sagemaker", "agentrft-reward": "lambda"}.items():
        service.storage.create_role(name, [f"{trusted}.amazonaws.com"], allows="*")
    service.create_group("support")
    service.put("s3://acme/chats/monday.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    service.calls.clear()


def having(status, found):
    return {name for name, text in found.items() if text.startswith(status)}


def sft(service, **changes):
    arguments = {
        "model": service.model,
        "role": service.role_arn,
        "s3_output_path": service.output_path,
        "model_package_group": service.group,
        "training_dataset": service.datasets["SFT"],
    }
    task = f"rft.SFTOperator(task_id='sft', **{arguments | changes})"
    return f"{HEAD}with DAG('d', params={{'group': 'absent'}}):\n    {task}\n"


def test_an_empty_account_gets_each_failure_with_its_fix(doctor, service):
    service.quotas |= {"customization": 0, "evaluation": 0, "endpoint instances": 0}

    found = doctor()

    [instance] = [name for name in found if name.startswith("ml.")]
    fixes = {
        "role agentrft-job": "agentrft init",
        "role agentrft-reward": "agentrft init",
        "bucket acme": "aws s3 mb s3://acme",
        "data s3://acme/chats/*.jsonl": "aws s3 cp FILE s3://acme/chats/",
        "group support": "create-model-package-group",
        "customization quota": "--quota-code L-92BDBBEF",
        "evaluation quota": "--quota-code L-619D690E",
        instance: "request-service-quota-increase",
    }
    assert having("fail", found) == fixes.keys()
    assert [name for name, fix in fixes.items() if fix not in found[name]] == []


def test_a_ready_account_passes_and_is_only_read(doctor, service, ready):
    found = doctor()

    assert having("fail", found) | having("warn", found) == set(), found
    assert having("ok", found) >= {"price of sft", "price of before", "price of after", "endpoint support"}, found
    assert "role agentrft-job on s3://acme/prepared" in having("ok", found)
    assert all(call.operation.startswith(("Get", "List", "Describe", "Head")) for call in service.calls)


def test_tasks_share_what_they_read(doctor, service, ready):
    doctor()

    reads = Counter(call.operation for call in service.calls)
    assert (reads["GetRole"], reads["ListRolePolicies"]) == (2, 2), "The README has two roles."


def test_dags_with_the_same_test_and_model_read_them_once(doctor, service):
    shared = {"role": service.role_arn, "s3_output_path": service.output_path, "evaluator": "prime_math"}
    shared |= {"dataset": service.datasets["Evaluation"], "model": service.add_package()}

    def reads(dags):
        service.calls.clear()
        doctor(f"""{HEAD}
for number in range({dags}):
    with DAG(f"d{{number}}"):
        before, after = (rft.ModelEvaluationOperator(task_id=name, **{shared}) for name in ("before", "after"))
        rft.QualityGateOperator(task_id="gate", scores=after.output, baseline=before.output, min_gain={{"reward": 0}})
""")
        counts = Counter(call.operation for call in service.calls)
        return counts["GetObject"], counts["ListTrainingJobs"]

    assert reads(3) == reads(1) > (0, 0)


def test_a_private_name_that_has_moved_fails(doctor, service, monkeypatch):
    monkeypatch.delattr("airflow.sdk.execution_time.task_runner.RuntimeTaskInstance.get_task_breadcrumbs")

    assert re.match("fail: .*get_task_breadcrumbs", doctor(sft(service))["libraries"])


def test_the_sdk_is_checked_only_for_a_task_that_may_use_it(doctor, service, monkeypatch):
    monkeypatch.setattr("airflow_agentrft.cli.internals.missing_in_this_installation", lambda: ["sagemaker:gone"])
    submits = f"{HEAD}with DAG('d'):\n    rft.SubmitJobOperator(task_id='job', step_args=lambda session: None)\n"

    assert "sagemaker:gone" in doctor(submits)["libraries"]
    assert doctor(sft(service))["libraries"].startswith("ok")


def test_mistakes_that_only_a_run_would_meet_fail(doctor, service, ready):
    service.put("s3://acme/chats/monday.jsonl", b"")
    source = README.replace('"lambda_role"', '"unused"').replace("s3://acme/out", "acme/out")

    found = doctor(source.replace('since="90d"', 'exclude="/data/held-out.jsonl"'))

    jobs = {f"arguments of {name}" for name in ("sft", "before", "after")}
    assert having("fail", found) == {"data s3://acme/chats/*.jsonl", "arguments of scorer", *jobs}
    assert "lambda_role" in found["arguments of scorer"]
    assert "s3_output_path must be an S3 URI" in found["arguments of sft"]
    assert "data /data/held-out.jsonl" in having("unchecked", found)


def test_a_denied_check_is_unchecked_and_fails_nothing(doctor, service):
    for denied in ("sagemaker", "iam", "service-quotas", "s3", "pricing"):
        service.inject("access_denied", service=denied)

    found = doctor()

    assert having("ok", found) == {"libraries", "connection"}, found
    assert having("fail", found) == set(), found


def test_the_fix_for_a_roles_access_works(doctor, service):
    role, iam = service.create_role("narrow"), service.client("iam")
    iam.delete_role_policy(RoleName="narrow", PolicyName="local")
    found = doctor(sft(service, role=role))
    failures = having("fail", found)
    assert len(failures) == 2

    fixes = ",".join(found[name][found[name].index("{") :] for name in [*failures, "role narrow's permissions"])
    policy = {"Version": "2012-10-17", "Statement": json.loads(f"[{fixes}]")}
    iam.put_role_policy(RoleName="narrow", PolicyName="fix", PolicyDocument=json.dumps(policy))

    assert {text[:2] for text in doctor(sft(service, role=role)).values()} == {"ok"}


def test_a_bucket_policy_may_give_what_the_role_lacks(doctor, service):
    role = service.create_role("narrow")
    service.client("iam").delete_role_policy(RoleName="narrow", PolicyName="local")
    grant = {"Effect": "Allow", "Principal": {"AWS": role}, "Action": "s3:GetObject", "Resource": "arn:aws:s3:::x/*"}
    service.client("s3").put_bucket_policy(Bucket=service.bucket, Policy=json.dumps({"Statement": [grant]}))

    assert having("fail", doctor(sft(service, role=role))) == set()


def test_templates_are_rendered_as_far_as_they_can_be(doctor, service, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_ROLE", f"{service.role_arn}-gone")
    templates = {"role": "{{ var.value.role }}", "model_package_group": "{{ params.group }}"}

    found = doctor(sft(service, **templates, training_dataset="s3://acme/{{ ds }}.jsonl"))

    assert having("fail", found) == {"role local-sagemaker-gone", "group absent"}
    assert having("unchecked", found) == {"training_dataset of sft"}


def test_each_variable_that_is_not_set_is_named(doctor, service):
    templates = {"role": "{{ var.value.trainer }}", "hyperparameters": {"max_epochs": "{{ var.json.sizes.epochs }}"}}

    found = doctor(sft(service, **templates, model_package_group="{{ var.value.get('group', 'local-models') }}"))

    assert having("fail", found) == {"Variable trainer", "Variable sizes"}
    assert "role of sft" not in having("unchecked", found)


@pytest.mark.parametrize(
    ("changes", "need", "words"),
    [
        ({"aws_conn_id": "absent"}, "connection", "--profile"),
        ({"model": "no-such-model"}, "model no-such-model", "list-hub-contents"),
        ({"model": "meta-textgeneration-llama-3-2-1b-instruct"}, "model meta-", "accept_eula=True"),
        ({"hyperparameters": {"learning_rat": 1}}, "arguments of sft", "learning_rate"),
    ],
)
def test_a_mistake_in_a_task_fails(doctor, service, changes, need, words):
    found = doctor(sft(service, **changes))

    [failed] = having("fail", found)
    assert (failed.startswith(need), words in found[failed]) == (True, True), found[failed]


def test_a_capped_job_needs_a_price(doctor, service, monkeypatch):
    monkeypatch.setenv("AIRFLOW__AGENTRFT__PRICES", '{"SFT/*": {"fortnight": 1}}')

    assert having("fail", doctor(sft(service))) == set()
    assert having("fail", doctor(sft(service, max_cost=5))) == {"price of sft"}


def test_data_that_a_task_upstream_may_write_is_unchecked(doctor, service):
    source = sft(service, training_dataset=f"s3://{service.bucket}/later.jsonl")
    source = source.replace("    rft.", "    task(lambda: None, task_id='write')() >> rft.")

    assert f"data s3://{service.bucket}/later.jsonl" in having("unchecked", doctor(source))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [("import absent  # airflow dag", (), "does not import"), (HEAD, (), "no task"), (README, ("--judge",), "only --")],
)
def test_a_file_that_cannot_be_checked(agentrft, tmp_path, source, options, words):
    (tmp_path / "dag.py").write_text(source)

    result = agentrft("doctor", tmp_path / "dag.py", *options)

    assert (result.code, words in result.err) == (2, True)
