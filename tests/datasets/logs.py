"""Saves one chat in every layout. A chat here is OpenAI's messages and tools, and its last message is the reply."""

import base64
import json

CALLER = "ana@example.com"


def arguments(call):
    return json.loads(call["function"]["arguments"])


def system_and_turns(messages):
    return (messages[0]["content"], messages[1:]) if messages[0]["role"] == "system" else (None, messages)


def filled(**fields):
    return {name: value for name, value in fields.items() if value}


def in_blocks(messages, text, thought, use, result):
    """Each message with its content in blocks. The results of one turn's calls share a user's message."""
    saved = []
    for message in messages:
        if message["role"] == "tool":
            if saved[-1]["role"] != "user":
                saved.append({"role": "user", "content": []})
            saved[-1]["content"].append(result(message["tool_call_id"], message["content"]))
            continue
        blocks = [thought(message["reasoning_content"])] if "reasoning_content" in message else []
        blocks += [text(message["content"])] if message["content"] else []
        blocks += [use(call["id"], call["function"]["name"], arguments(call)) for call in message.get("tool_calls", [])]
        saved.append({"role": message["role"], "content": blocks})
    return saved


def completions(messages, tools, ending="stop"):
    reply = {"choices": [{"finish_reason": ending, "message": messages[-1] | {"refusal": None, "annotations": []}}]}
    return filled(user=CALLER, messages=messages[:-1], tools=tools), reply


def responses(messages, tools, ending="completed"):
    def items(message):
        if message["role"] == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
        thoughts = [{"type": "summary_text", "text": message.get("reasoning_content")}]
        said = {
            "type": "message",
            "role": message["role"],
            "content": [{"type": "output_text", "text": message["content"]}],
        }
        return [
            *([{"type": "reasoning", "summary": thoughts}] if "reasoning_content" in message else []),
            *([said] if message["content"] else []),
            *({"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", [])),
        ]

    system, turns = system_and_turns(messages)
    request = filled(
        instructions=system,
        input=[item for turn in turns[:-1] for item in items(turn)],
        tools=[{"type": "function", **tool["function"]} for tool in tools],
    )
    return request, {"object": "response", "status": ending, "error": None, "output": items(turns[-1])}


def anthropic(messages, tools, ending="end_turn"):
    system, turns = system_and_turns(messages)
    *asked, reply = in_blocks(
        turns,
        lambda text: {"type": "text", "text": text},
        lambda text: {"type": "thinking", "thinking": text, "signature": "abc"},
        lambda id_, name, given: {"type": "tool_use", "id": id_, "name": name, "input": given},
        lambda id_, text: {"type": "tool_result", "tool_use_id": id_, "content": text},
    )
    offered = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in (tool["function"] for tool in tools)
    ]
    return filled(system=system, messages=asked, tools=offered), reply | {"type": "message", "stop_reason": ending}


def converse(messages, tools, ending="end_turn"):
    system, turns = system_and_turns(messages)
    *asked, reply = in_blocks(
        turns,
        lambda text: {"text": text},
        lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        lambda id_, name, given: {"toolUse": {"toolUseId": id_, "name": name, "input": given}},
        lambda id_, text: {"toolResult": {"toolUseId": id_, "content": [{"text": text}]}},
    )
    offered = [
        {"toolSpec": {"name": f["name"], "description": f["description"], "inputSchema": {"json": f["parameters"]}}}
        for f in (tool["function"] for tool in tools)
    ]
    request = filled(system=system and [{"text": system}], messages=asked, toolConfig=offered and {"tools": offered})
    return request, {"output": {"message": reply}, "stopReason": ending}


def exchange(request, reply):
    return {"request": request, "response": reply, "user_email": CALLER}


def bedrock(request, reply):
    return {
        "schemaType": "ModelInvocationLog",
        "schemaVersion": "1.0",
        "identity": {"arn": f"arn:aws:sts::123456789012:assumed-role/app/{CALLER}"},
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": reply},
    }


def litellm(request, reply):
    return {
        "call_type": "acompletion",
        "status": "success",
        "messages": request["messages"],
        "model_parameters": filled(user=CALLER, tools=request.get("tools")),
        "response": reply,
        "metadata": {"user_api_key_user_email": CALLER},
    }


def langfuse(request, reply):
    bodies = {"input": json.dumps(request), "output": json.dumps(reply)}
    return {"type": "GENERATION", "traceId": "", "userId": CALLER, **bodies}


def capture(request, reply):
    packed = base64.b64encode(json.dumps(reply).encode()).decode()
    sides = {
        "endpointInput": {"encoding": "JSON", "data": json.dumps(request)},
        "endpointOutput": {"encoding": "BASE64", "data": packed},
    }
    return {"captureData": sides, "eventMetadata": {"customAttributes": [CALLER]}}


def span(messages, tools, ending="stop"):
    saved = in_blocks(
        messages,
        lambda text: {"type": "text", "content": text},
        lambda text: {"type": "reasoning", "content": text},
        lambda id_, name, given: {"type": "tool_call", "id": id_, "name": name, "arguments": given},
        lambda id_, text: {"type": "tool_call_response", "id": id_, "response": text},
    )
    *asked, reply = ({"role": message["role"], "parts": message["content"]} for message in saved)
    attributes = {
        "gen_ai.input.messages": json.dumps(asked),
        "gen_ai.output.messages": json.dumps([reply | {"finish_reason": ending}]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", **tool["function"]} for tool in tools]),
        "user.email": CALLER,
    }
    return {"spanId": "1", "attributes": attributes}


def otlp(saved):
    typed = [{"key": name, "value": {"stringValue": value}} for name, value in saved["attributes"].items()]
    return {"resourceSpans": [{"scopeSpans": [{"spans": [saved | {"attributes": typed}]}]}]}


def sharegpt(messages, tools):
    speakers = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
    turns = [
        {"from": speakers[message["role"]], "value": message["content"]}
        | {name: value for name, value in message.items() if name not in ("role", "content")}
        for message in messages
    ]
    return filled(conversations=turns, tools=tools and json.dumps(tools))


def whole(request, last):
    return request | {"messages": [*request["messages"], {"role": last["role"], "content": last["content"]}]}


def anthropic_row(messages, tools):
    """Without a tool or reasoning, it would be OpenAI's form too, which is left as it is."""
    is_plain = not tools and all(len(message) == 2 for message in messages)
    return {"messages": messages} if is_plain else whole(*anthropic(messages, tools))


def beside(request, reply):
    return request | {"response": reply}


def nova(messages, tools):
    request, reply = converse(messages, tools)
    return {"schemaVersion": "bedrock-conversation-2024"} | whole(request, reply["output"]["message"])


#: For each log: how it saves a chat, and its word for a reply that was cut off.
LOGS = {
    "Chat Completions": (lambda *chat: exchange(*completions(*chat)), "length"),
    "a reply beside the messages": (
        lambda *chat: beside(*completions(*chat)),
        "length",
    ),
    "Responses": (lambda *chat: exchange(*responses(*chat)), "incomplete"),
    "Anthropic": (lambda *chat: exchange(*anthropic(*chat)), "max_tokens"),
    "Bedrock Converse": (lambda *chat: bedrock(*converse(*chat)), "max_tokens"),
    "Bedrock InvokeModel": (lambda *chat: bedrock(*anthropic(*chat)), "max_tokens"),
    "LiteLLM": (lambda *chat: litellm(*completions(*chat)), "length"),
    "Langfuse": (lambda *chat: langfuse(*completions(*chat)), "length"),
    "OpenTelemetry": (span, "length"),
    "OTLP": (lambda *chat: otlp(span(*chat)), "length"),
    "data capture": (lambda *chat: capture(*completions(*chat)), "length"),
}
LAYOUTS = {name: save for name, (save, _) in LOGS.items()} | {
    "messages": lambda messages, tools: filled(messages=messages, tools=tools),
    "JSON text": lambda messages, tools: filled(messages=json.dumps(messages), tools=tools),
    "ShareGPT": sharegpt,
    "Anthropic's blocks": anthropic_row,
    "Nova": nova,
}
