"""Hands an evaluation's scores downstream one by one, so that `task.output["accuracy"]` works."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)

#: A user's scorer may name a metric anything, but these XComs of the task already mean something else.
_TAKEN = frozenset(
    {"return_value", "job", "job_arn", "rows_uri", "cost", "step_args", "transcripts", "output_model_package_arn"}
)


def push_scores(context: Context, scores: Mapping[str, float]) -> None:
    if not getattr(context["task"], "do_xcom_push", True):
        return
    for name, value in scores.items():
        if name in _TAKEN or name.startswith("agentrft_"):
            log.warning("The XCom %r is the task's own, so that metric is only in the returned scores.", name)
        else:
            context["ti"].xcom_push(name, value)
