"""Chooses the files of `source_folder` that go into a reward's zip."""

import ast
import logging
import sys
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators import secrets
from airflow_agentrft.evaluators.source import AIRFLOW_PACKAGES, imported_modules, named_constants, words_read

log = logging.getLogger(__name__)

MAX_UNZIPPED_BYTES = 250 * 2**20


def import_root(folder: Path, modules: list[str]) -> Path:
    """What stands for the top of the zip. It is above `folder` if the code imports that folder by its name."""
    if not folder.is_dir():
        raise InvalidInputError(f"source_folder {folder} is not a folder on this machine.")
    for parts in (tuple(module.split(".")) for module in modules):
        if (folder / parts[0]).is_dir() or (folder / f"{parts[0]}.py").is_file():
            continue
        for depth in range(len(parts), 0, -1):
            if folder.parts[-depth:] == parts[:depth]:
                return folder.parents[depth - 1]
    return folder.parent if (folder / "__init__.py").is_file() else folder


def read_folder(folder: Path, root: Path) -> dict[str, bytes]:
    """By their paths in the zip. Hidden files, files of secrets and DAG files stay out."""
    paths = []
    for path in sorted(folder.rglob("*")):
        if any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(folder).parts):
            continue
        if not path.resolve().is_relative_to(folder.resolve()):
            raise InvalidInputError(f"{path} links to a place outside source_folder. Copy it in, or remove the link.")
        if path.is_file() and secrets.is_secret_file(path):
            log.warning("%s is not packed, since files of that name hold secrets.", path)
        elif path.is_file():
            paths.append(path)
    sizes = {path: path.stat().st_size for path in paths}
    if (total := sum(sizes.values())) > MAX_UNZIPPED_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InvalidInputError(
            f"source_folder holds {total / 2**20:,.0f} MiB, and Lambda takes {MAX_UNZIPPED_BYTES // 2**20} unzipped."
            f" The largest file is {largest}, with {sizes[largest] / 2**20:,.0f} MiB. Move out what the reward does"
            " not need."
        )
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    if hidden := sorted(name for name in files if name.removesuffix(".py") in sys.stdlib_module_names and "." in name):
        raise InvalidInputError(f"{hidden[0]} in source_folder would hide Python's own module of that name. Rename it.")
    return {name: content for name, content in files.items() if not _needs_airflow(_tree(name, content))}


def words_reached(files: Mapping[str, bytes], start: Collection[str]) -> set[str]:
    """`start`, and all that is read by the modules that it names, and by those that they name in turn."""
    words, waiting = set(start), {name: PurePosixPath(name) for name in files if name.endswith(".py")}
    while found := [name for name, path in waiting.items() if _module_name(path) in words]:
        for name in found:
            words |= words_read(_tree(name, files[name]))
            del waiting[name]
    return words


def refuse_secrets(files: Mapping[str, bytes], read: Collection[str]) -> None:
    for name, content in files.items():
        if name.endswith(secrets.SETTINGS_SUFFIXES):
            found = secrets.in_settings(content.decode(errors="replace"))
        else:
            found = secrets.among(named_constants(_tree(name, content)))
        secrets.refuse_unread(found, read, f"The packed file {name}")


def _module_name(path: PurePosixPath) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def _needs_airflow(tree: ast.Module) -> bool:
    return any(module.partition(".")[0] in AIRFLOW_PACKAGES for node in tree.body for module in imported_modules(node))


def _tree(name: str, content: bytes) -> ast.Module:
    """Empty for anything but valid Python."""
    try:
        return ast.parse(content if name.endswith(".py") else "")
    except (SyntaxError, ValueError):
        return ast.parse("")
