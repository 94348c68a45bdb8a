"""Print, as JSON, what a program or a script can rely on in the release that Python imports.

Its arguments are the modules to look at. With none, it looks at every public module.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import runpy
import sys
from importlib.metadata import distribution

import click

PACKAGES = ("coordinator", "coordinator_backends")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__", "__call__")


def public_modules(name):
    yield name
    for child in pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(f"{name}.{child.name}")


def literal(value):
    return repr(value) if isinstance(value, bool | int | float | str | tuple) else None


def function(value, *, bound=False):
    signature = inspect.signature(value)
    returns = str(signature.return_annotation)
    return {
        "kind": "function",
        "awaited": inspect.iscoroutinefunction(value)
        or returns.removeprefix("collections.abc.").startswith(("Awaitable", "Coroutine")),
        "parameters": [
            {
                "name": each.name,
                "kind": each.kind.name,
                "required": each.default is each.empty and not each.kind.name.startswith("VAR"),
                "default": literal(each.default),
            }
            for each in list(signature.parameters.values())[bound:]
        ],
    }


def member(cls, name):
    value = getattr(cls, name, None)
    if isinstance(value, property):
        returns = str(inspect.signature(value.fget).return_annotation)
        return {"kind": "function" if "Callable" in returns else "attribute"}
    if inspect.isfunction(value) or inspect.ismethod(value):
        static = isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
        return function(value, bound=not static)
    return {"kind": "attribute"}


def members(cls):
    """A conformance suite's own tests may come and go: nobody calls them by name."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(n for n in names if n in PROTOCOLS or not n.startswith(("_", "test_")))


def made_by_users(cls):
    """A constructor that takes a private type is called only by the library."""
    if not inspect.isfunction(cls.__init__) or getattr(cls, "_is_protocol", False):
        return False
    required = [p for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    return dataclasses.is_dataclass(cls) or not any(private(p.annotation) for p in required)


def private(annotation):
    if isinstance(annotation, str):  # A forward reference, which only our own types need.
        return True
    kind = getattr(annotation, "__origin__", annotation)
    ours = getattr(kind, "__module__", "").partition(".")[0] in PACKAGES
    return ours and not any(kind is value for value in EXPORTED.values())


def library():
    found = {}
    for path, value in EXPORTED.items():
        if inspect.isclass(value):
            found[path] = {
                "kind": "class",
                "bases": [
                    p for p, base in EXPORTED.items() if any(base is b for b in value.__mro__)
                ]
                + [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"],
                "abstract": sorted(getattr(value, "__abstractmethods__", ())),
            }
            found |= {f"{path}.{name}": member(value, name) for name in members(value)}
            constructor = function(value.__init__, bound=True)
            found[f"{path}()"] = {**constructor, "private": not made_by_users(value)}
        elif inspect.isfunction(value):
            found[path] = function(value)
        else:
            found[path] = {"kind": "attribute", "value": literal(value)}
    return found


def commands():
    """Run `coordinator --help`, and ask click for the command that is printing it."""
    contexts = []

    class Output(io.StringIO):
        def write(self, text):
            contexts.append(click.get_current_context(silent=True))
            return super().write(text)

    sys.argv = ["coordinator", "--help"]
    with contextlib.redirect_stdout(Output()), contextlib.suppress(SystemExit):
        runpy.run_module("coordinator", run_name="__main__")
    root = next(filter(None, contexts)).to_info_dict()["command"]
    return {name: each["params"] for name, each in {"": root, **root["commands"]}.items()}


MODULES = sys.argv[1:] or [name for package in PACKAGES for name in public_modules(package)]
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in getattr(module, "__all__", ())
}

if __name__ == "__main__":
    installed = distribution("fenced-coordinator")
    report = {
        "files": [sys.modules[package].__file__ for package in PACKAGES],
        "modules": MODULES,
        "library": library(),
        "commands": commands(),
        "entry points": [f"{each.group} {each.name}" for each in installed.entry_points],
        "extras": installed.metadata.get_all("Provides-Extra"),
    }
    print(json.dumps(report, default=lambda value: None))
