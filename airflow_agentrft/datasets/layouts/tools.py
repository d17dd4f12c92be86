"""Reads the tools that a row offers, in the forms of OpenAI's two APIs, Anthropic and Converse."""

from typing import Any

from airflow_agentrft.datasets.chat import Chat, Tool
from airflow_agentrft.datasets.layouts.blocks import ANTHROPIC
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import Row

_FIELDS = ("tools", "functions", "toolConfig")
FIELDS = frozenset(_FIELDS)
_PLACED = frozenset({"type", "name", "description", "parameters", "input_schema", "inputSchema", "cache_control"})


def take_tools(holder: Row, chat: Chat) -> None:
    """Moves the tools from `holder` to `chat`. A field that holds no list of tools stays where it is."""
    for name in _FIELDS:
        if (saved := holder.get(name)) is None:
            continue
        tools = reach(saved, "tools") if name == "toolConfig" else parse_if_json(saved)
        if type(tools) is list:
            chat.tools = [_tool(tool, chat) for tool in tools if not reach(tool, "cachePoint")]
            if name == "toolConfig" and saved.get("toolChoice"):
                chat.lost.append("the field 'toolConfig.toolChoice'")
            del holder[name]
            return


def _tool(saved: Any, chat: Chat) -> Tool:
    function = saved.get("function") or saved.get("toolSpec") or saved if type(saved) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        return Tool(None, other=saved)
    if (parameters := function.get("parameters")) is None:
        if (parameters := function.get("input_schema")) is not None:
            chat.layout = chat.layout or ANTHROPIC
        elif function.get("type", "function") != "function":
            return Tool(None, other=saved)
        else:
            parameters = reach(function, "inputSchema", "json")
    other = None if _PLACED.issuperset(function) else {name: function[name] for name in function if name not in _PLACED}
    return Tool(function["name"], function.get("description"), parameters, other)
