"""Says whether a row is in the form of its model's family: Nova, or open-weight."""

from airflow_agentrft.datasets.chat import CONVERSE, MESSAGES, Chat
from airflow_agentrft.datasets.schema import Doubt, RowError, Schema

CONVERTERS = "PrepareDatasetOperator or `agentrft prepare` converts it"


def suits(chat: Chat, schema: Schema, nova: bool) -> bool:
    if (chat.form == (MESSAGES if schema.is_rewarded else CONVERSE)) != nova:
        return False
    if not nova or schema.is_rewarded:
        return True
    return (chat.rejected is not None or "schemaVersion" in chat.record) and _plain_content(chat) is None


def suits_novas_scorer(chat: Chat) -> bool:
    """A user's own scorer of a Nova model reads plain-text `messages`, with the truth in `reference_answer`."""
    if chat.layout or chat.form != MESSAGES or chat.turns[-1].role != "user" or "system" in chat.record:
        return False
    return all(len(message) == 2 and type(message.get("content")) is str for message in chat.record["messages"])


def misfit(chat: Chat, schema: Schema, nova: bool) -> list[Doubt]:
    """For a row that does not suit its model and may not be converted. Raises `RowError` if the job is sure to fail."""
    field, advice = chat.turns[-1].field, f"If you set `model`, {CONVERTERS}"
    if schema.is_rewarded:
        if nova:
            return [Doubt("prompt", "is the open-weight form. Nova models read 'messages'")]
        return [Doubt("messages", "is Nova's form. Open-weight models read 'prompt'")]
    if not nova:
        if "schemaVersion" in chat.record:
            raise RowError("schemaVersion", f"marks Nova's Converse form, but the model is not a Nova model. {advice}")
        return [Doubt("messages", "looks like Nova's Converse form, but the model is not a Nova model")]
    if not field.startswith("messages"):
        field = "chosen" if chat.rejected else "prompt"
        raise RowError(field, f"is the open-weight form. Nova models need 'messages' in the Converse form. {advice}")
    if (index := _plain_content(chat)) is not None:
        needed = 'Nova models need a list such as [{"text": ...}]'
        raise RowError(f"messages[{index}].content", f"is text. {needed}. {advice}")
    chat.form = CONVERSE
    return []


def _plain_content(chat: Chat) -> int | None:
    """The index of the first message whose content is not in blocks."""
    for index, message in enumerate(chat.record["messages"]):
        if isinstance(message.get("content"), str | dict):
            return index
    return None
