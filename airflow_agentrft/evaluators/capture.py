"""Takes a reward out of a running DAG file: its code, and the values that it reads as they are now.

cloudpickle follows the references, so it does not matter which statements produced a value. This module makes the
result the same in every process, since it decides the reward's version, and keeps out what the reward does not read.
"""

import builtins
import dis
import functools
import hashlib
import io
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators import secrets
from airflow_agentrft.evaluators.reads import ReadPath, lookups, part_read
from airflow_agentrft.evaluators.source import AIRFLOW_PACKAGES, OWN_MODULE

#: Airflow puts this, and a hash of the file's path, before the name of a DAG file's module.
_DAG_MODULE_PREFIX = "unusual_prefix_"
_CLOSURE_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


@dataclass
class Uses:
    """What a reward's code refers to."""

    #: The top-level modules that Lambda must have.
    modules: set[str] = field(default_factory=set)
    #: The variables and attributes that it reads, and the strings that it holds.
    words: set[str] = field(default_factory=set)
    #: All the strings that are packed, also those in its values.
    texts: set[str] = field(default_factory=set)
    #: By the id of a function's globals or of a closure's cell, and a variable's name.
    paths: dict[tuple[int, str], set[ReadPath]] = field(default_factory=lambda: defaultdict(set))
    #: The dicts that are packed whole, by id.
    dicts: dict[int, dict[Any, Any]] = field(default_factory=dict)
    #: Likewise, the classes and other objects.
    objects: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Captured:
    pickled: bytes
    #: Leaves out line numbers, so that an edit elsewhere in the file makes no new version.
    digest: str
    uses: Uses


def capture(function: Callable[..., Any], files: Collection[Path]) -> Captured:
    """Code from `files` is copied. Code from anywhere else is referred to, and Lambda imports it."""
    uses, names = Uses(), set(map(str, files))

    def dump(*, lines: bool) -> bytes:
        buffer = io.BytesIO()
        _Pickler(buffer, uses, files, lines=lines).dump(function)
        return buffer.getvalue()

    with ExitStack() as stack:
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get("__file__") in names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(_unregister, module)
        try:
            # Repeat until nothing is new: a dict's entry may be a function that reads further entries.
            known = None
            while known != (known := sum(map(len, uses.paths.values()))):
                dump(lines=False)
            captured = Captured(dump(lines=True), hashlib.sha256(dump(lines=False)).hexdigest(), uses)
        except InvalidInputError:
            raise
        except Exception as error:
            raise InvalidInputError(
                f"The reward function uses a value that cannot be copied to Lambda ({error}). Create it inside the"
                f" function. Or: {OWN_MODULE}"
            ) from error
    entries = (entry for each in uses.dicts.values() for entry in each.items())
    secrets.refuse_unread(secrets.among(entries), uses.words, "A dict or an object that the reward function uses")
    return captured


def _unregister(module: ModuleType) -> None:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():  # sys.modules may list it twice.
        cloudpickle.unregister_pickle_by_value(module)


@dataclass
class _Call:
    """Unpickles as the result of this call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, uses: Uses, files: Collection[Path], *, lines: bool) -> None:
        super().__init__(file)
        self._uses, self._lines = uses, lines
        self._folders = sorted({str(file.parent) for file in files}, key=len)
        self._texts: dict[str, str] = {}
        self._sets: dict[int, tuple[object, _Call]] = {}

    def persistent_id(self, value: Any) -> Any:
        """What to pickle in place of `value`, or None. This is the only hook that sees strings, sets and dicts."""
        if type(value) is str:
            # Pickle shares equal strings only if they are one object, which differs from one process to the next.
            self._uses.texts.add(text := self._portable(value))
            return self._texts.setdefault(text, text)
        if type(value) in (set, frozenset):
            return self._sets.setdefault(id(value), (value, _Call(type(value), (sorted(value, key=repr),))))[1]
        if isinstance(value, PurePath):
            return _Call(type(value), (str(value),))
        if isinstance(value, dict):
            self._uses.dicts[id(value)] = value
        elif isinstance(value, tuple) and hasattr(value, "_asdict"):
            fields = value._asdict()
            self._uses.dicts[id(fields)] = fields
        return None

    def reducer_override(self, value: Any) -> Any:
        self._uses.objects[id(value)] = value
        if value is os.environ:
            return getattr, (os, "environ")
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            # Such as `random.choice`, which would otherwise bring the worker's generator and its state.
            owner, name = sys.modules.get(type(value.__self__).__module__, builtins), value.__name__
            if owner is not builtins and getattr(owner, name, None) is value:
                return getattr, (owner, name)
        if isinstance(value, functools._lru_cache_wrapper):
            return functools.lru_cache, (value.__wrapped__,)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and not isinstance(value, _Call):
            self._note_import(value)
        elif isinstance(value, FunctionType):
            self._trim_function(value, reduced[2][1])
        elif isinstance(value, type) and len(reduced) > 2:
            reduced[2][0].pop("__firstlineno__", None)
            # cloudpickle gives each class a random id, which only matters if it is sent back.
            *arguments, _, extra = reduced[1]
            return reduced[0], (*arguments, None, extra), *reduced[2:]
        return reduced

    def _portable(self, text: str) -> str:
        """Paths beside the DAG file become relative, since Lambda runs in the zip's folder."""
        if text.startswith(_DAG_MODULE_PREFIX):
            return re.sub(rf"^{_DAG_MODULE_PREFIX}[0-9a-f]+_", "", text)
        inside = (folder for folder in self._folders if f"{text}/".startswith(f"{folder}/"))
        return f".{text.removeprefix(folder)}" if (folder := next(inside, None)) else text

    def _code(self, code: CodeType) -> Any:
        code = code.replace(co_filename=Path(code.co_filename).name)
        return self.dispatch_table[CodeType](code if self._lines else code.replace(co_firstlineno=1, co_linetable=b""))

    def _note_import(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            module = label = value.__name__
        else:
            named = value if isinstance(value, type | FunctionType | BuiltinMethodType) else type(value)
            module = named.__module__ or "builtins"
            label = f"{named.__name__} of {module}"
        top = module.partition(".")[0]
        if top in AIRFLOW_PACKAGES:
            raise InvalidInputError(f"The reward function uses {label}, and Lambda has no Airflow. {OWN_MODULE}")
        if top in ("boto3", "botocore") and not isinstance(value, ModuleType | type | FunctionType):
            raise TypeError("a boto3 client or session holds the worker's credentials")
        if isinstance(value, ModuleType | type | FunctionType | BuiltinMethodType):
            self._uses.modules.add(top)

    def _trim_function(self, function: FunctionType, state: dict[str, Any]) -> None:
        uses, scope = self._uses, id(function.__globals__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _with_nested(function.__code__):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            guarded = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
            for at, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    uses.paths[scope, step.argval].add(tuple(lookups(steps[at + 1 : at + 33])))
                if step.opname in _CLOSURE_LOADS and step.argval in cells:
                    uses.paths[id(cells[step.argval]), step.argval].add(tuple(lookups(steps[at + 1 : at + 33])))
                if step.opname == "IMPORT_NAME":
                    uses.words.update(step.argval.split("."))
                    if not any(entry.start <= step.offset < entry.end for entry in guarded):
                        is_relative = steps[at - 2].argval != 0
                        module = (function.__globals__.get("__package__") or "") if is_relative else step.argval
                        uses.modules.add(module.partition(".")[0])
                # A dataclass's generated methods read every field, and have no file.
                elif step.opname.startswith(("LOAD_", "IMPORT_")) and not code.co_filename.startswith("<"):
                    uses.words.update([step.argval] if isinstance(step.argval, str) else ())
        state["__annotations__"] = {}
        state["_cloudpickle_submodules"] = sorted(state["_cloudpickle_submodules"], key=lambda one: one.__name__)
        state["__globals__"] = {
            name: part_read(value, uses.paths[scope, name], self._stays_whole)
            for name, value in state["__globals__"].items()
        }
        # `super()` reads the cell `__class__` without an instruction that says so.
        if cells and "__class__" not in cells:
            state["__closure__"] = tuple(self._part_of_cell(cell, name) for name, cell in cells.items())

    def _part_of_cell(self, cell: CellType, name: str) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return cell
        part = part_read(value, self._uses.paths[id(cell), name], self._stays_whole)
        return cell if part is value else CellType(part)

    def _stays_whole(self, value: Any) -> bool:
        """If other code holds the value, or its class, that code may change what the reward reads."""
        if isinstance(value, type) and not self._is_copied(value):
            return True
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        holders = (value, *filter(self._is_copied, classes))
        return any(id(each) in self._uses.dicts or id(each) in self._uses.objects for each in holders)

    def _is_copied(self, cls: type) -> bool:
        return cls.__module__ not in sys.modules or cls.__module__ in cloudpickle.list_registry_pickle_by_value()


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
