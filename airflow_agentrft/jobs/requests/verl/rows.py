"""Checks a verl job's rows against what verl 0.9.1 reads from them. The job itself finds out only on its GPUs."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.datasets.read.readers import Reader
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.schema import Schema
from airflow_agentrft.datasets.storage import AccessError, DataFile, LocationError, open_file
from airflow_agentrft.jobs.requests.verl.rules import DEFAULTS, ROLLOUT

log = logging.getLogger(__name__)

#: The values of `data_source` that verl has a reward function for. So has any that starts with "aime".
_SCORED = """
    openai/gsm8k lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500 math math_dapo
    math_dapo_reasoning numina_aops_forum numina_synthetic_math numina_amc_aime numina_synthetic_amc numina_cn_k12
    numina_olympiads codecontests apps codeforces taco hiyouga/geometry3k searchR1_nq searchR1_triviaqa searchR1_popqa
    searchR1_hotpotqa searchR1_2wikimultihopqa searchR1_musique searchR1_bamboogle
"""
SCORED_SOURCES = frozenset(_SCORED.split())
_OWN_REWARD = "reward.custom_reward_function.path"
_MAX_PROBLEMS = 5


@dataclass(frozen=True)
class _RowRules:
    prompt_key: str
    #: Whether one of verl's own reward managers reads `data_source` and `reward_model`.
    scored: bool
    own_reward: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> _RowRules:
        # Older versions of verl have the same keys without `reward.` in front.
        own_reward = bool(config.get(_OWN_REWARD) or config.get(_OWN_REWARD.removeprefix("reward.")))
        by_model = config.get("reward.reward_model.enable") or config.get("reward_model.enable")
        own_agent = any(config.get(f"{ROLLOUT}.agent.agent_loop_{key}") for key in ("config_path", "manager_class"))
        manager = config.get("reward.reward_manager.name", "naive")
        usual_manager = manager in ("naive", "dapo") and config.get("reward.reward_manager.source") != "importlib"
        scored = usual_manager and not own_agent and (own_reward or not by_model)
        return cls(config.get("data.prompt_key", "prompt"), scored, own_reward)

    def problem(self, row: Any) -> str | None:
        if not isinstance(row, dict):
            return "it is not a JSON object"
        prompt, source, reward = row.get(self.prompt_key), row.get("data_source"), row.get("reward_model")
        if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
            return f'{self.prompt_key!r} must be a list of messages, such as [{{"role": "user", "content": "..."}}]'
        if not self.scored:
            return None
        if not isinstance(source, str):
            return "'data_source' must name the rows' source, such as openai/gsm8k. verl picks the reward by it"
        if not (self.own_reward or source in SCORED_SOURCES or source.startswith("aime")):
            return f"verl has no reward for the data_source {source!r}. Set {_OWN_REWARD} in config"
        has_key = isinstance(reward, dict) and "ground_truth" in reward
        if not has_key or (row["reward_model"]["ground_truth"] is None and not self.own_reward):
            return "'reward_model' must be an object with a 'ground_truth'"
        return None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str) and "content" in message


def row_problems(argument: str, files: list[DataFile], s3: Any, config: Mapping[str, Any]) -> list[str]:
    """Each kind of mistake once, at its first row. `config` holds verl's settings by dotted key."""
    if config.get("data.custom_cls.path"):
        log.info("The rows of %s are not checked, because data.custom_cls reads them.", argument)
        return []
    rules, count, places = _RowRules.of(config), 0, dict[str, str]()
    for file in files:
        try:
            for place, row in _rows(file, s3):
                count += 1
                if (problem := rules.problem(row)) and len(places) < _MAX_PROBLEMS:
                    places.setdefault(problem, place)
        except AccessError as denied:
            log.warning("%s, so the rows of %s are not checked.", denied, argument)
            return []
        except (UnreadableError, LocationError) as error:
            return [f"{argument}: verl cannot read {file.uri}: {error}."]
    problems = [f"{argument}: {place}: {problem}." for problem, place in places.items()]
    if argument == "training_dataset":
        return problems + _too_few(count, config)
    return problems if count else [f"{argument} has no rows. Leave it out, or add some."]


def _too_few(rows: int, config: Mapping[str, Any]) -> list[str]:
    batch, limit = {**DEFAULTS, **config}["data.train_batch_size"], config.get("data.train_max_samples")
    kept = limit if isinstance(limit, int) and 0 < limit < rows else rows
    if not isinstance(batch, int) or kept >= batch:
        return []
    found = f"data.train_max_samples keeps {kept} rows" if kept < rows else f"training_dataset has {rows} rows"
    return [f"{found}, fewer than one batch of {batch}, so verl would take no step. Lower data.train_batch_size."]


def _rows(file: DataFile, s3: Any) -> Iterator[tuple[str, Any]]:
    # verl takes both JSON forms under either suffix, so the reader is not told the file's name.
    reader = Reader("", Schema.named("AgentRFT"), None)
    with open_file(file, s3) as stream:
        for numbers, lines in reader.batches(stream):
            for number, line in zip(numbers, lines, strict=True):
                if line.strip():
                    yield f"{file.uri}, {reader.unit} {number}", _parsed(line)
    if fatal := [quirk for quirk, is_fatal in reader.quirks.items() if is_fatal]:
        raise UnreadableError(f"it {fatal[0]}. Save it as Parquet, or as JSON Lines in UTF-8")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
