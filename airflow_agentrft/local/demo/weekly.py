"""The shop that `weekly_retraining` learns from: its made-up chats, and what each week's simulated model answers."""

import random
from functools import partial

from airflow_agentrft.local.service import Call, LocalService, Outcome
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.reward_calls import reference_text

CHATS_A_DAY = 60
#: Enough for 160 pairs, so that the tenth that DPO validates on fills a batch of 16.
FIRST_DAYS = 7
#: The recipes train for the default number of epochs, which would make the demo slow.
STEPS = 8
#: The run of this id trains a model that the gate rejects.
WEAK_RUN = "a_weak_model"
_SFT_JOBS, _DPO_JOBS = "weekly-retraining-sft", "weekly-retraining-dpo"
_BASELINE_JOBS = "weekly-retraining-before"
_EXCHANGES = (
    ("delivery", "Where is order {}?", "Order {} is on its way."),
    ("cancellation", "Please cancel order {}.", "Order {} is cancelled."),
    ("damage", "Order {} arrived broken.", "We are sending order {} again."),
)
_WRONG_ANSWERS = ("I cannot find that order.", "Please write to our support team.", "Your order has been delivered.")
#: For a prompt with no ground truth, such as a smoke test's.
_SMALL_TALK = "Let me look that up for you."
#: About the share of chats that a model gets right: week by week while it is the newest, later on, and if it is weak.
_FRESH, _STALE, _WEAK = (0.92, 0.96, 0.94, 0.98), 0.55, 0.4
_LUCK = 0.12


def add_day_of_chats(service: LocalService, day: int, folder: str = "chats") -> None:
    """A gateway's log. In every other chat the customer voted an answer down, and the next try up."""
    calls = []
    for order in range(1000 + day * CHATS_A_DAY, 1000 + (day + 1) * CHATS_A_DAY):
        topic, question, answer = _EXCHANGES[order % len(_EXCHANGES)]
        asked = {"messages": [{"role": "user", "content": question.format(order)}]}
        call = {"session_id": f"chat-{order}", "topic": topic, "request": asked}
        if order % 2:
            calls.append(call | _reply(_WRONG_ANSWERS[order % len(_WRONG_ANSWERS)]) | {"vote": "down"})
        calls.append(call | _reply(answer.format(order)) | ({"vote": "up"} if order % 2 else {}))
    service.put(f"s3://{service.bucket}/{folder}/day-{day:03}.jsonl", calls)


def _reply(text: str) -> Json:
    return {"response": {"choices": [{"message": {"role": "assistant", "content": text}}]}}


class WeeklyModels:
    """Each run leaves chats for the next. A model goes stale once another is trained, so each week has a winner."""

    def __init__(self, service: LocalService) -> None:
        self._service, self._weeks = service, 0
        service.before("CreateTrainingJob", self._script)

    def _script(self, call: Call) -> None:
        if call.job_name.startswith(_SFT_JOBS):
            add_day_of_chats(self._service, FIRST_DAYS + self._weeks)
            self._weeks += 1
        if call.job_name.startswith((_SFT_JOBS, _DPO_JOBS)):
            weak = {"Key": "airflow:run-id", "Value": WEAK_RUN} in call.params.get("Tags", ())
            answers = partial(self._answer, self._weeks - 1, weak)
            self._service.script(Outcome(answers=answers, steps=STEPS), name=call.job_name)
        if call.job_name.startswith(_BASELINE_JOBS):
            # The model in use may come from another example, and has not seen these chats either.
            self._service.script(Outcome(answers=partial(self._answer, self._weeks - 2, False)), name=call.job_name)

    def _answer(self, week: int, weak: bool, row: Json) -> str:
        skill = _WEAK if weak else _FRESH[week % len(_FRESH)] if week == self._weeks - 1 else _STALE
        truth = reference_text(row) or _SMALL_TALK
        # All models find the same chats hard, give or take some luck.
        difficulty, luck = random.Random(truth).random(), random.Random(f"{week} {truth}")
        return truth if difficulty + luck.gauss(0, _LUCK) < skill else luck.choice(_WRONG_ANSWERS)
