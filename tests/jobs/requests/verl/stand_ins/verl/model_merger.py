"""Takes the real merger's arguments, and writes down what it was given to merge."""

import argparse
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("operation", choices=["merge"])
parser.add_argument("--backend", required=True, choices=["fsdp", "megatron"])
parser.add_argument("--local_dir", type=Path, required=True)
parser.add_argument("--target_dir", type=Path, required=True)
parser.add_argument("--trust-remote-code", action="store_true")
given = parser.parse_args()

files = {str(path.relative_to(given.local_dir)): path for path in given.local_dir.rglob("*") if path.is_file()}
lines = {name: path.read_text().splitlines() for name, path in files.items()}
merged = {name: [*set(content), len(content)] for name, content in lines.items()}
options = [given.backend, given.trust_remote_code]
(given.target_dir / "config.json").write_text(json.dumps({"files": merged, "options": options}))
sys.exit(json.loads(os.environ["STAND_IN"])["then"] == "fail to merge")
