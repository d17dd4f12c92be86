"""`agentrft models rollback`, and the commands that show what serves."""

import json
import re

import pytest

from airflow_agentrft import errors
from airflow_agentrft.cli import run
from airflow_agentrft.local.service import DeploymentOutcome
from tests.serving.tasks import QWEN, changes, silent


@pytest.fixture
def agentrft(capsys, monkeypatch):
    """Runs a command line, and returns its exit code, output and notes."""
    monkeypatch.setattr("airflow_agentrft.registry.endpoint_rollback.POLL_SECONDS", 0.02)

    def invoke(*arguments):
        capsys.readouterr()
        return run(arguments), *capsys.readouterr()

    return invoke


def serve(service, tasks, group=None, **arguments):
    """Approves a new package and deploys it."""
    package = service.add_package(group, approval="Approved", merged="adapter_name" not in arguments)
    tasks.endpoint(package, **arguments).run()
    return package


def statuses(service, *arns):
    return [service.registry.package(arn).approval for arn in arns]


@pytest.fixture
def three_weeks(service, tasks):
    """The first package served, the second failed its smoke test, and the third serves."""
    first = serve(service, tasks)
    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(bad := service.add_package(approval="Approved", answers=silent)).run()
    return first, bad, serve(service, tasks)


def test_one_command_goes_back_to_what_served_well_and_a_repeat_changes_nothing(service, tasks, hook, agentrft):
    oldest, good = serve(service, tasks), serve(service, tasks)
    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(bad := service.add_package(approval="Approved", answers=silent)).run()
    latest = serve(service, tasks)
    command = ("models", "rollback", service.group, "--endpoint", "support")
    service.calls.clear()

    code, output, _ = agentrft(*command)

    assert (code, output) == (0, f"In use: {good}\nsupport serves it.\n")
    assert statuses(service, oldest, good, bad, latest) == ["Approved", "Approved", "Rejected", "Rejected"]
    assert service.calls_to("CreateEndpoint") == [], "What has served there needs no trial."
    assert good in hook.chat("support", "Hello?")

    service.calls.clear()
    assert agentrft(*command)[:2] == (0, output)
    assert changes(service) == service.calls_to("UpdateModelPackage") == []

    assert agentrft(*command, "--to", "1")[0] == 0
    assert oldest in hook.chat("support", "Hello?")


def test_a_repeat_finishes_a_rollback_whose_update_failed(service, hook, agentrft, three_weeks):
    first, _, latest = three_weeks
    command = ("models", "rollback", service.group, "--endpoint", "support")
    service.script_deployment(DeploymentOutcome(failure=DeploymentOutcome.NO_CAPACITY))

    code, _, notes = agentrft(*command)
    assert (code, "InsufficientInstanceCapacity" in notes) == (1, True)
    assert latest in hook.chat("support", "Hello?")

    assert agentrft(*command)[0] == 0
    assert first in hook.chat("support", "Hello?")


def test_after_a_rejection_by_hand_only_the_endpoint_moves(service, tasks, hook, agentrft):
    earlier = [service.add_package(approval="Approved") for _ in range(2)]
    service.client().update_model_package(ModelPackageArn=serve(service, tasks), ModelApprovalStatus="Rejected")

    code, _, notes = agentrft("models", "rollback", service.group, "--endpoint", "support")

    assert (code, statuses(service, *earlier)) == (0, ["Approved", "Approved"])
    assert "has not served there" in notes
    assert earlier[1] in hook.chat("support", "Hello?")


def test_a_package_that_never_served_is_tried_in_private(service, tasks, hook, agentrft):
    service.add_package(approval="Approved", answers=silent)
    latest = serve(service, tasks)

    code, _, notes = agentrft("models", "rollback", service.group, "--endpoint", "support")

    assert (code, "failed its smoke test" in notes) == (1, True)
    assert latest in hook.chat("support", "Hello?")
    assert list(service.endpoints.by_name) == ["support"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--endpoint", "suport"], "There is no endpoint suport"),
        (["--endpoint", "billing"], "billing does not serve"),
        (["--endpoint", "support", "--adapter", "acme"], "has no adapter acme"),
        (["--endpoint", "support", "--to", "9"], "(approved: 2, 1)"),
        (["--adapter", "acme"], "Pass --endpoint too"),
    ],
)
def test_a_mistake_is_refused_before_the_registry_changes(service, tasks, agentrft, options, message):
    ours = service.add_package(approval="Approved"), serve(service, tasks)
    if "billing" in options:
        serve(service, tasks, service.create_group("billing"), endpoint_name="billing")

    code, _, notes = agentrft("models", "rollback", service.group, *options)

    assert (code, message in notes) == (2, True), notes
    assert statuses(service, *ours) == ["Approved", "Approved"]


def test_one_adapter_goes_back_alone(service, tasks, hook, agentrft):
    for name in ("acme", "globex"):
        service.create_group(name)
    acme, globex = ([serve(service, tasks, name, adapter_name=name) for _ in range(2)] for name in ("acme", "globex"))

    code, output, _ = agentrft("models", "rollback", "acme", "--endpoint", "support")

    assert (code, output.splitlines()[-1]) == (0, "support/acme serves it.")
    assert acme[0] in hook.chat("support/acme", "Hello?")
    assert globex[1] in hook.chat("support/globex", "Hello?")
    rows = json.loads(agentrft("endpoints", "list", "--json")[1])
    assert [(row["address"], row["state"], row["package"], bool(row["usd_per_hour"])) for row in rows] == [
        ("support", "shared", None, True),
        ("support/acme", "serving", acme[0], False),
        ("support/globex", "serving", globex[1], False),
    ]
    assert [model["serving"] for model in json.loads(agentrft("models", "list", "acme", "--json")[1])] == [
        [],
        ["support/acme"],
    ]
    with pytest.raises(errors.InvalidInputError, match="no adapter initech"):
        hook.chat("support/initech", "Hello?")


def test_the_lists_tell_approved_from_serving(service, tasks, agentrft, three_weeks):
    first, _, latest = three_weeks
    service.add_package(approval="Approved")

    lines = agentrft("models", "list", service.group)[1].splitlines()[1:]
    shown = json.loads(agentrft("endpoints", "show", "support", "--json")[1])

    found = [("in use" in line, "failed" in line, "support" in line) for line in lines]
    assert found == [(True, False, False), (False, False, True), (False, True, False), (False, False, False)]
    assert (shown["package"], list(shown["passed"]), shown["run"]) == (latest, [latest, first], "serve/run3")
    ((instance, count),) = shown["instances"].items()
    assert (count, shown["usd_per_hour"]) == (1, tasks.hook.price_list.of_hosting(instance).hourly)
    assert f"1 x {instance}" in agentrft("endpoints", "show", "support")[1]


def test_a_trial_that_a_dead_worker_left_is_listed_with_its_price(service, tasks, agentrft):
    tasks.bedrock(service.add_package(model=QWEN), name="imported").run()
    tasks.endpoint(service.add_package()).step().step()

    trial, imported = agentrft("endpoints", "list")[1].splitlines()[1:]

    assert trial.split()[1] == "trial"
    assert float(trial.split()[-1]) > 0
    assert imported.split()[:3] == ["imported", "(Bedrock)", "serving"]


def test_an_endpoint_goes_back_to_what_served_there_and_not_only_on_another(service, tasks, hook, agentrft):
    first = serve(service, tasks)
    serve(service, tasks, endpoint_name="staging")
    serve(service, tasks)

    assert agentrft("models", "rollback", service.group, "--endpoint", "support")[0] == 0
    assert first in hook.chat("support", "Hello?")


def test_a_rollback_names_what_else_still_serves_the_rejected_version(service, tasks, agentrft):
    for _ in range(2):
        tasks.endpoint(bad := service.add_package(approval="Approved", model=QWEN)).run()
    tasks.endpoint(bad, endpoint_name="staging").run()
    tasks.bedrock(bad, name="imported").run()

    code, _, notes = agentrft("models", "rollback", service.group, "--endpoint", "support")

    left = re.findall(rf"warning: (.*) still serves {service.group}/2", notes)
    assert (code, left) == (0, ["staging", "imported in Bedrock"])


def test_a_rollback_that_leaves_the_endpoint_as_it_is_says_so(service, tasks, agentrft):
    serve(service, tasks)
    service.add_package(approval="Approved")

    assert "will not change" in agentrft("models", "rollback", service.group, "--endpoint", "support")[2]


def test_a_promotion_during_the_switch_is_reported_and_does_not_undo_it(service, hook, agentrft, three_weeks):
    service.after("UpdateInferenceComponent", lambda _: service.add_package(approval="Approved"), times=1)

    code, _, notes = agentrft("models", "rollback", service.group, "--endpoint", "support")

    assert (code, "The model in use changed" in notes) == (1, True)
    assert three_weeks[0] in hook.chat("support", "Hello?")


def test_a_failed_smoke_test_warns_if_the_model_now_in_use_is_not_the_one_that_serves(service, tasks, caplog):
    serve(service, tasks)
    never_served = service.add_package(approval="Approved")

    with pytest.raises(errors.SmokeTestError):
        tasks.endpoint(service.add_package(approval="Approved", answers=silent)).run()

    assert f"The model in use is now {never_served}, which endpoint:support does not serve." in caplog.text
