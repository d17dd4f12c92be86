"""Reads the file that an evaluation's `rows_uri` names: a prompt, a model's answer, the ground truth and the scores."""

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Chat, Turn
from airflow_agentrft.datasets.layouts.fields import as_text, required
from airflow_agentrft.datasets.layouts.messages import read_turns
from airflow_agentrft.datasets.layouts.tools import take_tools
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

NAME = "an evaluation's scored rows"
#: The evaluated dataset's own fields under these names repeat the prompt or the truth, and a job would prefer them.
_REPEATS = ("query", "response", "prompt", "completion", "chosen", "rejected", "system", "reference_answer")


def read(row: Row, schema: Schema) -> Chat | None:
    """SFT learns the model's answer. A reward or another evaluation takes the ground truth."""
    if schema.rule == "preference":
        return None
    chat = Chat(row, {name: value for name, value in row.items() if name not in _REPEATS}, layout=NAME)
    chat.turns = read_turns(parse_if_json(required(row, "messages", schema.name)), "messages", chat)
    # A row that was prepared for SFT keeps its scores, and has its answer in the chat.
    if "answer" not in row and chat.turns and chat.turns[-1].role == "assistant":
        if schema.rule == "demonstration":
            return None
        chat.fields["answer"] = chat.turns.pop()
    del chat.fields["messages"]
    take_tools(chat.fields, chat)
    if schema.rule == "demonstration":
        if (answer := chat.fields.pop("answer", None)) is None:
            raise LeftOut("failed")
        chat.turns.append(Turn("assistant", as_text(answer, "answer"), "answer"))
        return chat
    if chat.fields.pop("answer", None):
        chat.lost.append("the evaluated model's answer")
    del chat.fields["scores"]
    chat.lost.append("the evaluated model's scores")
    truth = chat.fields.pop("ground_truth", None)
    if schema.is_rewarded or not isinstance(truth, str | None):
        chat.truth, chat.form = truth, forms.LISTS if schema.is_rewarded else forms.VERL
    elif truth:
        chat.turns.append(Turn("assistant", truth, "ground_truth"))
    return chat
