"""How fast the dataset check reads JSONL, and how its memory grows.

Speed: CPU seconds of `check_dataset` against `for line in open(path): json.loads(line)` on the same generated file,
alternated, best of three. The check also validates every row and counts duplicates.

Memory: peak resident size of a fresh process that checks one file of 1 kB rows. All rows are distinct, so the
duplicate index is as large as it gets.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_agentrft.datasets import check_dataset

MB = 1_000_000
RANDOM = random.Random(0)
ENGLISH = " ".join(RANDOM.choices(["the", "order", "was", "late,", "refund", "please", "a", "ticket.\n"], k=9000))
JAPANESE = "".join(RANDOM.choices(["注文", "が", "遅れて", "います。", "返金", "を", "お願い", "します"], k=9000))

CHECK = """
from airflow_agentrft.datasets import check_dataset
report = check_dataset(sys.argv[1], "SFT")
assert report.complete and not report.errors
"""
# ru_maxrss would start at the parent's size on Linux, so the child reads its own high-water mark there.
PEAK = """
import pathlib, re, resource
status = pathlib.Path("/proc/self/status")
if status.exists():
    print(int(re.search(r"VmHWM:\\s+(\\d+)", status.read_text())[1]) * 1024)
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""

Row = dict[str, Any]


def words(number: int, length: int, source: str = ENGLISH) -> str:
    start = number % 5000
    return f"{number} {source[start : start + length]}"


def pair(length: int, source: str = ENGLISH) -> Callable[[int], Row]:
    return lambda n: {"prompt": words(n, length, source), "completion": words(n + 1, length, source)}


def chat(n: int, wrap: Callable[[str], Any] = str) -> list[Row]:
    return [{"role": role, "content": wrap(words(4 * n + i, 200))} for i, role in enumerate(["user", "assistant"] * 2)]


def with_tools(n: int) -> Row:
    call = {"id": f"call_{n}", "type": "function", "function": {"name": "find_order", "arguments": f'{{"id": {n}}}'}}
    ask, answer = chat(n)[:2]
    result = {"role": "tool", "tool_call_id": f"call_{n}", "content": words(n, 200)}
    return {"messages": [ask, {"role": "assistant", "content": None, "tool_calls": [call]}, result, answer]}


def verified(n: int) -> Row:
    reward = {"style": "rule", "ground_truth": str(n)}
    return {"data_source": "orders", "prompt": chat(n)[:1], "reward_model": reward, "extra_info": {"index": n}}


CASES: dict[str, tuple[str, Callable[[int], Row]]] = {
    "SFT, 100-byte rows": ("SFT", pair(30)),
    "SFT, 1 kB rows": ("SFT", pair(470)),
    "SFT, 16 kB rows": ("SFT", pair(8000)),
    "SFT, Japanese": ("SFT", pair(160, JAPANESE)),
    "SFT, chat": ("SFT", lambda n: {"messages": chat(n)}),
    "SFT, chat with tool calls": ("SFT", with_tools),
    "SFT, Nova": ("SFT", lambda n: {"messages": chat(n, lambda text: [{"text": text}])}),
    "DPO": ("DPO", lambda n: {"prompt": words(n, 300), "chosen": words(n + 1, 300), "rejected": words(n + 2, 300)}),
    "RLVR, extra fields": ("RLVR", verified),
    "AgentRFT": ("AgentRFT", lambda n: {"prompt": words(n, 200)}),
}


def write(path: Path, make_row: Callable[[int], Row], megabytes: int) -> int:
    rows = size = 0
    with path.open("wb") as file:
        while size < megabytes * MB:
            size += file.write(json.dumps(make_row(rows), ensure_ascii=False).encode() + b"\n")
            rows += 1
    return rows


def bare_loop(path: Path) -> None:
    with path.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)


def speed(path: Path, megabytes: int) -> None:
    print("| Rows | `json.loads` loop, MB/s | Check, MB/s | Ratio |\n|---|--:|--:|--:|")
    for name, (technique, make_row) in CASES.items():
        rows = write(path, make_row, megabytes)
        bare, ours = [], []
        for _ in range(3):
            start = time.process_time()
            bare_loop(path)
            middle = time.process_time()
            report = check_dataset(str(path), technique)
            bare.append(middle - start)
            ours.append(time.process_time() - middle)
            assert (report.rows, report.errors, report.warnings) == (rows, [], []), report
        print(f"| {name} | {megabytes / min(bare):.0f} | {megabytes / min(ours):.0f} | {min(bare) / min(ours):.2f} |")


def memory(path: Path, sizes: list[int], work: str) -> None:
    """`work` is Python code that reads the file `sys.argv[1]`."""
    print("\n| File, MB | Rows | Peak memory, MB |\n|--:|--:|--:|")
    for megabytes in sizes:
        rows = write(path, pair(470), megabytes)
        peak = int(subprocess.check_output([sys.executable, "-c", f"import sys\n{work}\n{PEAK}", path]))
        print(f"| {megabytes:,} | {rows:,} | {peak / MB:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use files a tenth of the size")
    scale = 1 if parser.parse_args().quick else 10
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder, "rows.jsonl"), 5 * scale)
        memory(Path(folder, "rows.jsonl"), [10 * scale, 100 * scale], CHECK)


if __name__ == "__main__":
    main()
