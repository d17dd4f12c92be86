"""What scores an answer: a preset rule, the user's reward function, or a judge."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from airflow_agentrft.agents.errors import ModelError
from airflow_agentrft.agents.messages import Message, text_of
from airflow_agentrft.local.rehearsal.rows import Example
from airflow_agentrft.local.service import JobContext, JobFailed
from airflow_agentrft.local.service.jobs.reward_calls import Invoke, RewardFailed, read_results
from airflow_agentrft.local.service.jobs.rewards import evaluation_scores, training_rewards

Answers = Sequence[tuple[Example, str]]
Reward = Callable[[Answers], list[float]]
Handler = Callable[[list[dict[str, Any]], None], Any]
"""A reward Lambda's handler."""
Judge = Callable[[list[Message]], Message]
"""Answers a chat, as `ChatEndpoint` does."""

_NUMBER = r"(?:(?<!\d)-)?\d[\d,]*(?:\.\d+|/\d+)?"
_JUDGE_CALLS_AT_ONCE = 4
# Guess: AWS does not publish its judge prompts, so these only follow their names.
_CRITERIA = {
    "summarize": "how well it summarises what matters",
    "cot": "how sound its reasoning is",
    "faithfulness": "how faithful it is to the facts given",
}
_TEMPLATE = """Rate the response from 0 (worst) to 1 (best) on {{ criterion }}.
<prompt>{{ prompt }}</prompt>
<reference>{{ ground_truth }}</reference>
<response>{{ response }}</response>
Reply with JSON only: {"score": <number>}"""


def gsm8k(answer: str, reference: str) -> bool:
    """The number after the last `####`."""
    return _same(re.findall(rf"####\s*({_NUMBER})", answer), reference.rpartition("####")[2])


def prime_math(answer: str, reference: str) -> bool:
    """The last boxed text, or else the last number. AWS's preset also compares symbolically."""
    boxed = r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"
    expected = re.findall(boxed, reference) or [reference.rpartition("####")[2]]
    return _same(re.findall(boxed, answer) or re.findall(_NUMBER, answer), expected[-1])


_PRESETS = {"gsm8k": gsm8k, "prime_math": prime_math}


@dataclass(frozen=True)
class Rewards:
    """Finds the reward that a job asks for, among what is at hand on this machine."""

    functions: Mapping[str, Handler]
    judge: Judge | None

    def verifiable(self, job: JobContext) -> Reward:
        if invoke := self._deployed(job):
            return lambda answers: training_rewards(job, invoke, _with_rows(answers))
        if job.evaluator:
            return self._custom(job.evaluator["Reference"])
        name = job.hyperparameters.get("preset_reward_function", "")
        if name not in _PRESETS:
            advice = f"Use {', '.join(_PRESETS)} or a reward function."
            raise JobFailed(f"ClientError: A rehearsal has no preset reward {name!r}. {advice}")

        def reward(answers: Answers) -> list[float]:
            if not all(reference_of(example) for example, _ in answers):
                raise JobFailed(f"ClientError: A row has no reference answer for {name} to compare with. Add one.")
            return [float(_PRESETS[name](answer, reference_of(example))) for example, answer in answers]

        return reward

    def scorer(self, job: JobContext) -> Callable[[Answers], list[dict[str, float]]]:
        """Gives each answer's metrics, which are empty where the scorer failed."""
        if invoke := self._deployed(job):
            return lambda answers: evaluation_scores(job, invoke, _with_rows(answers))
        reward = self.verifiable(job)
        return lambda answers: [{"reward": each} for each in reward(answers)]

    def judged(self, job: JobContext, criterion: str = "") -> Reward:
        if (judge := self.judge) is None:
            raise JobFailed("ClientError: This job needs a judge. Give the rehearsal an OpenAI-compatible endpoint.")
        preset = PurePosixPath(job.hyperparameters.get("judge_prompt_template", "")).stem
        criterion = criterion or _CRITERIA.get(preset, "how correct and helpful it is")
        source = job.read(job.evaluator["Reference"]).decode("utf-8-sig") if job.evaluator else _TEMPLATE

        def reward(answers: Answers) -> list[float]:
            try:
                template = SandboxedEnvironment(undefined=StrictUndefined).from_string(source)
                questions = [
                    template.render(
                        criterion=criterion,
                        prompt="\n".join(message["content"] for message in example["prompt"]),
                        ground_truth=reference_of(example),
                        response=answer,
                    )
                    for example, answer in answers
                ]
                with ThreadPoolExecutor(_JUDGE_CALLS_AT_ONCE) as pool:
                    return list(pool.map(lambda question: _verdict(judge, question), questions))
            except TemplateError as error:
                mend = "A rehearsal offers prompt, response and ground_truth."
                raise JobFailed(f"ClientError: The judge's prompt cannot be rendered: {error}. {mend}") from error
            except ModelError as error:
                raise JobFailed(f"ClientError: The judge failed. {error}") from error

        return reward

    def _deployed(self, job: JobContext) -> Invoke | None:
        """A handler in `functions` stands in for a Lambda, even one that was deployed."""
        return None if job.evaluator and job.evaluator["Reference"] in self.functions else job.reward_lambda

    def _custom(self, arn: str) -> Reward:
        if arn not in self.functions:
            raise JobFailed(
                f"ClientError: A rehearsal cannot call {arn}. Put its handler in reward_functions, or deploy it to the"
                " local service, as RegisterEvaluatorOperator does."
            )

        def reward(answers: Answers) -> list[float]:
            # These handlers get training's event in an evaluation too, which is what they were written for.
            event = [
                {
                    **example["row"],
                    "id": str(number),
                    "messages": [*example["prompt"], {"role": "assistant", "content": answer}],
                    "reference_answer": example["reference"],
                }
                for number, (example, answer) in enumerate(answers)
            ]
            try:
                reply = self.functions[arn](json.loads(json.dumps(event)), None)
            except Exception as error:
                raise JobFailed(f"ClientError: The reward function {arn} raised {error!r}") from error
            try:
                return [reward for reward, _ in read_results(reply, event)]
            except RewardFailed as error:
                raise JobFailed(f"ClientError: {error}") from error

        return reward


def _with_rows(answers: Answers) -> list[tuple[dict[str, Any], str]]:
    return [(dict(example["row"]), answer) for example, answer in answers]


def _verdict(judge: Judge, question: str) -> float:
    said = text_of(judge([{"role": "user", "content": question}]))
    found = re.findall(r"""score["'*]*\s*[:=>][\s"'*]*(-?\d*\.?\d+)""", said, re.I) or re.findall(
        r"^\s*(\d*\.?\d+)\s*$", said
    )
    if not found:
        raise JobFailed(f'ClientError: The judge must reply like {{"score": 0.5}}, and it said {said[-300:]!r}.')
    return float(found[-1])


def reference_of(example: Example) -> str:
    reference = example["reference"]
    if isinstance(reference, dict) and len(reference) == 1:
        (reference,) = reference.values()
    return "" if reference is None else str(reference)


def _same(found: list[str], expected: str) -> bool:
    def value(text: str) -> Fraction | str:
        text = "".join(text.split())
        try:
            return Fraction(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else text
        except (ValueError, ZeroDivisionError):
            return text

    return bool(found) and value(found[-1]) == value(expected)
