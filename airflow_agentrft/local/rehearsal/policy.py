"""Answers an agent's Sample calls with the job's model."""

import threading
from dataclasses import dataclass, replace

from airflow_agentrft.local.rehearsal.process import StopRequestedError, Worker
from airflow_agentrft.local.rehearsal.rows import plain_chat
from airflow_agentrft.local.rollouts.policy import SampleRequest
from airflow_agentrft.local.service import JobFailed

# How long a batch waits for one more call. A batch of sixteen costs little more than a single call.
_GATHER_SECONDS = 0.25


@dataclass
class _Call:
    request: SampleRequest
    answer: str = ""


class ModelPolicy:
    """Gathers the calls of concurrent rollouts into batches.

    If the worker has ended, each call gets empty text, so that the agent ends its episodes and does not retry.
    `check` then raises the cause, and those episodes must not be used.
    """

    def __init__(self, worker: Worker, max_new_tokens: int) -> None:
        self.step = 0
        self._worker, self._max_new_tokens = worker, max_new_tokens
        self._waiting: list[_Call] = []
        self._arrived, self._busy = threading.Condition(), threading.Lock()
        self._lost: Exception | None = None

    def __call__(self, request: SampleRequest) -> str:
        call = _Call(
            replace(
                request,
                messages=plain_chat(request.messages),
                max_tokens=min(request.max_tokens or self._max_new_tokens, self._max_new_tokens),
                seed=f"{self.step}/{request.seed}",
            )
        )
        with self._arrived:
            self._waiting.append(call)
            self._arrived.notify()
        with self._busy:
            if any(call is other for other in self._waiting):
                self._answer(self._gathered())
        return call.answer

    def check(self) -> None:
        # An agent that timed out may have left a call under way, and the worker takes one at a time.
        with self._busy:
            if self._lost:
                raise self._lost

    def _gathered(self) -> list[_Call]:
        with self._arrived:
            while self._arrived.wait(_GATHER_SECONDS):
                pass
            batch, self._waiting = self._waiting, []
        return batch

    def _answer(self, batch: list[_Call]) -> None:
        if self._lost:
            return
        try:
            answers = self._worker.call("sample", [vars(call.request) for call in batch])
        except (JobFailed, StopRequestedError) as error:
            self._lost = error
        else:
            for call, answer in zip(batch, answers, strict=True):
                call.answer = answer
