from airflow_agentrft.agents.chat import ChatEndpoint
from airflow_agentrft.local.rehearsal.backend import RehearsalBackend
from airflow_agentrft.local.rehearsal.plan import Scale
from airflow_agentrft.local.rollouts import http_agent


def rehearsal(service):
    backend = RehearsalBackend(
        agents={service.agent_arn: http_agent("http://127.0.0.1:8080")},
        judge=ChatEndpoint("http://127.0.0.1:11434/v1", "my-judge"),
        scale=Scale(max_steps=40, max_new_tokens=64),
    )
    return backend.serving(service)
