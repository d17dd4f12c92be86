"""Packs a reward function for Lambda: its module or its captured code, the named folder, and its requirements."""

import ast
import hashlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators import handler
from airflow_agentrft.evaluators.capture import capture
from airflow_agentrft.evaluators.folder import import_root, read_folder, refuse_secrets, words_reached
from airflow_agentrft.evaluators.handler import ReplyForm
from airflow_agentrft.evaluators.requirements import Requirements
from airflow_agentrft.evaluators.secrets import refuse_known
from airflow_agentrft.evaluators.source import (
    OWN_MODULE,
    Source,
    certain_imports,
    changes_to_modules,
    imported_modules,
    parse,
    words_read,
)
from airflow_agentrft.rendered import digest

HANDLER = "agentrft_entry.lambda_handler"
#: The worker's own Python, so that the function behaves in Lambda as it does in the user's tests.
RUNTIME = f"python{sys.version_info.major}.{sys.version_info.minor}"
#: What Lambda's Python runtimes hold beside the standard library.
RUNTIME_MODULES = ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3")
MAX_ZIP_BYTES = 50 * 2**20

_RENAMED = "agentrft_reward"
_PICKLE = "agentrft_reward.pickle"
_ENTRY = """import agentrft_handler
{load}


def lambda_handler(event, context):
    return agentrft_handler.handle(function, event, {form!r})
"""
#: DAG files call these for their effect on the process, as in `sys.path.insert(...)`, and no score depends on that.
_PROCESS_MODULES = ("os", "sys", "logging", "warnings", "pathlib")
#: A relative path with a suffix. Modules are checked by their imports.
_FILE_NAME = re.compile(r"(?!/|\.\./)[\w./ -]{0,200}\.(?!py$)\w{1,10}")
#: Lambda sets these itself.
_LAMBDA_VARIABLES = ("AWS_", "LAMBDA_", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "TZ", "_")


@dataclass(frozen=True)
class Package:
    files: Mapping[str, bytes]
    requirements: Requirements | None
    form: ReplyForm
    #: Changes with anything that could change a score. It covers the requirements as written, and needs no download.
    digest: str
    #: What was packed, for the log.
    listing: list[str]
    #: The environment variables that the code reads, and that are set here but not in Lambda.
    missing_variables: list[str]

    def as_zip(self) -> bytes:
        files = {**(self.requirements.install() if self.requirements else {}), **self.files}
        if len(content := zipped(files)) > MAX_ZIP_BYTES:
            raise InvalidInputError(
                f"The reward's zip is {len(content) / 2**20:.0f} MiB, and Lambda takes {MAX_ZIP_BYTES // 2**20} in one"
                " upload. Trim source_folder and requirements, or deploy the function yourself and set lambda_arn."
            )
        return content


def pack(
    source: Source,
    folder: Path | None = None,
    requirements: Requirements | None = None,
    *,
    form: ReplyForm = "http",
    dag_file: Path | None = None,
    masked: Collection[str] = (),
) -> Package:
    """`masked` holds the secrets that Airflow knows."""
    tree = parse(source.path)
    imports = [module for node in ast.walk(tree) for module in imported_modules(node)]
    root = import_root(folder, [source.module, *imports]) if folder else None
    files = read_folder(folder, root) if folder and root else {}
    own_modules = {name.split("/")[0].split(".")[0] for name in files}
    dag_files = {dag_file} if dag_file and dag_file.is_file() else set()
    # A library's module, such as TRL's or open-r1's, imports far more than one reward needs.
    from_library = folder is None and _needs_its_library(source, tree, requirements)
    if source.function is None or (source.importable and not from_library):
        module, path = _place(source, root)
        files[path], captured = source.path.read_bytes(), None
        needed = {name.partition(".")[0] or name for name in certain_imports(tree)}
        used, words = needed | {source.module.partition(".")[0]}, words_read(tree)
        load = f"from {module} import {source.name} as function"
    else:
        dag_files |= {source.path}
        captured = capture(source.function, dag_files | (_library_files(source) if from_library else set()))
        needed = used = captured.uses.modules - {"cloudpickle"}
        words = captured.uses.words | used | {part for name in imports for part in name.split(".") if part != "airflow"}
        load = f"function = agentrft_handler.unpickled({_PICKLE!r})"
    if requirements is None:
        _check_imports(source, {name for name in needed - own_modules if not (folder and name.startswith("."))})
    for file in dag_files:
        _check_modules_unchanged(file, used, {source.name, *words} if captured else ())
    refuse_secrets(files, words := words_reached(files, words))
    refuse_known(files | ({"A value that the reward function uses": captured.pickled} if captured else {}), masked)
    texts = words | captured.uses.texts if captured else words
    _check_files(source, texts, files)
    listing = list(files)
    if captured:
        listing.append(f"{source.name} and the values that it uses, from {source.path.name}")
        library = Path(cloudpickle.__file__).parent
        files |= {f"cloudpickle/{file.name}": file.read_bytes() for file in library.glob("*.py")}
    files["agentrft_handler.py"] = Path(handler.__file__).read_bytes()
    files["agentrft_entry.py"] = _ENTRY.format(load=load, form=form).encode()
    # A checkout on Windows holds the same code with other line ends.
    files = {name: data.replace(b"\r\n", b"\n") if name.endswith(".py") else data for name, data in files.items()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    if captured:
        files[_PICKLE], hashes[_PICKLE] = captured.pickled, captured.digest
    content = digest([hashes, requirements and requirements.digest, RUNTIME])
    return Package(files, requirements, form, content, listing, _missing_variables(texts))


def _needs_its_library(source: Source, tree: ast.Module, requirements: Requirements | None) -> bool:
    """Whether the function's module is part of a package, and Lambda could not import it on its own."""
    if not getattr(sys.modules.get(source.module), "__package__", None):
        return False
    needed = {name.partition(".")[0] for name in certain_imports(tree)}  # A relative import gives "".
    return "" in needed or (requirements is None and bool(needed - {*sys.stdlib_module_names, *RUNTIME_MODULES}))


def _library_files(source: Source) -> set[Path]:
    top = source.module.partition(".")[0]
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top)
    return {Path(file) for module in modules if (file := vars(module).get("__file__"))}


def _place(source: Source, root: Path | None) -> tuple[str, str]:
    """The module's name in Lambda, and its path in the zip."""
    inside = root is not None and source.path.is_relative_to(root)
    path = source.path.relative_to(root) if root and inside else Path(source.path.name)
    parts = [part for part in path.with_suffix("").parts if part != "__init__"]
    # A file such as rewards/math.py, packed alone, would clash with the standard library's module.
    if parts and all(map(str.isidentifier, parts)) and parts[0] not in (*sys.stdlib_module_names, *RUNTIME_MODULES):
        return ".".join(parts), path.as_posix()
    return _RENAMED, f"{_RENAMED}.py"


def _check_imports(source: Source, modules: set[str]) -> None:
    """Reads the imports from the source, since the sample rows may not reach every branch."""
    if missing := sorted(modules - {*sys.stdlib_module_names, *RUNTIME_MODULES}):
        advice = "Name the folder of your own modules in source_folder, and packages to install in requirements."
        if "verl" in missing:
            advice = (
                "verl needs PyTorch, which does not fit there. Pass one of its scorers, such as gsm8k.compute_score,"
                " and not a function that imports them when it is called, such as default_compute_score."
            )
        raise InvalidInputError(
            f"The reward function {source.name} in {source.path.name} imports {', '.join(missing)}, which Lambda would"
            f" lack. {advice}"
        )


def _check_modules_unchanged(dag_file: Path, used: Collection[str], copied: Collection[str]) -> None:
    """Lambda imports a module afresh, without what the DAG file did to it."""
    for module, statement in changes_to_modules(parse(dag_file), copied):
        if module in used and module not in _PROCESS_MODULES:
            raise InvalidInputError(
                f"The reward function uses {module}, which line {statement.lineno} of {dag_file.name} may change:"
                f" `{ast.unparse(statement).partition('=')[0].strip()}`. Lambda does not run that line, and could give"
                f" other scores. {OWN_MODULE} Put the line there too."
            )


def _check_files(source: Source, texts: Collection[str], packed: Collection[str]) -> None:
    """Reads the file names from the source, since the sample rows may not reach the code that opens them."""
    for name in sorted(os.path.normpath(text) for text in texts if _FILE_NAME.fullmatch(text)):
        if (source.path.parent / name).is_file() and not any(f"/{each}".endswith(f"/{name}") for each in packed):
            raise InvalidInputError(
                f"The reward function names the file {name}, which is beside {source.path.name} and which Lambda would"
                " lack under that path. Set source_folder to the folder of both, or read the file into a constant at"
                " the top of the DAG file. Hidden files and files of secrets are never packed."
            )


def _missing_variables(texts: set[str]) -> list[str]:
    """A name may be spelled out, be built from a prefix as in `f"WEIGHT_{kind}"`, or stand in `expandvars("$MARK")`."""
    if not texts & {"environ", "getenv", "expandvars"}:
        return []
    spelled = texts | {name for text in texts for name in re.findall(r"\$\{?(\w+)", text)}
    prefixes = tuple(text for text in texts if re.fullmatch(r"[A-Z][A-Z0-9_]*_", text))
    named = (name for name in os.environ if name in spelled or name.startswith(prefixes))
    return sorted(name for name in named if not name.startswith(_LAMBDA_VARIABLES))


def zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16  # Lambda's user does not own the files, so all may read and run them.
            archive.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
