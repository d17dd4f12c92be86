"""A user's script on Hugging Face's `datasets`: convert, drop duplicates, split. It checks nothing.

`benchmarks.prepare` runs it in an environment of its own, as `python -P datasets_script.py CONVERSION SOURCE FOLDER`.
"""

import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]

SPEAKERS = {"human": "user", "gpt": "assistant"}


def from_alpaca(row: Row) -> Row:
    return {"prompt": f"{row['instruction']}\n\n{row['input']}", "completion": row["output"]}


def from_sharegpt(row: Row) -> Row:
    return {"messages": [{"role": SPEAKERS[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]}


def from_log(row: Row) -> Row:
    return {"messages": [*row["request"]["messages"], row["response"]["choices"][0]["message"]]}


def to_nova(row: Row) -> Row:
    turns = []
    for turn in row["messages"]:
        role = turn["role"]
        blocks: list[Row] = [{"text": turn["content"]}] if turn.get("content") else []
        for call in turn.get("tool_calls") or []:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"toolUse": {"toolUseId": call["id"], "name": name, "input": arguments}})
        if role == "tool":
            role, blocks = "user", [{"toolResult": {"toolUseId": turn["tool_call_id"], "content": blocks}}]
        turns.append({"role": role, "content": blocks})
    return {"schemaVersion": "bedrock-conversation-2024", "messages": turns}


CONVERSIONS: dict[str, Callable[[Row], Row]] = {
    "alpaca": from_alpaca,
    "sharegpt": from_sharegpt,
    "log": from_log,
    "nova": to_nova,
}


def main(conversion: str, source: str, folder: str) -> None:
    datasets = importlib.import_module("datasets")
    datasets.disable_progress_bars()
    rows = datasets.load_dataset("json", data_files=source, split="train", cache_dir=f"{folder}/cache")
    if conversion in CONVERSIONS:
        rows = rows.map(CONVERSIONS[conversion], remove_columns=rows.column_names)
    seen: set[int] = set()

    def is_new(row: Row) -> bool:
        before = len(seen)
        seen.add(hash(json.dumps(dict(row))))
        return len(seen) > before

    for name, split in rows.filter(is_new).train_test_split(test_size=0.1, seed=0).items():
        split.to_json(f"{folder}/{name}.jsonl", force_ascii=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
