"""The attributes and globals that a piece of code names."""

import dis
import functools
import itertools
import types
from typing import NamedTuple

# Code that has one of these may use any attribute.
_REFLECTION = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter"})
# How the names of the instructions that put a string together begin.
_BUILDS_TEXT = ("FORMAT", "BUILD_STRING", "BINARY")


class CodeNames(NamedTuple):
    """What a function of the user's refers to."""

    globals: frozenset[str]
    # The attributes and globals whose values it reads, and does not only set.
    loaded: frozenset[str]
    # Whether it may use an attribute that it does not spell out.
    is_reflective: bool
    # The modules that it imports as it runs, without the dots of a relative import.
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def named_in(code: types.CodeType) -> frozenset[str]:
    """Every attribute and global in the code, and each string that could be used as a name."""
    return frozenset(code.co_names).union(_words(code), *map(named_in, _inner_code(code)))


@functools.lru_cache(maxsize=4096)
def names_of(code: types.CodeType) -> CodeNames:
    """Sorts the code's names by how its instructions use them.

    `self.labels` is not the script's global `labels`, though `co_names` holds both alike.
    """
    instructions = list(dis.get_instructions(code))
    own_globals = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    if "globals" in own_globals:
        own_globals.update(_words(code))
    imports = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    loads = (each for each in instructions if each.opname.startswith("LOAD_"))
    loaded = {each.argval for each in loads if isinstance(each.argval, str)}
    is_reflective = bool(_REFLECTION.intersection(code.co_names)) or _builds_a_name(instructions)
    for inner in map(names_of, _inner_code(code)):
        own_globals |= inner.globals
        loaded |= inner.loaded
        imports |= inner.imports
        is_reflective = is_reflective or inner.is_reflective
    return CodeNames(frozenset(own_globals), frozenset(loaded), is_reflective, frozenset(imports))


def _builds_a_name(instructions: list[dis.Instruction]) -> bool:
    """Whether the code calls `getattr` or `setattr` with anything but a constant name."""
    for index, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("getattr", "setattr"):
            rest = instructions[index + 1 :]
            call = list(itertools.takewhile(lambda each: "CALL" not in each.opname, rest))
            # The call loads the object, then its attributes, then the name.
            name = next((each for each in call[1:] if each.opname != "LOAD_ATTR"), None)
            if name is None or name.opname != "LOAD_CONST":
                return True
            if any(each.opname.startswith(_BUILDS_TEXT) for each in call):
                return True
    return False


def _words(code: types.CodeType) -> list[str]:
    """The code's string constants that are identifiers."""
    parts = (each if type(each) is tuple else [each] for each in code.co_consts)
    constants = itertools.chain.from_iterable(parts)
    return [each for each in constants if isinstance(each, str) and each.isidentifier()]


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [part for part in code.co_consts if isinstance(part, types.CodeType)]
