"""What Airflow finds when the package is installed."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.resources import files

import jsonschema

import airflow_agentrft
from airflow_agentrft.provider_info import get_provider_info


def test_the_info_fits_airflows_schema():
    schema = json.loads(files("airflow").joinpath("provider_info.schema.json").read_text())
    jsonschema.validate(get_provider_info(), schema)
    assert get_provider_info().keys() <= schema["properties"].keys() | {"package-name"}


def test_the_info_lists_every_public_class():
    info = get_provider_info()
    for kind, suffix in {"operators": "Operator", "sensors": "Sensor", "hooks": "Hook"}.items():
        public = {getattr(airflow_agentrft, name).__module__ for name in dir(airflow_agentrft) if name.endswith(suffix)}
        assert set(info[kind][0]["python-modules"]) == public
    sources = files("airflow_agentrft.triggers").iterdir()
    triggers = {source.stem for source in sources if source.is_file() and "Trigger):" in source.read_text()}
    assert {import_module(name).__name__.split(".")[-1] for name in info["triggers"][0]["python-modules"]} == triggers


def test_airflow_discovers_the_links_the_plugin_and_the_option(client):
    from airflow.configuration import conf
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()
    links = {
        f"{type(link).__module__}.{type(link).__name__}" for link in airflow_agentrft.JobSensor.operator_extra_links
    }
    assert len(links) == 4
    assert links <= set(manager.extra_links_class_names)
    assert "agentrft" in [plugin.name for plugin in manager.plugins]
    manager.initialize_providers_configuration()
    assert conf.getfloat("agentrft", "outage_limit") == 3600
    (plugin,) = [each for each in client().get("/api/v2/plugins").json()["plugins"] if each["name"] == "agentrft"]
    assert {view["destination"] for view in plugin["external_views"]} == {"nav", "task_instance", "dag_run"}


def test_the_panel_knows_every_job_operator():
    from airflow_agentrft.operators.base import JobOperator
    from airflow_agentrft.ui import JOB_OPERATORS

    public = {name: getattr(airflow_agentrft, name) for name in dir(airflow_agentrft) if name[0].isupper()}
    with_jobs = {name for name, each in public.items() if issubclass(each, JobOperator | airflow_agentrft.JobSensor)}
    assert set(JOB_OPERATORS) == with_jobs


def test_loading_the_plugin_imports_nothing_else():
    script = (
        "import sys, airflow.sdk.plugins_manager; before = set(sys.modules); import airflow_agentrft.ui.plugin;"
        "print('new:', *sorted(set(sys.modules) - before))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    new = set(output.partition("new:")[2].split())
    assert "airflow_agentrft.ui.plugin" in new
    light = ("", ".provider_info", ".runtime", ".runtime.compat", ".ui", ".ui.plugin")
    assert new <= {f"airflow_agentrft{name}" for name in light}
