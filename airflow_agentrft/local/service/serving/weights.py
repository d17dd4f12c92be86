"""Tells whose weights a model was given."""

from airflow_agentrft.local.service.account import Account
from airflow_agentrft.local.service.apis.packages import Package, Registry
from airflow_agentrft.local.service.serving.catalog import escrow_of


def package_at(account: Account, uri: str) -> Package | None:
    """The latest package whose weights are at `uri`, since it has overwritten any earlier one's."""
    packages = [each for group in account.api(Registry).groups.values() for each in group.packages.values()]
    holders = [each for each in packages if each.uri and (uri.startswith(each.uri) or uri == escrow_of(each.uri))]
    return max(holders, key=lambda each: (len(each.uri), each.description["CreationTime"]), default=None)


def has_file(account: Account, folder: str, name: str) -> bool:
    return account.cloud.storage.get(f"{folder.rstrip('/')}/{name}") is not None
