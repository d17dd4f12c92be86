"""The service's side of AgentRFT: it calls an agent, answers the agent's Sample calls and collects the rewards."""

from airflow_agentrft.local.rollouts.driver import Agent, http_agent
from airflow_agentrft.local.rollouts.policy import Policy
from airflow_agentrft.local.rollouts.runtime import Trajectory, Turn

__all__ = ["Agent", "Policy", "Trajectory", "Turn", "http_agent"]
