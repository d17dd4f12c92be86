import pytest

from airflow_agentrft.cli import run as agentrft
from airflow_agentrft.local.service import DeploymentOutcome
from tests.serving.tasks import NOVA, QWEN

pytestmark = pytest.mark.usefixtures("in_us_east_1")


def states(hook, package):
    return [(each["kind"], each["name"], each["state"]) for each in hook.lineage(package)["deployments"]]


@pytest.mark.parametrize(("kind", "model"), [("endpoint", QWEN), ("bedrock", QWEN), ("bedrock", NOVA)])
def test_a_package_knows_where_it_serves_and_where_it_is_kept(service, tasks, hook, capsys, kind, model):
    packages = [service.add_package(model=model) for _ in range(3)]
    for package in packages:
        (task := getattr(tasks, kind)(package)).run()

    expected = [[], [(kind, "support", "kept")], [(kind, "support", "serving")]]
    assert [states(hook, package) for package in packages] == expected
    assert agentrft(["models", "show", packages[2]]) == 0
    assert f"{task.status['arn']} (serving)" in capsys.readouterr().out
    (output,) = task.instance.get_openlineage_facets_on_complete(None).outputs
    assert f"{output.namespace}:{output.name}" == task.status["arn"]


def test_a_package_that_is_being_replaced_is_not_said_to_serve(service, tasks, hook):
    earlier = tasks.serving()
    service.script_deployment(DeploymentOutcome(hold=True), name="support-model")
    tasks.endpoint(service.add_package()).until("Updating support-model")
    assert states(hook, earlier) == [("endpoint", "support", "changing")]

    service.pending_changes[0].finish()
    assert states(hook, earlier) == [("endpoint", "support", "kept")]


def test_a_denied_listing_is_unknown_and_not_empty(service, tasks, hook):
    package = tasks.serving()
    service.inject("access_denied", "ListEndpoints")

    model = hook.lineage(package)

    assert model["deployments"] is None
    assert any(gap.startswith("Where it is deployed could not be read") for gap in model["unknown"])
