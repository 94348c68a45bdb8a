"""What the commands that look and steer share: their options, and a connection to the store."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from coordinator._address import Address
from coordinator._cli import options

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

T = TypeVar("T")

LIMIT = 6.0
"""Seconds for the store to answer. With start-up, a command gives up on it within ten."""


def common(command: Any) -> Any:
    """Pass `url`, `ttl` and `as_json`. Put it nearest the function."""
    return options.url(options.ttl()(options.as_json(options.logs("warning")(command))))


# These commands never stand, but a script may give every command the same options.
unused_node = click.option("--node", hidden=True, expose_value=False)


def operate(
    url: str, ttl: float, work: "Callable[[Engine], Awaitable[T]]", *, create: bool = False
) -> T:
    """Run `work` with an engine that stands in no election. Ctrl-C cancels it, and waits."""
    from coordinator import Coordinator

    address: Any = Address.parse(url, create=create)
    engine = Coordinator(address, ttl=ttl)._engine

    async def connected() -> T:
        try:
            return await work(engine)
        finally:
            await engine.stop()

    return asyncio.run(connected())
