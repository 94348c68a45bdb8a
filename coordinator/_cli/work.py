"""`coordinator work`: serve a queue with a handler from the user's own code."""

import asyncio
import os
import sys
from contextlib import ExitStack
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any

import click

from coordinator._cli import options
from coordinator._errors import ConfigError
from coordinator._model import describe
from coordinator.queue import AsyncSqlQueue, QueueAdmin, SqlQueue


@click.command(
    epilog="""\b
Examples:
  coordinator work shop.jobs:remind --concurrency 8
  coordinator work shop.jobs:remind --queue shop.queues:reminders --listen 0.0.0.0:9464
"""
)
@click.argument("handler", metavar="MODULE:ATTRIBUTE")
@click.option(
    "--queue",
    metavar="[MODULE:]ATTRIBUTE",
    help="The SqlQueue or AsyncSqlQueue.  [default: the only one in the handler's module]",
)
@click.option("--concurrency", default=1, show_default=True, help="Messages handled at a time.")
@click.option(
    "--timeout",
    type=options.Duration(),
    default="1h",
    show_default=True,
    help="After this a handler loses its message.",
)
@click.option(
    "--backoff",
    type=options.Duration(zero=True),
    default="1s",
    show_default=True,
    help="The pause before the first retry. It doubles with each.",
)
@click.option(
    "--drain",
    type=options.Duration(zero=True),
    default="30s",
    show_default=True,
    help="How long handlers may take to finish after SIGTERM.",
)
@options.listen_for_queues
@options.logs()
def work(handler: str, queue: str | None, listen: str | None, **settings: Any) -> None:
    """Give a queue's messages to the function MODULE:ATTRIBUTE, until SIGTERM or Ctrl-C.

    The module is looked for in the current folder, and then on PYTHONPATH. With
    DJANGO_SETTINGS_MODULE set, Django is set up first.
    """
    sys.path.insert(0, os.getcwd())
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        _set_up_django()
    module, function = _load(handler)
    if isinstance(function, SqlQueue | AsyncSqlQueue):
        raise ConfigError(
            f"{handler!r} is the queue: name the function that handles its messages, as in "
            f"`coordinator work {module.__name__}:handle`"
        )
    chosen = _choose_queue(module, queue)
    with ExitStack() as stack:
        if listen is not None:
            from coordinator.metrics import serve_queues

            stack.enter_context(serve_queues(QueueAdmin(chosen), listen, name=chosen.name))
        if isinstance(chosen, AsyncSqlQueue):
            asyncio.run(chosen.serve(function, **settings))
        else:
            chosen.serve(function, **settings)


def _set_up_django() -> None:
    try:
        import_module("django").setup()
    except Exception as error:
        raise ConfigError(
            f"cannot set up Django ({describe(error)}): check DJANGO_SETTINGS_MODULE, or unset it"
        ) from error


def _load(target: str) -> tuple[ModuleType, Any]:
    name, _, attribute = target.strip().partition(":")
    if not (name and attribute) or name.endswith(".py") or "/" in name:
        raise ConfigError(f"bad name {target!r:.200}: write MODULE:ATTRIBUTE, as shop.jobs:remind")
    try:
        module = import_module(name)
    except Exception as error:
        raise ConfigError(
            f"cannot import {name!r} ({describe(error)}): check that `python -c 'import {name}'` "
            "works in this folder"
        ) from error
    try:
        return module, reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigError(f"module {name!r} has no {attribute!r}: check its spelling") from None


def _choose_queue(module: ModuleType, named: str | None) -> SqlQueue | AsyncSqlQueue:
    if named is not None:
        _, queue = _load(named if ":" in named else f"{module.__name__}:{named}")
        if not isinstance(queue, SqlQueue | AsyncSqlQueue):
            raise ConfigError(f"{named!r} is not a queue: name a SqlQueue or an AsyncSqlQueue")
        return queue
    # By `type`, since `isinstance` would make a framework's lazy objects load themselves.
    found = {
        queue: name
        for name, queue in vars(module).items()
        if issubclass(type(queue), SqlQueue | AsyncSqlQueue)
    }
    if len(found) != 1:
        has = f"several queues ({', '.join(found.values())})" if found else "no queue"
        raise ConfigError(f"module {module.__name__!r} has {has}: name one with --queue")
    only: SqlQueue | AsyncSqlQueue = next(iter(found))
    return only
