"""PostgreSQL and Redis on loopback, for the life of a `with` block."""

import os
import pwd
import secrets
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow_agentrft.local.airflow.processes import HOST, ProcessGroup, StackError, free_port

_ENV = {"PATH": os.defpath, "LC_ALL": "C"}
_DEBIAN = Path("/usr/lib/postgresql")


def _postgres_programs() -> Path:
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    if debian := sorted(_DEBIAN.glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])):
        return debian[-1].parent
    raise StackError(f"PostgreSQL's initdb is neither on PATH nor in {_DEBIAN}. Install `postgresql`.")


@contextmanager
def postgres() -> Iterator[str]:
    """Yield the SQLAlchemy URL of an empty database."""
    programs, port, password = _postgres_programs(), free_port(), secrets.token_hex(16)
    with ProcessGroup("agentrft-postgres-") as group:
        (group.directory / "password").write_text(password)
        account: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (group.directory, group.directory / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = ["--username=airflow", "--auth=md5", "--pwfile=password", "--encoding=UTF8", "--no-sync"]
        group.start("initdb", [programs / "initdb", "data", *options], _ENV, **account)
        group.finish("initdb")
        options = ["-D", "data", "-h", HOST, "-p", str(port), "-k", "", "-F", "-N", "200"]
        group.start("postgres", [programs / "postgres", *options], _ENV, stop_signal=signal.SIGQUIT, **account)
        group.wait_for(lambda: "ready to accept connections" in group.log("postgres"), "PostgreSQL", every=0.1)
        yield f"postgresql+psycopg2://airflow:{password}@{HOST}:{port}/postgres"


@contextmanager
def redis() -> Iterator[str]:
    """Yield the URL of an empty Redis."""
    program, port, password = shutil.which("redis-server"), free_port(), secrets.token_hex(16)
    if not program:
        raise StackError("Celery needs `redis-server` on PATH. Install `redis-server`.")
    with ProcessGroup("agentrft-redis-") as group:
        (group.directory / "redis.conf").write_text(f'bind {HOST}\nport {port}\nrequirepass {password}\nsave ""\n')
        group.start("redis", [program, "redis.conf"], _ENV)
        group.wait_for(lambda: "Ready to accept connections" in group.log("redis"), "Redis", every=0.1)
        yield f"redis://:{password}@{HOST}:{port}/0"
