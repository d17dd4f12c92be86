"""The made-up tickets that `smaller_model` learns to route, and what its simulated models answer."""

import random

from airflow_agentrft.local.service import LocalService
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.reward_calls import plain_text, prompt_of, reference_text

_TICKETS = (("I was charged twice", "billing"), ("My parcel is late", "delivery"), ("It does not fit", "returns"))
_SHARE_RIGHT = 0.85


def add_tickets(service: LocalService) -> None:
    rows = []
    for order in range(300):
        ticket, queue = _TICKETS[order % len(_TICKETS)]
        rows.append({"query": f"Route this ticket about order {order}: {ticket}.", "response": queue})
    service.put(f"s3://{service.bucket}/tickets/routed.jsonl", rows)


def teachers_answer(row: Json) -> str:
    is_right = random.Random(plain_text(prompt_of(row))).random() < _SHARE_RIGHT
    return f"This ticket goes to {reference_text(row)}." if is_right else "I cannot tell."
