"""Every snippet in the README and the docs runs, and every link leads somewhere."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import typer
from airflow.sdk import DAG

from airflow_agentrft.cli import build_app
from tests.docs.pages import PAGES, README, ROOT, SNIPPETS, blocks, included_files, prose


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


def run_python(page, monkeypatch):
    """The page's blocks, in order, as one module. Returns the DAGs that they open."""
    module, dags, enter = ModuleType("snippets"), [], DAG.__enter__
    monkeypatch.setitem(sys.modules, "snippets", module)
    with DAG("page"), monkeypatch.context() as patch:
        patch.setattr(DAG, "__enter__", lambda dag: (dags.append(dag), enter(dag))[1])
        for code in blocks(page, "python"):
            exec(compile(code, page, "exec"), vars(module))
    return dags


@pages_with("python")
def test_python_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = blocks(page, "python")
    if not any("def test_" in block for block in code):
        for dag in run_python(page, monkeypatch):
            dag.validate()
        return
    Path("conftest.py").write_text('pytest_plugins = ["airflow_agentrft.testing"]')
    for block in [*blocks(README, "python"), *code]:  # The tutorial tests the README's DAG file.
        named = re.match(r"# (\S+\.py)\n", block)
        file = Path(named[1] if named else "test_page.py")
        file.parent.mkdir(exist_ok=True)
        if "pytest_plugins" not in block:
            with file.open("a") as text:
                print(block, file=text)
    cache = f"cache_dir={ROOT / '.pytest_cache'}"  # It keeps a migrated database between runs.

    run = subprocess.run([sys.executable, "-m", "pytest", "-q", "-o", cache], capture_output=True, text=True)

    assert f"{''.join(code).count('def test_')} passed" in run.stdout, run.stdout


@pages_with("json")
def test_json_snippets_parse(page):
    assert all(json.loads(block) for block in blocks(page, "json"))


def parse_command(arguments):
    """Raises on an unknown command or option, or a missing argument, and runs nothing."""
    command = typer.main.get_command(build_app())
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if not {"--help", "--version"} & set(arguments):
        command.make_context("agentrft", arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")

    assert {*re.findall(r"^make ([\w-]+)", script, re.M), *re.findall(r"`make ([\w-]+)", prose(page))} <= targets
    for line in re.findall(r"(?:^|[ (])agentrft ([a-z][^|>;&)\n]*)", script, re.M):
        parse_command(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path


def test_each_snippet_file_is_shown_on_a_page_and_run_by_a_test():
    shown = {file for page in PAGES for file in included_files(page)}
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))

    assert [file.name for file in SNIPPETS.glob("*.py") if file not in shown or f'"{file.name}"' not in tests] == []
