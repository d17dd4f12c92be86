"""Names this Airflow, so that its jobs can be told from those of another Airflow in the same AWS account."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Iterable

from airflow.sdk import Variable, conf

from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

#: The id is in the Variable's key, so two tasks that both make one overwrite nothing. Each id names this Airflow.
KEY_PREFIX = "agentrft_installation_"


def names_from(variable_keys: Iterable[str]) -> list[str]:
    """The address counts too, since a staging Airflow often starts from a copy of the Variables."""
    address = conf.get("api", "base_url", fallback=None) or ""
    return [digest([key, address])[:16] for key in sorted(variable_keys) if key.startswith(KEY_PREFIX)]


def known_names() -> list[str]:
    return names_from(Variable.keys(KEY_PREFIX))


def name_for_new_jobs() -> str | None:
    """None if Airflow does not answer. That must not hold up a job."""
    try:
        if names := known_names():
            return names[0]
        key = KEY_PREFIX + secrets.token_hex(8)
        Variable.set(key, "", description="Marks SageMaker jobs as this Airflow's. Do not copy it to another.")
    except Exception as error:
        log.warning(
            "Could not read this Airflow's name (%r), so this job will not be stopped if it becomes an orphan.", error
        )
        return None
    return names_from([key])[0]
