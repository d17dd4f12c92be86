"""The agent that plays AgentRFT's rollouts in a sandbox. In Lambda it needs only the runtime's own packages."""

import logging
import os
from functools import cache
from typing import Any

from airflow_agentrft.agents.bridge.rollouts import Bridge, error_reply
from airflow_agentrft.agents.bridge.settings import Settings
from airflow_agentrft.errors import InvalidInputError

__all__ = ["lambda_handler"]

# Lambda kills a function at its timeout, so the episode leaves time to report the reward and release the instance.
_SHARE_FOR_EPISODE = 0.85


def lambda_handler(event: object, context: Any) -> dict[str, str]:
    """Play one rollout. Returns `{}`, or the `errorType` and `errorMessage` that AgentRFT expects."""
    try:
        bridge = _bridge()
    except InvalidInputError as error:
        return error_reply("InternalServerError", f"The bridge is not set up correctly. {error}")
    return bridge.handle(event, seconds=context.get_remaining_time_in_millis() / 1000 * _SHARE_FOR_EPISODE)


@cache
def _bridge() -> Bridge:
    logging.getLogger("airflow_agentrft").setLevel(logging.INFO)
    return Bridge(Settings.from_environment(os.environ))
