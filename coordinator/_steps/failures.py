"""A step's exception as JSON, so that a later pass, in another process, can raise it again."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

MAX_TEXT = 16_384
MAX_VALUE = 1024
"""Of each argument and attribute, in an error that is too long to keep whole."""
MAX_DEPTH = 4


@dataclass(frozen=True, slots=True)
class Failure:
    step: str
    times: int
    """How often the step had failed in its pass when a step last committed."""
    error: str
    """The latest of those errors, from `encode`."""
    retried: bool = False
    """Its pass has since asked for another attempt, in which the step runs again."""


def encode(error: BaseException) -> str:
    if not isinstance(error, Exception):
        error = TimeoutError()  # What a caller that goes on has seen of a cancelled step.
    with suppress(Exception):
        for room in (MAX_TEXT, MAX_VALUE):
            if len(text := json.dumps(_pack(error, MAX_DEPTH, room))) <= MAX_TEXT:
                return text
    return json.dumps({"classes": _classes(error), "args": [], "attributes": {}})


def decode(text: str) -> Exception:
    error = _unpack(json.loads(text))
    assert isinstance(error, Exception)
    error.add_note("An earlier pass of this run met this error, so the step was not called again.")
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _classes(error: Exception) -> list[str]:
    return [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]


def _pack(value: object, depth: int, room: int) -> Any:
    inner = partial(_pack, depth=depth - 1, room=room)
    if isinstance(value, Exception) and depth:
        return {
            "classes": _classes(value),
            "args": [inner(each) or {"value": str(each)[:room]} for each in value.args],
            "attributes": {name: inner(each) for name, each in vars(value).items()},
        }
    if isinstance(value, list | tuple) and depth:
        packed: Any = {"items": [inner(each) for each in value]}
    else:
        packed = {"value": value}
    with suppress(TypeError, ValueError):
        if len(json.dumps(packed)) <= room:
            return packed
    return None


def _unpack(packed: Any) -> object:
    if packed is None or "value" in packed:
        return packed and packed["value"]
    if "items" in packed:
        return [_unpack(each) for each in packed["items"]]
    args = tuple(map(_unpack, packed["args"]))
    # Only among the classes that are loaded: a row in a database never makes us import anything.
    loaded = {_name(kind): kind for kind in _subclasses(Exception)}
    for kind in filter(None, map(loaded.get, packed["classes"])):
        # Not by calling the class, whose arguments need not be those that it keeps in `args`.
        with suppress(Exception):
            error = kind.__new__(kind, *args)
            error.args = args
            vars(error).update({k: _unpack(v) for k, v in packed["attributes"].items()})
            return error
    return Exception(*args)


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
