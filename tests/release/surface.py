"""Describes the names that the user docs and the examples show, as `name: word word ...` lines.

An argument is `name!` if required and `name=default` if not, after its position if it has one. An `import` line lists
the names that users take from a module. Run this file to rewrite surface.txt.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from textwrap import dedent

import typer

import airflow_agentrft
from airflow_agentrft import Job, SFTOperator, errors, testing
from airflow_agentrft.cli import build_app
from airflow_agentrft.cli.mistakes import ExitCode
from airflow_agentrft.testing import dag_runner

RECORD = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
PACKAGE = "airflow_agentrft"
PAGES = [ROOT / "README.md", *(page for page in (ROOT / "docs").rglob("*.md") if page.parent.name != "contributing")]
SNIPPETS = [path.read_text() for path in (ROOT / "docs/snippets").glob("*.py")]


def api_text(page):
    """What autodoc adds to a page: each object's docstring, and the names of the members that it shows."""
    for path, options in re.findall(r"^\.\. auto\w+:: ([\w.]+).*((?:\n +:.*)*)", page, re.M):
        value = pkgutil.resolve_name(path)
        yield re.sub(r":ivar (\w+):", r"`\1`", value.__doc__ or "")
        for names in re.findall(r":members: (.+)", options):
            yield from (f"`{name}`" for name in names.split(", "))
        if inspect.ismodule(value):
            yield from (name for name, each in vars(value).items() if getattr(each, "__module__", None) == path)


TEXTS = [page.read_text() for page in PAGES]
DOCS = "\n".join([*TEXTS, *SNIPPETS, *(text for page in TEXTS for text in api_text(page))])
EXAMPLES = [*(path.read_text() for path in (ROOT / "dags").glob("*.py")), *SNIPPETS]
WORDS = set(re.findall(r"\w+", "\n".join([DOCS, *EXAMPLES])))
#: Users get these and do not construct them.
RESULTS = {"Call", "DagResult", "Fault", "Job", "JobContext", "LocalJob", "TaskResult"}


def shown(names):
    return [name for name in names if name in WORDS]


def arguments(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            yield f"*{each.name}"
        elif each.kind is not each.VAR_KEYWORD:
            default = "!" if each.default is each.empty else f"={each.default!r}".replace(" ", "")
            yield f"{'' if each.kind is each.KEYWORD_ONLY else f'{position}:'}{each.name}{default}"


def ours(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith(f"{PACKAGE}.")]


def described(name, kind):
    if inspect.isfunction(kind):
        yield name, list(arguments(kind))
    elif not inspect.isclass(kind):
        yield name, []
    elif issubclass(kind, Exception):
        yield name, [base.__name__ for base in kind.__mro__[1:-2]]
    elif hasattr(kind, "template_fields"):
        accepted = {}
        for base in reversed(ours(kind)):
            if "__init__" in vars(base):
                accepted |= {word.partition("=")[0].rstrip("!"): word for word in arguments(base.__init__)}
        yield name, sorted(accepted.values())
        yield f"{name}.template_fields", sorted(kind.template_fields)
    else:
        yield from described_with_members(name, kind)


def described_with_members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    is_result = kind.__name__ in RESULTS
    yield name, sorted(shown(fields)) if is_result else list(arguments(kind.__init__))
    defining = reversed(ours(kind)) if is_result or kind is testing.LocalService else [kind]
    members = {key: value for base in defining for key, value in vars(base).items()}
    for key, value in sorted(members.items()):
        if key[0] != "_" and key not in fields and re.search(rf"`{key}[`(]|\.{key}\(|def {key}\(", DOCS):
            yield f"{name}.{key}", list(arguments(value)) if inspect.isfunction(value) else []


def commands(path, command):
    flags = [(option, each) for each in command.params for option in (*each.opts, *each.secondary_opts)]
    yield path, [option + "!" * each.required for option, each in flags]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{path} {name}", subcommand)


def imported_by(source):
    """`(module, name)` for each import from below the package's top level, whose own names are pinned apart."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(f"{PACKAGE}."):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.startswith(f"{PACKAGE}."))


def named_in(text):
    """The same for each dotted path in prose or a command. Raises if one leads nowhere."""
    for path in re.findall(rf"\b{PACKAGE}(?:\.\w+)+", text):
        yield (path, None) if inspect.ismodule(pkgutil.resolve_name(path)) else tuple(path.rsplit(".", 1))


def import_paths(described_already):
    snippets = map(dedent, re.findall(r"^ *```python\n(.*?)^ *```$", DOCS, re.M | re.S))
    paths = [*named_in("\n".join([DOCS, *EXAMPLES]))]
    paths += [path for source in (*EXAMPLES, *snippets) for path in imported_by(source)]
    wanted = defaultdict(set)
    for module, name in paths:
        wanted[module] |= {name} - {None}
    for module, names in wanted.items():
        loaded = import_module(module)
        defined = [name for name, each in vars(loaded).items() if getattr(each, "__module__", None) == module]
        names |= set(shown(getattr(loaded, "__all__", [name for name in defined if name[0].isupper()])))
        yield f"import {module}", sorted(names)
        for name in names - described_already:
            yield from described(f"{module}.{name}", getattr(loaded, name))


def current():
    lines = {}
    for module in (airflow_agentrft, testing):
        for name in shown(module.__all__):
            lines |= described(name, getattr(module, name))
    for kind in (testing.LocalJob, dag_runner.DagResult, dag_runner.TaskResult):  # Shown only as return values.
        lines |= described(kind.__name__, kind)
    for name, kind in inspect.getmembers(errors, lambda each: inspect.isclass(each) and bool(ours(each))):
        lines |= described(f"{errors.__name__}.{name}", kind) if name in WORDS else ()
    plugins = [vars(import_module(plugin)) for plugin in testing.pytest_plugins]
    fixtures = [name for names in plugins for name, each in names.items() if "Fixture" in type(each).__name__]
    lines["fixtures"] = sorted(shown(fixtures))
    lines["run_dag"] = list(arguments(dag_runner.DagRunner.__call__))
    lines["links"] = [link.name.replace(" ", "_") for link in SFTOperator.operator_extra_links]
    lines["XCom job"] = list(Job("name", "TrainingJob", "arn", "Completed").summary())
    lines["exit codes"] = [f"{code.name}={code.value}" for code in ExitCode]
    lines |= dict(import_paths(set(lines)))
    return dict(sorted((lines | dict(commands("agentrft", typer.main.get_command(build_app())))).items()))


def recorded():
    pairs = (line.partition(": ") for line in RECORD.read_text().splitlines())
    return {name.removesuffix(":"): words.split() for name, _, words in pairs}


def breaks(before, after):
    found = [f"{name} is gone" for name in before if name not in after]
    for name in sorted(before.keys() & after.keys()):
        found += [f"{name} lost {word}" for word in before[name] if word not in after[name]]
        found += [f"{name} now needs {word}" for word in after[name] if word.endswith("!") and word not in before[name]]
    return found


if __name__ == "__main__":
    if broken := breaks(recorded(), current()):
        print("Where one of these breaks a user's program, give the upgrade step in CHANGELOG.md:", *broken, sep="\n  ")
    RECORD.write_text("".join(f"{name}: {' '.join(words)}".rstrip() + "\n" for name, words in current().items()))
