"""The bridge's throughput, and what it adds to each turn.

`agentrft bridge serve` runs in a process of its own. This process holds the example sandbox, the local job runtime and
the driver, all on loopback, and a scripted policy that answers after a set delay. Episodes have 2 turns or 20.

The CPU figures are the bridge process's user and system time. CPU a turn is the difference between long and short
episodes, divided by the 18 extra turns, so it leaves out create, evaluate, reporting and release. Delay a turn is the
same difference in elapsed time with one rollout at a time, and so includes both local servers' work: an upper bound.
The ceiling is what a bridge that took no time would reach: rollouts at once / (turns x model delay).
"""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from airflow_agentrft.agents.tasks import Task
from airflow_agentrft.local.rollouts.driver import http_agent, play_rollouts
from airflow_agentrft.local.rollouts.runtime import JobRuntimeServer
from airflow_agentrft.local.sandbox import Boxes, SandboxServer

JOB = "arn:aws:sagemaker:us-west-2:123456789012:job/AgentRFT/benchmark"
SHORT, LONG = 2, 20
MODEL_DELAY = 1.0


class FixedLength(Boxes):
    def __init__(self, task_id, params):
        super().__init__(task_id, params)
        self.MAX_TURNS = params["turns"]


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds = 1 if parser.parse_args().quick else 5

    with SandboxServer({"fixed": FixedLength}) as sandbox, JobRuntimeServer() as runtime:
        made_up = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "AGENTRFT_"))}
        bridge = psutil.Popen(
            [
                sys.executable,
                "-m",
                "airflow_agentrft.cli",
                "bridge",
                "serve",
                "--port=0",
                f"--sandbox-url={sandbox.url}",
            ],
            env=environment | made_up | {"RFT_RUNTIME_ENDPOINT": runtime.url},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        try:
            agent = http_agent(bridge.stdout.readline().split()[-1])

            def each(count, turns, at_once, delay=0.0):
                prompts = [Task("fixed", "train-0", {"turns": turns}).to_prompt()] * count
                started, cpu = time.perf_counter(), sum(bridge.cpu_times()[:2])
                groups = play_rollouts(
                    runtime.api,
                    agent,
                    JOB,
                    prompts,
                    lambda _: time.sleep(delay) or "find key",
                    concurrency=at_once,
                    max_retries=0,
                )
                cost = Cost((time.perf_counter() - started) / count, (sum(bridge.cpu_times()[:2]) - cpu) / count)
                if broken := [one.error for [one] in groups if one.reward is None or len(one.turns) != turns]:
                    raise SystemExit(f"{len(broken)} rollouts went wrong: {broken[0]}")
                return cost

            each(4, SHORT, 4)
            short, long = each(40 * rounds, SHORT, 1), each(20 * rounds, LONG, 1)
            instant = each(192 * rounds, SHORT, 96)
            delayed = each(192 * rounds, SHORT, 96, MODEL_DELAY)
            memory, leaked = bridge.memory_info().rss, len(sandbox.instances)
        finally:
            bridge.terminate()
            bridge.wait()

    extra = LONG - SHORT
    rows = {
        "Bridge CPU a turn": f"{(long.cpu_seconds - short.cpu_seconds) / extra * 1000:.2f} ms",
        "Delay a turn, local servers included": f"{(long.seconds - short.seconds) / extra * 1000:.2f} ms",
        "Bridge CPU a 2-turn rollout, 96 at once": f"{instant.cpu_seconds * 1000:.1f} ms",
        "Rollouts a second, 96 at once, instant model": f"{1 / instant.seconds:.0f}",
        f"Rollouts a second, 96 at once, {MODEL_DELAY:g} s model (ceiling {96 / SHORT / MODEL_DELAY:.0f})": (
            f"{1 / delayed.seconds:.1f}"
        ),
        "Bridge memory afterwards (RSS)": f"{memory / 2**20:.0f} MiB",
        "Instances left in the sandbox": leaked,
    }
    print("| Bridge | Measured |\n|---|--:|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))


if __name__ == "__main__":
    main()
