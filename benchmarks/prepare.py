"""How fast raw files become splits, and how memory grows.

Speed: whole processes, from a generated file to de-duplicated splits: `agentrft prepare` against
`datasets_script.py`. The two alternate, and the run with the least CPU time counts. That includes child processes.
A file of 1 MB goes first, untimed, so that neither is timed on compiling its modules.

Memory: peak resident size of a fresh process that prepares one file of distinct 1 kB rows, without its children.

Small objects: wall time to read them from the local service, which delays each download as a network would.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from airflow_agentrft.datasets.prepare.options import read_options
from airflow_agentrft.datasets.prepare.preparation import Target, prepared
from benchmarks.datasets import CASES, Row, chat, memory, pair, with_tools, words, write

SCRIPT = Path(__file__).with_name("datasets_script.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
NOVA = ("--model", "nova-textgeneration-lite-v2")
DOWNLOAD_SECONDS = 0.05


def alpaca(n: int) -> Row:
    return {"instruction": words(n, 200), "input": words(n + 1, 270), "output": words(n + 2, 470)}


def sharegpt(n: int) -> Row:
    speakers = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in chat(n)]}


def logged(n: int) -> Row:
    *asked, reply = chat(n)
    choice = {"index": 0, "message": reply, "finish_reason": "stop"}
    return {
        "request": {"model": "m", "messages": asked},
        "response": {"object": "chat.completion", "choices": [choice]},
    }


class Case(NamedTuple):
    technique: str
    make_row: Callable[[int], Row]
    #: What the script has to convert.
    conversion: str = "none"
    options: tuple[str, ...] = ()


LAYOUTS = {name: Case(*case) for name, case in CASES.items()} | {
    "Alpaca": Case("SFT", alpaca, "alpaca"),
    "ShareGPT": Case("SFT", sharegpt, "sharegpt"),
    "A log of calls": Case("SFT", logged, "log"),
    "Chat to Nova": Case("SFT", lambda n: {"messages": chat(n)}, "nova", NOVA),
    "Tool calls to Nova": Case("SFT", with_tools, "nova", NOVA),
}
#: The rows of `--table`. All of them would take the script over two minutes.
USUAL = ["SFT, 1 kB rows", "SFT, chat", "SFT, chat with tool calls", "ShareGPT", "A log of calls", "Chat to Nova"]


def prepare(source: str, s3: Any = None) -> int:
    """Returns the rows that were written."""
    with tempfile.TemporaryDirectory() as destination:
        split = {"train": 0.9, "test": 0.1}
        options = read_options(sources=source, technique="SFT", destination=destination, split=split)
        with prepared(options, Target(), s3) as preparation:
            preparation.publish()
    return preparation.report.rows_out


def timed(command: list[str], rows: int, bytecode: Path) -> tuple[float, float]:
    """CPU and wall seconds. The command gets an empty folder as its last argument, and must write `rows` there."""

    def clocks() -> tuple[float, float]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime, time.monotonic()

    # An environment that cannot keep its bytecode would be timed on compiling its libraries.
    environment = os.environ | OFFLINE | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    with tempfile.TemporaryDirectory() as folder:
        start = clocks()
        subprocess.run([*command, folder], check=True, stdout=subprocess.DEVNULL, env=environment)
        end = clocks()
        assert sum(path.read_bytes().count(b"\n") for path in Path(folder).rglob("t*.jsonl")) == rows
    return end[0] - start[0], end[1] - start[1]


def side_by_side(case: Case, path: Path, megabytes: int, python: str, runs: int) -> list[tuple[float, float]]:
    """The script's seconds, then ours."""
    rows, bytecode = write(path, case.make_row, megabytes), Path("build/bytecode").resolve()
    # Without -P, benchmarks/datasets.py would hide the library.
    script = [python, "-P", str(SCRIPT), case.conversion, str(path)]
    ours = [sys.executable, "-m", "airflow_agentrft.cli", "prepare", str(path), "-t", case.technique]
    ours += [*case.options, "--split", "train=0.9,test=0.1", "--destination"]
    times = [(timed(script, rows, bytecode), timed(ours, rows, bytecode)) for _ in range(runs)]
    return [min(side) for side in zip(*times, strict=True)]


def speed(path: Path, megabytes: int, python: str, names: list[str], runs: int) -> None:
    side_by_side(LAYOUTS["Alpaca"], path, 1, python, runs=1)
    print("| Rows | Script, CPU s | Ours, CPU s | Ratio | Script, wall s | Ours, wall s | Ratio |")
    print(f"|---|{'--:|' * 6}")
    for name in names:
        theirs, ours = side_by_side(LAYOUTS[name], path, megabytes, python, runs)
        figures = (theirs[0], ours[0], theirs[0] / ours[0], theirs[1], ours[1], theirs[1] / ours[1])
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


def small_objects(objects: int) -> None:
    from airflow_agentrft.local.service import LocalService

    with LocalService() as service:
        for number in range(objects):
            service.put(f"s3://raw/chats/{number}.jsonl", [pair(470)(number)])
        service.before("GetObject", lambda _: time.sleep(DOWNLOAD_SECONDS))
        start = time.monotonic()
        assert prepare("s3://raw/chats/", s3=service.client("s3")) == objects
        seconds = time.monotonic() - start
    print(f"\n{objects:,} objects: {seconds:.1f} s. Their delays add up to {objects * DOWNLOAD_SECONDS:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="build/datasets/bin/python", help="a Python that has `datasets`")
    parser.add_argument(
        "--only", nargs="*", choices=LAYOUTS, help="only the speed, in one run, of these rows or else of all"
    )
    parser.add_argument("--table", action="store_const", const=USUAL, dest="only", help="--only, with the usual rows")
    parser.add_argument("--quick", action="store_true", help="use a tenth of the data")
    parser.add_argument("--megabytes", type=int, help="the size of the files that are timed")
    given = parser.parse_args()
    scale, runs = 1 if given.quick else 10, 2 if given.only is None else 1
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder, "rows.jsonl"), given.megabytes or 10 * scale, given.python, given.only or [*LAYOUTS], runs)
        if given.only is not None:
            return
        work = "from benchmarks.prepare import prepare; prepare(sys.argv[1])"
        memory(Path(folder, "rows.jsonl"), [10 * scale, 100 * scale], work)
    small_objects(200 * scale)


if __name__ == "__main__":
    main()
