"""What the commands that look and steer share: their options, and a connection to the store."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from coordinator._address import Address
from coordinator._cli import options

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

T = TypeVar("T")

LIMIT = 5.0
"""Seconds for the store to answer. With start-up, a command gives up on it within ten."""


def common(command: Any) -> Any:
    """Pass `url`, `ttl` and `as_json`. Put it nearest the function."""
    return options.url(options.ttl()(options.as_json(options.logs("warning")(command))))


# These commands never stand, but a script may give every command the same options.
unused_node = click.option("--node", hidden=True, expose_value=False)


def operate(
    url: str, ttl: float, work: "Callable[[Engine], Awaitable[T]]", *, create: bool = False
) -> T:
    """Run `work` with an engine that stands in no election.

    Ctrl-C, TERM and HUP cancel it and wait, so that it leaves no request behind to fire later.
    """
    from coordinator import Coordinator

    address: Any = Address.parse(url, create=create)
    engine = Coordinator(address, ttl=ttl)._engine
    heard: list[int] = []

    def hear(number: int, task: asyncio.Task[T]) -> None:
        heard.append(number)
        task.cancel()

    async def connected() -> T:
        working = asyncio.ensure_future(work(engine))
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, HUP stays ignored.
                asyncio.get_running_loop().add_signal_handler(number, hear, number, working)
        try:
            return await working
        finally:
            await engine.stop()

    try:
        return asyncio.run(connected())
    except asyncio.CancelledError:
        sys.exit(128 + heard[0])
