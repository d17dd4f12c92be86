"""A client for AgentScope's training-sandbox protocol."""

import logging
import math
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from airflow_agentrft.agents.errors import ActionRejectedError, InstanceExpiredError, SandboxError
from airflow_agentrft.agents.messages import Message
from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.agents.transport import NoReplyError, Reply, ReplyTimeoutError, Transport

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 60.0
_QUICK_SECONDS = 10.0
_MAX_OVERDUE_PER_RELEASE = 3
_LATE_CREATE_SECONDS = 5.0
# AgentScope's server deletes an instance that has been idle for an hour, so a release is not retried after that.
_GIVE_UP_SECONDS = 3600


@dataclass(frozen=True)
class Step:
    """The environment's answer to one turn. `messages` holds only what is new."""

    messages: list[Message]
    reward: float | None
    done: bool
    info: Any


@dataclass(frozen=True)
class Instance:
    id: str
    messages: list[Message]


class _GatewayTimeoutError(SandboxError):
    """A proxy in front of the sandbox stopped waiting for it."""


class SandboxClient:
    """Talks to one sandbox server, from any number of threads. Closing it releases every instance it still holds.

    :param timeout: Seconds to wait for each reply. A `deadline`, on the `time.monotonic` clock, can shorten it.
    """

    def __init__(self, url: str, *, token: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._transport = Transport(url, token=token)
        self.url = self._transport.base_url
        self._timeout = timeout
        self._lock = threading.Lock()
        self._held: set[str] = set()
        self._still_starting: set[str] = set()
        self._overdue: deque[tuple[str, float]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def health_problem(self) -> str | None:
        """Why the server is not ready, or None if it is."""
        try:
            reply = self._transport.call("/healthz", timeout=min(self._timeout, _QUICK_SECONDS), attempts=1)
        except NoReplyError as error:
            return str(error)
        return None if reply.status == 200 else f"HTTP {reply.status}: {reply.detail}"

    def task_ids(self, env_type: str, split: str = "train", params: Mapping[str, Any] | None = None) -> list[str]:
        """The ids of the tasks in one split of an environment."""
        ids = self._data("/get_env_profile", {"env_type": env_type, "params": {**(params or {}), "split": split}})
        if not isinstance(ids, list) or not all(isinstance(task_id, str | int) for task_id in ids):
            raise self._unexpected_reply("/get_env_profile", "a list of task ids", ids)
        return [str(task_id) for task_id in ids]

    @contextmanager
    def instance(self, task: Task, *, label: str = "", deadline: float = math.inf) -> Iterator[Instance]:
        """Create an instance of `task` for a `with` block. It has an `id` and the opening `messages`."""
        created = self.create(task, label=label, deadline=deadline)
        try:
            yield created
        finally:
            self.release(created.id)

    def create(self, task: Task, *, label: str = "", deadline: float = math.inf) -> Instance:
        """Start an instance, whose id begins with `label`."""
        # If the server chose the id, an instance whose create timed out could never be released. AppWorld uses the id
        # as a file name, so it holds only safe characters.
        instance_id = f"{re.sub(r'[^A-Za-z0-9_-]', '_', label)[:64] or 'episode'}-{secrets.token_hex(6)}"
        request = {"env_type": task.env_type, "task_id": task.task_id, "params": task.params}
        with self._lock:
            self._held.add(instance_id)
            self._still_starting.add(instance_id)
        try:
            data = self._data("/create", request | {"instance_id": instance_id}, deadline=deadline)
            self._still_starting.discard(instance_id)
            return Instance(instance_id, self._messages("/create", data))
        except BaseException as error:
            # After a timeout or an interrupt the server goes on creating the instance.
            if isinstance(error, SandboxError) and not _timed_out(error):
                self._still_starting.discard(instance_id)
            if not self.release(instance_id) and instance_id in self._still_starting:
                log.warning("Sandbox instance %s may still be starting. Its release will be tried again.", instance_id)
            raise

    def step(
        self, instance_id: str, action: Message, params: Mapping[str, Any] | None = None, *, deadline: float = math.inf
    ) -> Step:
        """Play one turn, which is never sent twice. The result has the new `messages`, `reward`, `done` and `info`."""
        request = {"instance_id": instance_id, "messages": action, "params": dict(params or {})}
        data = self._data("/step", request, deadline=deadline)
        messages = self._messages("/step", data)
        return Step(messages, _finite(data.get("reward")), bool(data.get("is_terminated")), data.get("info"))

    def evaluate(
        self, instance_id: str, params: Mapping[str, Any] | None = None, *, deadline: float = math.inf
    ) -> float:
        """The instance's score, always a finite number."""
        verdict = self._data("/evaluate", {"instance_id": instance_id, "params": dict(params or {})}, deadline=deadline)
        score = verdict
        if isinstance(verdict, dict):
            if verdict.get("valid") is False:
                raise SandboxError(f"The environment's grader failed: {str(verdict.get('error', verdict))[:500]}")
            score = next((verdict[key] for key in ("reward", "score", "accuracy") if key in verdict), None)
        if (number := _finite(score)) is None:
            raise self._unexpected_reply("/evaluate", "a finite number, alone or as reward, score or accuracy", verdict)
        return number

    def info(self, instance_id: str, params: Mapping[str, Any] | None = None) -> Any:
        """Whatever the environment says about an instance, such as its tools."""
        return self._data("/get_info", {"instance_id": instance_id, "params": dict(params or {})})

    def release(self, instance_id: str) -> bool:
        """Free an instance, and say whether it is gone. Never raises: a release that fails is tried again later."""
        if not self._try_release(instance_id, attempts=3):
            self._overdue.append((instance_id, time.monotonic()))
            return False
        # This release worked, so the server is up. Retry a few releases that failed earlier.
        for _ in range(min(len(self._overdue), _MAX_OVERDUE_PER_RELEASE)):
            self._retry_overdue()
        return True

    def close(self) -> None:
        """Release every instance, waiting briefly for those that are still starting, and log any that remain."""
        with self._lock:
            remaining = list(self._held)
        give_up_at = time.monotonic() + _LATE_CREATE_SECONDS
        while remaining:
            starting = self._still_starting.intersection(remaining)
            with ThreadPoolExecutor(min(len(remaining), 96)) as pool:
                pool.map(lambda instance_id: self._try_release(instance_id, attempts=2), remaining)
            remaining = [instance_id for instance_id in remaining if instance_id in self._held]
            if starting.isdisjoint(remaining) or time.monotonic() >= give_up_at:
                break
            time.sleep(_LATE_CREATE_SECONDS / 20)
        if remaining:
            log.warning(
                "The sandbox at %s may still hold these instances: %s. Free each with POST /release, or wait for the "
                "server to expire them. If they were slow to start, raise the timeout or lower the concurrency.",
                *(self.url, ", ".join(sorted(remaining))),
            )
        self._transport.close()

    def _retry_overdue(self) -> None:
        try:
            instance_id, since = self._overdue.popleft()
        except IndexError:
            return
        if time.monotonic() - since > _GIVE_UP_SECONDS:
            log.warning("Gave up releasing sandbox instance %s.", instance_id)
            self._forget(instance_id)
        elif not self._try_release(instance_id, attempts=1):
            self._overdue.append((instance_id, since))

    def _try_release(self, instance_id: str, *, attempts: int) -> bool:
        was_starting = instance_id in self._still_starting
        try:
            reply = self._transport.call(
                "/release", {"instance_id": instance_id}, timeout=min(self._timeout, _QUICK_SECONDS), attempts=attempts
            )
            problem = None if reply.status == 200 else f"HTTP {reply.status}: {reply.detail}"
        except NoReplyError as error:
            problem = str(error)
        if problem:
            log.warning("Could not release sandbox instance %s: %s", instance_id, problem)
            return False
        # Until a create finishes, the server answers that it has no such instance. That does not mean it is gone.
        if was_starting and not _succeeded(reply):
            return False
        self._forget(instance_id)
        return True

    def _forget(self, instance_id: str) -> None:
        with self._lock:
            self._held.discard(instance_id)
            self._still_starting.discard(instance_id)

    def _data(self, path: str, request: dict[str, Any], *, deadline: float = math.inf) -> Any:
        try:
            reply = self._transport.call(
                path, request, timeout=self._timeout, deadline=deadline, attempts=3, repeatable=path != "/step"
            )
        except NoReplyError as error:
            raise SandboxError(f"The sandbox at {self.url} did not answer {path}: {error}") from error
        if reply.status != 200:
            raise self._refusal(path, request.get("instance_id"), reply)
        if not _succeeded(reply):
            raise self._unexpected_reply(path, '{"success": true, "data": ...}', reply.detail)
        return reply.json().get("data")

    def _refusal(self, path: str, instance_id: str | None, reply: Reply) -> SandboxError:
        if reply.status == 400 and f"Instance {instance_id} not found" in reply.detail:
            return InstanceExpiredError(
                f"The sandbox at {self.url} no longer has instance {instance_id}: it sat idle, or the server restarted."
            )
        if reply.status == 400 and path == "/step":
            return ActionRejectedError(reply.detail)
        if reply.status == 504:
            return _GatewayTimeoutError(f"The sandbox at {self.url} answered {path} with HTTP 504: {reply.detail}")
        advice = " Check the token." if reply.status in (401, 403) else ""
        return SandboxError(
            f"The sandbox at {self.url} answered {path} with HTTP {reply.status}: {reply.detail}{advice}"
        )

    def _messages(self, path: str, data: Any) -> list[Message]:
        state = data.get("state") if isinstance(data, dict) else None
        messages = [state] if isinstance(state, dict) else state
        if not isinstance(messages, list) or not all(isinstance(one, dict) and one.get("role") for one in messages):
            raise self._unexpected_reply(path, "a state made of chat messages", data)
        return messages

    def _unexpected_reply(self, path: str, expected: str, got: object) -> SandboxError:
        return SandboxError(f"The sandbox at {self.url} must answer {path} with {expected}, not {str(got)[:200]!r}.")


def _timed_out(error: SandboxError) -> bool:
    return isinstance(error, _GatewayTimeoutError) or isinstance(error.__cause__, ReplyTimeoutError)


def _succeeded(reply: Reply) -> bool:
    return isinstance(envelope := reply.json(), dict) and bool(envelope.get("success"))


def _finite(value: object) -> float | None:
    try:
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except OverflowError:
        return None
