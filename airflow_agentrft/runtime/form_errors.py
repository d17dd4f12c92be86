"""Whoever fills in a DAG's trigger form knows its fields by their titles, so a problem names them that way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from airflow_agentrft.errors import CostCapError, InvalidInputError
from airflow_agentrft.runtime import upstream

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def use_form_words(error: Exception, task: BaseOperator) -> None:
    """Only in our refusals. Other errors quote AWS and the job's log, which must stay as they are."""
    if isinstance(error, InvalidInputError | CostCapError) and (titles := _titles(task)):
        error.args = (reworded(str(error), titles),)
        if isinstance(error, InvalidInputError):
            error.problems = [reworded(problem, titles) for problem in error.problems]


def reworded(message: str, titles: Mapping[str, str]) -> str:
    """A name within quotes or a path is the user's own text. A name such as `model` is a plain word in mid-sentence."""

    def title(match: re.Match[str]) -> str:
        name = match["name"]
        if name not in titles or not ("_" in name or match["start"] is not None):
            return match[0]
        if match["switch"]:
            return f'{"Turn" if match["switch"] == "Set " else "turn"} on "{titles[name]}"'
        return f'{match["start"] or ""}"{titles[name]}"'

    opening = r"(?:(?P<switch>[Ss]et )(?=\w+=True)|(?P<start>^(?:- )?)|(?<= ))"
    return re.sub(opening + r"(?P<name>\w+)(?(switch)=True|(?=[.,:]?(?:\s|$)))", title, message, flags=re.M)


def _titles(task: BaseOperator) -> dict[str, str]:
    """By the name of each Param, and of each argument whose template reads just that one."""
    if not task.has_dag():
        return {}
    params = task.dag.params
    titles = {name: title for name in params if (title := params.get_param(name).schema.get("title"))}
    for argument in task.template_fields if titles else ():
        template = upstream.argument(task, argument)
        read = set(re.findall(r"\bparams\.(\w+)", template)) if isinstance(template, str) else set()
        if len(read) == 1 and (name := read.pop()) in titles:
            titles.setdefault(argument, titles[name])
    return titles
