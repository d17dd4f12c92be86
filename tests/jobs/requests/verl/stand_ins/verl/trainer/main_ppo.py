"""Trains nothing, and leaves files where verl's trainer would. STAND_IN says how the run goes."""

import json
import os
import sys
import time
from pathlib import Path

plan = json.loads(os.environ["STAND_IN"])
record = {
    "overrides": sys.argv[1:],
    "ray_address": os.environ.get("RAY_ADDRESS"),
    "ray": Path(plan["ray_log"]).read_text(),
}
checkpoints = [Path(root) / "checkpoints" for root in plan["roots"]]
for step in range(1, plan["steps"] + 1):
    for rank, folder in enumerate(checkpoints):
        actor = folder / f"global_step_{step}/actor"
        actor.mkdir(parents=True)
        (actor / f"model_world_size_{len(checkpoints)}_rank_{rank}.pt").write_text(
            f"step {step} rank {rank}\n" * 99_999
        )
        (actor / f"optim_world_size_{len(checkpoints)}_rank_{rank}.pt").write_text("not needed for a model")
    # Ray may put rank 0 and the driver on any instance.
    (actor / "huggingface").mkdir()
    (actor / "huggingface/config.json").write_text("{}")
    (checkpoints[-1] / "latest_checkpointed_iteration.txt").write_text(str(step))
(checkpoints[0] / f"global_step_{plan['steps'] + 1}/actor").mkdir(parents=True)  # One that was cut short.

Path(plan["record"] + ".part").write_text(json.dumps(record))
Path(plan["record"] + ".part").rename(plan["record"])
if plan["then"] == "hang":
    time.sleep(60)
sys.exit(3 if plan["then"] == "crash" else 0)
