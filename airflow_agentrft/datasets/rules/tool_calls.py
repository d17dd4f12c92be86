"""Matches the tool calls of a chat with their results."""

from airflow_agentrft.datasets.chat import TOOL_ROLES, Call, Tool, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.schema import Doubt

#: A call that has no result yet, with its turn and its place among that turn's calls.
_Waiting = list[tuple[Call, Turn, int]]


def call_doubts(turns: list[Turn], tools: list[Tool] | None) -> list[Doubt]:
    """A chat may end on a call, to teach only the call."""
    doubts: list[Doubt] = []
    waiting: _Waiting = []
    # Without a list of functions, the system prompt may describe them.
    declared = None if tools is None or None in (names := [tool.name for tool in tools]) else names
    for turn in turns:
        if turn.calls:
            for index, call in enumerate(turn.calls):
                if fault := _fault(call, turn, declared):
                    doubts.append(Doubt(_at(turn, index), fault, unfit=True))
                if waiting and call.id is not None and any(call.id == other.id for other, _, _ in waiting):
                    doubts.append(Doubt(_at(turn, index), "has the same id as another call"))
                waiting.append((call, turn, index))
        elif turn.role in TOOL_ROLES:
            _answer(turn, waiting, doubts)
        elif waiting:
            # A user's message may hold the result as text. An assistant's would teach the model to invent one.
            doubts.append(Doubt(_at(*waiting[0][1:]), "has no result, but the chat goes on", turn.role == "assistant"))
            waiting.clear()
    return doubts


def _fault(call: Call, turn: Turn, declared: list[str | None] | None) -> str | None:
    if turn.role != "assistant":
        return "is a tool call, which only the assistant can make"
    if type(call.name) is not str or not call.name.strip():
        return "names no tool"
    if declared is not None and call.name not in declared:
        return f"calls {some([call.name])}, which is not among the row's tools"
    return None if type(call.arguments) is dict else "has arguments that are cut off, or are not a JSON object"


def _answer(result: Turn, waiting: _Waiting, doubts: list[Doubt]) -> None:
    if result.call_id is None:
        # Some chat templates write calls into the assistant's text, or all results into one message.
        if not waiting:
            doubts.append(Doubt(result.at, "is a tool's result, but no 'tool_calls' come before it"))
        waiting.clear()
        return
    for index, (call, _, _) in enumerate(waiting):
        if call.id == result.call_id or call.id is None:
            del waiting[index]
            return
    doubts.append(Doubt(result.at, "is a tool's result, but no call with its id is waiting for one", unfit=True))


def _at(turn: Turn, index: int) -> str:
    return turn.at if turn.calls[index].saved is None else f"{turn.at}.tool_calls[{index}]"
