"""Finds the code of a reward function, and reads from a file's syntax what it imports, reads and changes."""

import ast
import functools
import inspect
import runpy
import symtable
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators.handler import adapted

AIRFLOW_PACKAGES = ("airflow", "airflow_agentrft")
OWN_MODULE = (
    "Move the function, with what it needs, to a module of its own that does not import Airflow. Lambda then imports"
    " that module as it is."
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass(frozen=True)
class Source:
    path: Path
    #: The name under which the file is imported.
    module: str
    name: str
    #: Whether Lambda can import the file and find the function under `name`. If not, the function is captured.
    importable: bool
    #: None for a module that was only named, since this machine may lack its requirements.
    function: Callable[..., Any] | None = None

    @classmethod
    def of(cls, function: Any) -> "Source":
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        if callable(inner) and not inspect.isroutine(inner := inspect.unwrap(inner)):
            inner = inner.__call__
        if not inspect.isfunction(inner := getattr(inner, "__func__", inner)):
            raise InvalidInputError(f"reward_function must be a plain function (row, answer), not {function!r}.")
        try:
            adapted(function)
        except TypeError as error:
            raise InvalidInputError(str(error)) from None
        path = Path(inner.__code__.co_filename).absolute()
        if not path.is_file():
            raise InvalidInputError(
                f"The reward function {inner.__name__} has no source file. Define it with `def` in a Python file."
            )
        name = next((name for name, value in inner.__globals__.items() if value is function), None)
        importable = name is not None and not imports_airflow(parse(path))
        return cls(path, inner.__globals__.get("__name__", ""), name or inner.__name__, importable, function)

    @classmethod
    def named(cls, target: str) -> "Source":
        """From `module:function` or `file.py:function`. Only a DAG file is run."""
        place, _, name = target.rpartition(":")
        if not place or not name.isidentifier():
            raise InvalidInputError(f"Name the reward as module:function or file.py:function, not {target!r}.")
        path = Path(place) if place.endswith(".py") else _module_file(place)
        if path is None or not path.is_file():
            raise InvalidInputError(f"There is no {place} in {Path.cwd()} or on Python's path.")
        _check_defined(path, name)
        if imports_airflow(parse(path)):
            return cls.of(_run_dag_file(path.absolute(), name))
        return cls(path.absolute(), path.stem if place.endswith(".py") else place, name, importable=True)


def parse(path: Path) -> ast.Module:
    try:
        code = path.read_bytes()
        compile(code, path, "exec", dont_inherit=True)  # Parsing alone misses some errors, such as a repeated argument.
        return ast.parse(code, str(path))
    except SyntaxError as error:
        raise InvalidInputError(f"{path} is not valid Python: {error}") from error


def imported_modules(node: ast.AST) -> list[str]:
    """The modules that one statement imports. A relative one starts with a dot."""
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def certain_imports(node: ast.AST) -> Iterator[str]:
    """Leaves out optional ones: those in a `try`, and those for a type checker or for running the file."""
    yield from imported_modules(node)
    if not isinstance(node, ast.Try) and not _is_guard(node):
        for child in ast.iter_child_nodes(node):
            yield from certain_imports(child)


def imports_airflow(tree: ast.AST) -> bool:
    modules = (module for node in ast.walk(tree) for module in imported_modules(node))
    return any(module.partition(".")[0] in AIRFLOW_PACKAGES for module in modules)


def words_read(tree: ast.AST) -> set[str]:
    """The variables, attributes and modules that the code reads, and its strings but for a dict's keys."""
    keys = {key for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys}
    words: set[str] = set()
    for node in ast.walk(tree):
        words.update(part for module in imported_modules(node) for part in module.split("."))
        if isinstance(node, ast.alias):
            words.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            words.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in keys:
            words.add(node.value)
    return words


def named_constants(tree: ast.AST) -> Iterator[tuple[Any, Any]]:
    """Each constant that is assigned, passed by keyword or put in a dict, with that name."""
    for node in ast.walk(tree):
        pairs: list[tuple[Any, Any]] = []
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = [(ast.unparse(target).rpartition(".")[2], node.value) for target in targets]
        elif isinstance(node, ast.keyword):
            pairs = [(node.arg, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
        yield from ((name, value.value) for name, value in pairs if isinstance(value, ast.Constant))


def changes_to_modules(tree: ast.Module, copied: Collection[str]) -> Iterator[tuple[str, ast.stmt | ast.expr]]:
    """The statements that change another module while the file is imported, each with that module's top-level name.

    Such are `rewards.MARK = 0.9`, `decimal.getcontext().prec = 3` and `@rules.register`. A change to a variable in
    `copied` is not one.
    """
    origin: dict[str, str] = {}
    for node in _run_with_calls(tree, copied):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = alias.name if isinstance(node, ast.Import) else node.module or ""
                origin[alias.asname or alias.name.partition(".")[0]] = module.partition(".")[0]
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in copied:
            # The reward does not name it, so it can matter only if the decorator puts it somewhere.
            decorators = ((origin.get(_root_name(each)), each) for each in node.decorator_list)
            yield from ((name, each) for name, each in decorators if name and name not in sys.stdlib_module_names)
        changed: list[ast.expr] = []
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changed = [node.value]
        elif isinstance(node, ast.Assign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not isinstance(target, ast.Name):
                    changed.append(target)
                elif target.id not in copied and (root := _root_name(node.value)) in origin:
                    origin[target.id] = origin[root]
        yield from ((origin[name], node) for name in map(_root_name, changed) if name in origin)


def _run_with_calls(tree: ast.Module, copied: Collection[str]) -> Iterator[ast.stmt]:
    """The statements at the top, and in the file's functions that those call, such as the one under `@dag`."""
    scopes: list[ast.AST] = [tree]
    functions: dict[str, ast.FunctionDef] = {}
    called: set[str] = set()
    while scopes:
        for node in _run_in(scopes.pop()):
            if isinstance(node, ast.Call):
                called.add(_root_name(node))
            # Calling a function under `@task` only adds a task.
            if isinstance(node, ast.FunctionDef) and "task" not in map(_root_name, node.decorator_list):
                functions[node.name] = node
            yield from [node] if isinstance(node, ast.stmt) else ()
        scopes += [functions.pop(name) for name in sorted(called.difference(copied) & functions.keys())]


def _run_in(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not _is_guard(child):
            yield child
            yield from () if isinstance(child, _SCOPES) else _run_in(child)


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(word in ast.unparse(node.test) for word in ("TYPE_CHECKING", "__name__"))


def _root_name(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _check_defined(path: Path, name: str) -> None:
    tree = parse(path)
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = symtable.symtable(ast.unparse(tree), str(path), "exec").get_identifiers()
    if name not in names and not any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
        raise InvalidInputError(f"{path} has no {name} at its top level. It defines {', '.join(functions) or 'none'}.")


def _run_dag_file(path: Path, name: str) -> Any:
    """As Airflow would, with the file's folder on the path. Its prints would spoil a command's JSON."""
    sys.path.append(str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(str(path))[name]
    except Exception as error:
        raise InvalidInputError(f"{path} cannot be imported: {error!r}") from error
    finally:
        sys.path.remove(str(path.parent))


def _module_file(module: str) -> Path | None:
    places = (Path(folder, *module.split(".")) for folder in (str(Path.cwd()), *sys.path))
    files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
    return next((file for file in files if file.is_file()), None)
