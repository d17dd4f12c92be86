"""Writes the report of `make test-aws`, which a user can send to us. It names nothing of their account."""

import os
import re
from importlib.metadata import version
from pathlib import Path

_IDENTIFYING = {
    r"(?<!\d)\d{12}(?!\d)": "ACCOUNT",
    r"\bA[KSR][IO]A[A-Z0-9]{16,}": "KEY",
    r"\b(assumed-role|role|user|federated-user|key|mlflow-app|runtime)/[\w+=,.@/-]+": r"\1/NAME",
    r"s3://[\w.-]+": "s3://BUCKET",
}


def anonymous(text, names):
    for pattern, stand_in in _IDENTIFYING.items():
        text = re.sub(pattern, stand_in, text)
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(re.escape(name), "NAME", text, flags=re.IGNORECASE)
    return text


def pytest_terminal_summary(terminalreporter, config):
    # The fixture `account` sets `live_region` and `live_names` once the user has agreed.
    if not hasattr(config, "live_names"):
        return
    stats = terminalreporter.stats
    results = [each for outcome in ("passed", "failed", "error", "skipped") for each in stats.get(outcome, ())]
    packages = ", ".join(f"{name} {version(name)}" for name in ("airflow-agentrft", "apache-airflow", "botocore"))
    lines = ["# make test-aws", "", f"{packages}. Region: {config.live_region}.", ""]
    for each in sorted(results, key=lambda each: each.start):
        lines.append(f"- {each.outcome}: {each.nodeid.partition('::')[2]} ({each.duration:.0f} s)")
        if not each.passed:
            why = each.longrepr[2] if each.skipped else getattr(each.longrepr, "reprcrash", each.longrepr)
            said = anonymous(str(getattr(why, "message", why)), config.live_names)
            lines += [f"  > {line}" for line in said.splitlines()]
    report = Path(os.environ.get("AGENTRFT_REPORT", "build/aws-report.md"))
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text("\n".join(lines) + "\n")
    terminalreporter.write_line(f"The report is in {report}. It has no account id. Read it, and please send it to us.")
