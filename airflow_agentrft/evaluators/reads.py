"""Finds which entries of a dict, or attributes of an object, a function reads, so that the others can stay behind."""

import dis
import inspect
from collections import namedtuple
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

_CALLS = ("PRECALL", "CALL")
_ABSENT = object()
#: These descriptors only hold a value: a slot, and a named tuple's field.
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("_Pair", "first"))["first"]))


class Lookup(NamedTuple):
    key: Any
    is_attribute: bool = False


#: How code reads a variable: two lookups for `SETTINGS["a"].b`, and none if it uses the value in any other way.
ReadPath = tuple[Lookup, ...]


def lookups(following: Sequence[dis.Instruction]) -> Iterator[Lookup]:
    """The lookups by a constant that these instructions make on the value that was loaded just before them."""
    while len(following) > 1:
        first, second = following[:2]
        is_item = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
        if first.opname == "LOAD_CONST" and is_item:
            yield Lookup(first.argval)
            following = following[2:]
        elif first.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return
        elif first.argval == "get" and second.opname == "LOAD_CONST" and (rest := _after_get(following[2:])):
            yield Lookup(second.argval)
            following = rest
        else:
            yield Lookup(first.argval, is_attribute=True)
            following = following[1:]


def _after_get(following: Sequence[dis.Instruction]) -> Sequence[dis.Instruction]:
    """What follows `.get("key")` or `.get("key", default)`. Nothing if the constant may be only a part of the key."""
    if not following:
        return ()
    first = following[0]
    is_empty_container = first.opname in ("BUILD_MAP", "BUILD_LIST") and not first.arg
    has_default = is_empty_container or first.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL")
    call = following[has_default:]
    if not call or call[0].opname not in _CALLS or call[0].arg != 1 + has_default:
        return ()
    return call[1 + (call[0].opname == "PRECALL") :]


def part_read(value: Any, paths: Collection[ReadPath], stays_whole: Callable[[Any], bool]) -> Any:
    """A stand-in that answers these reads as `value` does, and holds nothing else. `value` if there can be none."""
    if not paths or () in paths or stays_whole(value):
        return value
    firsts = {path[0] for path in paths}

    def part(held: Any, lookup: Lookup) -> Any:
        return part_read(held, [path[1:] for path in paths if path[0] == lookup], stays_whole)

    if type(value) is dict and not any(each.is_attribute for each in firsts):
        return {key: part(held, Lookup(key)) for key, held in value.items() if Lookup(key) in firsts}
    if all(each.is_attribute and _is_plain_attribute(value, each.key) for each in firsts):
        return SimpleNamespace(**{each.key: part(getattr(value, each.key), each) for each in sorted(firsts)})
    return value


def _is_plain_attribute(value: Any, name: str) -> bool:
    """A method or a property may read the rest of the object."""
    if isinstance(value, ModuleType | FunctionType) or isinstance(type(value).__getattribute__, FunctionType):
        return False
    held = inspect.getattr_static(value, name, _ABSENT)
    if isinstance(held, _FIELDS):
        return not name.startswith("__") and hasattr(value, name)
    return held is not _ABSENT and not hasattr(type(held), "__get__")
