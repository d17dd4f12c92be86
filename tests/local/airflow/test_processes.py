import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.airflow import reaper
from airflow_agentrft.local.airflow.client import AirflowClient
from airflow_agentrft.local.airflow.processes import ProcessGroup, StackError
from airflow_agentrft.local.airflow.settings import isolated_environment
from airflow_agentrft.local.airflow.stack import AirflowStack
from tests.chaos import servers

# A child that ignores SIGTERM, with an orphan in its session and a child in another session.
OWNER = """
import json, os, time
from airflow_agentrft.local.airflow.processes import ProcessGroup

CHILD = '''
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("sleep 600 &", shell=True)
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready", flush=True)
time.sleep(600)
'''
with ProcessGroup() as group:
    group.start("child", [os.sys.executable, "-c", CHILD], os.environ)
    group.wait_for(lambda: "ready" in group.log("child"), "the child", every=0.02)
    print(json.dumps([str(group.directory), [each.pid for each in group.members("child")]]), flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_nothing_outlives_the_owner(ending):
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{OWNER}"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True) as owner:
        directory, pids = json.loads(owner.stdout.readline())
        family = [psutil.Process(pid) for pid in pids]
        os.killpg(owner.pid, ending)

    @retry(stop=stop_after_delay(60), wait=wait_fixed(0.05), reraise=True)
    def all_gone():
        assert not any(map(reaper.is_alive, family))
        assert not Path(directory).exists()

    assert len(family) == 3
    all_gone()


def test_a_process_that_took_over_an_id_is_left_alone():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as later:
        reaper.end(later.pid, started=psutil.Process(later.pid).create_time() - 60)
        survived = later.poll() is None
        later.kill()
    assert survived


def test_a_death_ends_the_wait_and_shows_the_log():
    with ProcessGroup() as group:
        group.start("server", ["sh", "-c", "echo port taken; exit 3"], os.environ)
        with pytest.raises(StackError, match="server exited with code 3:\nport taken"):
            group.wait_for(lambda: False, "never", every=0.02)


def test_the_users_accounts_are_out_of_reach(monkeypatch):
    names = ["AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID", "AIRFLOW_HOME", "AIRFLOW_CONN_AWS_DEFAULT"]
    for name in [*names, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "MLFLOW_TRACKING_URI", "https_proxy"]:
        monkeypatch.setenv(name, "the-users-own")
    env = isolated_environment()
    assert "the-users-own" not in env.values()
    assert env["AWS_SHARED_CREDENTIALS_FILE"] == env["AWS_CONFIG_FILE"] == os.devnull


def test_a_stack_without_dags_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="no DAGs at"), AirflowStack(tmp_path / "absent"):
        pass


@pytest.mark.parametrize(("server", "package"), [(servers.postgres, "postgresql"), (servers.redis, "redis-server")])
def test_a_missing_server_names_its_package(server, package, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(servers, "_DEBIAN", tmp_path)
    with pytest.raises(StackError, match=f"Install `{package}`"), server():
        pass


def test_the_client_retries_server_errors_only():
    statuses = [201, 500, 503, 200, 404, 200]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"access_token": "t"}')

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = AirflowClient(f"http://127.0.0.1:{server.server_port}", "admin", "password")
        assert client.get("dags") == {"access_token": "t"}
        with pytest.raises(StackError, match="GET /api/v2/dags/absent with 404"):
            client.get("dags/absent")
        client.close()
        server.shutdown()
    assert statuses == [200]
