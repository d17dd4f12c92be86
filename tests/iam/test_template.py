"""`agentrft init`'s template, its data and its docs, against cfn-lint and AWS's list of actions."""

import json
import re
from pathlib import Path

import pytest
import yaml

from airflow_agentrft.aws.permissions import Names, permissions
from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import KINDS
from tests.iam import page
from tests.iam.calls import ACCOUNT, arn_forms, filled_in

ROOT = Path(__file__).parents[2]
KEY = f"arn:aws:kms:us-west-2:{ACCOUNT}:key/1234abcd-12ab-34cd-56ef-1234567890ab"
APP = f"arn:aws:sagemaker:us-west-2:{ACCOUNT}:mlflow-app/app-ABCDEFGHIJKL"
SERVER = f"arn:aws:sagemaker:us-west-2:{ACCOUNT}:mlflow-tracking-server/ours"
ADDING = ["--agents", "--judges", "--bedrock", "--verl", "--vpc", f"--kms-key {KEY}", "--airflow-role airflow"]
REUSING = ["--existing-bucket", "--existing-group", f"--mlflow {APP}", f"--mlflow {SERVER}"]


@pytest.fixture
def init(capsys):
    def run(options=""):
        assert agentrft(f"init --bucket acme --group support {options}".split()) == 0
        return capsys.readouterr()

    return run


def cfn_lint(text, regions=("us-west-2",)):
    from cfnlint.api import lint

    return lint(text, config={"regions": list(regions)})


def resources(printed):
    return yaml.load(printed.out, yaml.CSafeLoader)["Resources"]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", *ADDING, *REUSING, " ".join(ADDING + REUSING)])
def test_cfn_lint_accepts_the_template(init, options):
    assert cfn_lint(init(options).out) == []


@pytest.mark.slow
def test_cfn_lint_accepts_all_of_it_in_each_region_that_customizes_models(init):
    assert cfn_lint(init(" ".join(ADDING)).out, ["us-east-1", "us-west-2", "eu-west-1", "ap-northeast-1"]) == []


@pytest.mark.slow
def test_cfn_lint_refuses_a_mistake_in_it(init):
    broken = init().out.replace("ArtifactStoreUri", "ArtifactUri").replace("s3:PutObject", "s3:PutObjekt")

    assert {"E3002", "W3037"} <= {match.rule.id for match in cfn_lint(broken)}


def test_the_longest_names_fit_the_limits_of_iam_and_cloudformation(init):
    printed = init(f"{' '.join(ADDING)} --bucket {'b' * 63} --group {'G' * 51}")
    values = {"AWS::Region": "ap-northeast-1", "AWS::StackName": "s" * 40, "Mlflow.Arn": APP}

    def size(document):
        return len(json.dumps(filled_in(document, **values), separators=(",", ":")))

    assert len(printed.out) <= 51_200  # More would have to go through a bucket.
    for name, resource in resources(printed).items():
        if resource["Type"] == "AWS::IAM::ManagedPolicy":
            assert size(resource["Properties"]["PolicyDocument"]) <= 6_144, name
        if resource["Type"] == "AWS::IAM::Role":
            assert size(resource["Properties"]["Policies"][0]["PolicyDocument"]) <= 10_240, name


def test_deleting_the_stack_deletes_only_permissions(init):
    deleted = {each["Type"] for each in resources(init("--agents")).values() if "DeletionPolicy" not in each}

    assert deleted == {"AWS::IAM::Role", "AWS::IAM::ManagedPolicy"}


def test_the_bucket_is_private_versioned_and_under_the_key(init):
    bucket = resources(init(f"--kms-key {KEY}"))["Bucket"]["Properties"]

    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert bucket["VersioningConfiguration"] == {"Status": "Enabled"}
    assert KEY in json.dumps(bucket["BucketEncryption"])


def test_what_exists_is_not_created(init):
    created = resources(init(f"--existing-bucket --existing-group --mlflow {APP}"))

    assert {each["Type"] for each in created.values()} == {"AWS::IAM::Role", "AWS::IAM::ManagedPolicy"}


def test_airflows_role_gets_its_policies_and_saves_a_step(init):
    printed = init(f"--airflow-role arn:aws:iam::{ACCOUNT}:role/service-role/mwaa")
    attached = {name for name, each in resources(printed).items() if each["Properties"].get("Roles") == ["mwaa"]}

    assert attached == {"AirflowPolicy", "AirflowServingPolicy", "ApiServerPolicy"}
    assert ("Attach" in printed.err, "Attach" in init().err) == (False, True)


def test_the_outputs_for_default_args_are_arguments_of_the_operators(init):
    outputs = yaml.safe_load(init(" ".join(ADDING)).out)["Outputs"].values()
    named = {each["Description"].split()[0] for each in outputs if "default_args" in each["Description"]}
    surface = (ROOT / "tests/release/surface.txt").read_text()

    assert len(named) == 7
    assert [name for name in named if not re.search(rf"\b{name}\b", surface)] == []


@pytest.mark.parametrize(
    "options",
    [
        "--bucket s3://acme",
        "--bucket acme*",
        "--bucket 192.168.1.1",
        "--bucket xn--acme",
        "--bucket acme-s3alias",
        "--group ${AWS::Region}",
        "--endpoint *",
        "--kms-key alias/ours",
        "--mlflow ours",
        "--airflow-role a/b",
        f"--group {'g' * 52} --agents",
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_printed(options, capsys):
    assert agentrft(f"init --bucket acme --group support {options}".split()) != 0
    printed = capsys.readouterr()
    assert (printed.out, options.split()[0] in printed.err) == ("", True)


@pytest.mark.parametrize("name", ["1e3", "0o17", "089", "y", "no"])
def test_a_name_that_looks_like_a_number_or_a_boolean_stays_text(init, name):
    printed = init(f"--group {name}")

    assert f"ModelPackageGroupName: '{name}'" in printed.out
    assert "DaysAfterInitiation: 7\n" in printed.out


def test_every_action_exists_and_is_granted_on_a_resource_that_it_takes():
    role = f"arn:aws:iam::{ACCOUNT}:role/a"
    for sid, grant in permissions().allow.items():
        for action in grant.actions:
            # AWS's list gives MLflow's own actions only servers, though its managed policies grant them on apps too.
            mlflow = APP if "MlflowApp" in action else SERVER
            names = Names(partition="aws", job_role=role, reward_role=role, serving_role=role, mlflow=mlflow, key=KEY)
            granted = [f"{arn}:log-stream:any" if ":logs:" in arn else arn for arn in grant.arns(names)]
            forms = arn_forms(action)
            fits = any(re.match(form, arn) for form in forms for arn in granted)
            assert fits or granted == ["*"], (sid, action, forms)


def test_the_page_on_permissions_is_current():
    assert page.PAGE.read_text() == page.current(), "Run `python tests/iam/page.py`."


def test_the_docs_name_only_actions_that_exist():
    text = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    named = set(re.findall(r"`([a-z3-]+:[A-Z]\w+)`", text))

    assert named
    for action in named:
        arn_forms(action)


def test_the_guide_names_the_examples_variables_and_the_quota_codes():
    guide = (ROOT / "docs/guides/aws.md").read_text()
    examples = "".join(path.read_text() for path in (ROOT / "dags").glob("*.py"))
    table = guide.partition("## Variables")[2]

    assert set(re.findall(r"`(agentrft_\w+)`", table)) == set(re.findall(r"var\.value\.(?:get\(')?(\w+)", examples))
    assert set(re.findall(r"L-\w{8}", guide)) == {
        quota.code for kind in KINDS for quota in api_of(kind).quotas.values()
    }
