"""Rewords a job task's errors and warnings for a person who filled in the DAG's trigger form, and cannot edit the DAG.

A message reads well both ways if it names its argument once, writes a hyperparameter as `hyperparameters: NAME` or
`the hyperparameter NAME`, and gives the step that only the DAG's author can take last, after ", or".
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from airflow_agentrft.errors import CostCapError, InvalidInputError, JobStoppedError
from airflow_agentrft.jobs.outcome import LOG_HEADING
from airflow_agentrft.runtime import upstream

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

_PARTS = re.compile(
    r"""(?P<quoted>(?<!\w)'[^'\n]*'|"[^"\n]*")  # The user's own text.
    | (?:^hyperparameters:\ |the\ hyperparameter\ )(?!the\ )(?P<hyperparameter>\w+)
    | (?P<switch>[Ss]et)\ (?P<flag>\w+)=True
    | (?:(?P<leads>^|(?<=\ under\ ))|(?<=[ (]))(?P<argument>\w+)(?=[.,:;)]?(?:\s|$))""",
    re.VERBOSE,
)
_LAST_CHOICE = re.compile(r", or (?:(?!\. [A-Z]|, or ).)*?(?=(?:, and clear the task)?\.(?: [A-Z]|$))")
_ONLY_IN_PYTHON = re.compile(r"\wOperator\b|\bdefault_args\b")
#: As in "PrepareDatasetOperator or `agentrft prepare` converts it".
_OPERATOR_BESIDE_COMMAND = re.compile(r"\w+Operator or (?=`agentrft )")
#: The arguments whose value a message may give in place of their name.
_NAMED_BY_VALUE = ("model", "training_dataset", "validation_dataset")


class FormWords:
    """A field fills the argument of its name, one whose template reads only that field, and those in its `fills`."""

    def __init__(self, task: BaseOperator, context: Context) -> None:
        form = task.dag.params if task.has_dag() else None
        schemas = {name: form.get_param(name).schema for name in form} if form else {}
        self._task = task
        self._fields = {name: f'"{schema["title"]}"' for name, schema in schemas.items() if schema.get("title")}
        self._titles: dict[str, str] = {}
        self._typed_hyperparameters = ""
        for argument in task.template_fields if self._fields else ():
            template = upstream.argument(task, argument)
            read = set(re.findall(r"\bparams\.(\w+)", template)) if isinstance(template, str) else set()
            names = [n for n in self._fields if n == argument or read == {n} or argument in schemas[n].get("fills", ())]
            if names:
                self._titles[argument] = " or ".join(self._fields[name] for name in names)
            if argument == "hyperparameters":
                self._typed_hyperparameters = str([context["params"].get(name) for name in names])

    def reword_error(self, error: Exception) -> None:
        """Errors that quote AWS stay as they are, and so does the end of a job's log."""
        if isinstance(error, InvalidInputError):
            note = str(error).removeprefix(str(InvalidInputError(error.problems)))  # Such as that a job still runs.
            InvalidInputError.__init__(error, map(self.reword, error.problems))
            error.args = (f"{error}{note}",)
        elif isinstance(error, CostCapError | JobStoppedError):
            ours, heading, log = str(error).partition(LOG_HEADING)
            error.args = (self.reword(ours) + heading + log,)

    def reword(self, message: str) -> str:
        """A message that concerns no field, such as one about the role, is left for the DAG's author."""
        if not self._titles:
            return message
        named: list[str] = []
        text = _LAST_CHOICE.sub(lambda choice: "" if self._is_for_authors(choice[0]) else choice[0], message)
        text = _PARTS.sub(lambda part: self._in_words(part, named), _OPERATOR_BESIDE_COMMAND.sub("", text))
        if not named:
            if not (title := self._title_by_value(message)):
                return message
            text = f"{title}: {text}"
        # A cleared task would run with the same values again.
        return text.replace("and clear the task", "and trigger the DAG again")

    def _is_for_authors(self, choice: str) -> bool:
        arguments = {word for word in re.findall(r"\w+_\w+", choice) if word in self._task.template_fields}
        return bool(_ONLY_IN_PYTHON.search(choice) or arguments - self._titles.keys())

    def _in_words(self, part: re.Match[str], named: list[str]) -> str:
        argument = part["argument"] or ""
        if part["hyperparameter"]:
            title = self._title_of_hyperparameter(part["hyperparameter"])
        elif part["flag"] or "_" in argument or part["leads"] is not None:  # Elsewhere, `model` is a plain word.
            title = self._titles.get(part["flag"] or argument)
        else:
            title = None
        if title is None:
            return part[0]
        words = "it" if title in named else title
        named.append(title)
        return f"{'Turn' if part['switch'] == 'Set' else 'turn'} on {words}" if part["switch"] else words

    def _title_of_hyperparameter(self, name: str) -> str | None:
        own, others = self._fields.get(name) or self._titles.get(name), self._titles.get("hyperparameters")
        if own and not re.search(rf"\b{name}\b", self._typed_hyperparameters):
            return own
        return others and f"{name} under {others}"

    def _title_by_value(self, message: str) -> str | None:
        values = {name: str(getattr(self._task, name, None) or "").strip() for name in _NAMED_BY_VALUE}
        # The value is a hub id, an ARN or a URI. Anything else was refused by name, and might match a plain word.
        found = [
            n for n, value in values.items() if n in self._titles and re.search("[-:]", value) and value in message
        ]
        return self._titles[max(found, key=lambda name: len(values[name]))] if found else None
