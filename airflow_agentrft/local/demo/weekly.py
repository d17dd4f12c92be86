"""The shop that `weekly_retraining` learns from: its made-up chats, and what each week's simulated model answers."""

import random
from functools import partial

from airflow_agentrft.local.service import Call, LocalService, Outcome
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.reward_calls import reference_text

CHATS_A_DAY = 60
FIRST_DAYS = 3
#: The run of this id trains a model that the gate rejects.
WEAK_RUN = "a_weak_model"
_JOBS = "weekly-retraining-sft"
_EXCHANGES = (
    ("delivery", "Where is order {}?", "Order {} is on its way."),
    ("cancellation", "Please cancel order {}.", "Order {} is cancelled."),
    ("damage", "Order {} arrived broken.", "We are sending order {} again."),
)
_WRONG_ANSWERS = ("I cannot find that order.", "Please write to our support team.", "Your order has been delivered.")
#: About the share of chats that a model gets right: week by week while it is the newest, later on, and if it is weak.
_FRESH, _STALE, _WEAK = (0.92, 0.96, 0.94, 0.98), 0.55, 0.4
_LUCK = 0.12


def add_day_of_chats(service: LocalService, day: int) -> None:
    rows = []
    for order in range(1000 + day * CHATS_A_DAY, 1000 + (day + 1) * CHATS_A_DAY):
        topic, question, answer = _EXCHANGES[order % len(_EXCHANGES)]
        rows.append({"prompt": question.format(order), "completion": answer.format(order), "topic": topic})
    service.put(f"s3://{service.bucket}/chats/day-{day:03}.jsonl", rows)


class WeeklyModels:
    """Each run leaves chats for the next. A model goes stale once another is trained, so each week has a winner."""

    def __init__(self, service: LocalService) -> None:
        self._service, self._weeks = service, 0
        service.before("CreateTrainingJob", self._script)

    def _script(self, call: Call) -> None:
        if call.job_name.startswith(_JOBS):
            add_day_of_chats(self._service, FIRST_DAYS + self._weeks)
            weak = {"Key": "airflow:run-id", "Value": WEAK_RUN} in call.params.get("Tags", ())
            self._service.script(Outcome(answers=partial(self._answer, self._weeks, weak)), name=call.job_name)
            self._weeks += 1

    def _answer(self, week: int, weak: bool, row: Json) -> str:
        skill = _WEAK if weak else _FRESH[week % len(_FRESH)] if week == self._weeks - 1 else _STALE
        truth = reference_text(row)
        # All models find the same chats hard, give or take some luck.
        difficulty, luck = random.Random(truth).random(), random.Random(f"{week} {truth}")
        return truth if difficulty + luck.gauss(0, _LUCK) < skill else luck.choice(_WRONG_ANSWERS)
