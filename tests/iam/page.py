"""Writes the tables of docs/reference/permissions.md from permissions.toml. Run it with `python tests/iam/page.py`."""

import re
from itertools import groupby
from pathlib import Path

from airflow_agentrft.aws.permissions import permissions

PAGE = Path(__file__).parents[2] / "docs/reference/permissions.md"
TABLE = re.compile(r"(<!-- Generated for (\w+) -->\n).*?(<!-- End -->)", re.S)


def actions(names):
    by_service = groupby((name.split(":") for name in names), key=lambda parts: parts[0])
    return "; ".join(f"`{service}:` {', '.join(f'`{name}`' for _, name in found)}" for service, found in by_service)


def resource(arn):
    short = re.sub(r"^arn:\{partition\}:([\w-]+):(\{here\}|[^:]*:[^:]*):", r"\1 ", arn)
    return f"`{re.sub(r'{([a-z_]+)}', lambda field: field[1].upper(), short)}`"


def table(role):
    data = permissions()
    rows = [
        f"| {', '.join(grant.features)} | {actions(grant.actions)} | {', '.join(map(resource, grant.resources))} |"
        for grant in data.allow.values()
        if role in grant.roles
    ]
    rows += [
        f"| {feature} | Trusts `{service}` for {actions(names)} | |"
        for feature, services in data.trust.get(role, {}).items()
        for service, names in services.items()
    ]
    return "\n".join(["| For | Actions | On |", "|---|---|---|", *rows])


def current():
    return TABLE.sub(lambda found: f"{found[1]}\n{table(found[2])}\n\n{found[3]}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current())
