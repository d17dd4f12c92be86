"""Writes the lists of docs/reference/permissions.md from permissions.toml. Run it with `python tests/iam/page.py`."""

import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from airflow_agentrft.aws.permissions import permissions

PAGE = Path(__file__).parents[2] / "docs/reference/permissions.md"
SECTION = re.compile(r"(<!-- Generated for (\w+) -->\n).*?(<!-- End -->)", re.S)
ROLES = {
    "airflow": "Airflow",
    "api_server": "API server",
    "job": "Jobs",
    "serving": "Serving",
    "agent": "Agent",
    "mlflow": "MLflow",
}


def actions(names):
    by_service = groupby((name.split(":") for name in names), key=lambda parts: parts[0])
    return "; ".join(f"`{service}:` {', '.join(f'`{name}`' for _, name in found)}" for service, found in by_service)


def resource(arn):
    short = re.sub(r"^arn:\{partition\}:[\w-]+:(\{here\}|[^:]*:[^:]*):", "", arn)
    return f"`{re.sub(r'{([a-z_]+)}', lambda field: field[1].upper(), short)}`"


def statement(grant):
    return f"**{', '.join(grant.features)}**: {actions(grant.actions)} on {', '.join(map(resource, grant.resources))}"


def lines_of(role):
    """The statements that only this role has, and then the services that it trusts."""
    yield from (f"- {statement(grant)}" for grant in permissions().allow.values() if grant.roles == [role])
    for feature, services in permissions().trust.get(role, {}).items():
        yield from (f"- **{feature}**: trusts `{service}` for {actions(names)}" for service, names in services.items())


def shared_lines():
    by_roles = defaultdict(list)
    for grant in permissions().allow.values():
        if len(grant.roles) > 1:
            by_roles[", ".join(ROLES[role] for role in grant.roles)].append(grant)
    for roles, grants in by_roles.items():
        yield f"- {roles}"
        yield from (f"  - {statement(grant)}" for grant in grants)


def generated(name):
    return "\n".join(shared_lines() if name == "shared" else lines_of(name))


def current():
    return SECTION.sub(lambda found: f"{found[1]}\n{generated(found[2])}\n\n{found[3]}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current())
