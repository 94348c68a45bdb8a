"""One database, reached from sync code and from asyncio by the same functions.

All of our SQL is written as blocking code that takes a `Connector`. For asyncio it runs in one of
SQLAlchemy's greenlets, where each blocking call is an `await` on the caller's loop.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import greenlet_spawn

from coordinator._errors import ConfigError
from coordinator._sql import engines
from coordinator._sql.connector import Connector

Args = TypeVarTuple("Args")
T = TypeVar("T")
Source: TypeAlias = str | URL | Engine | AsyncEngine


class Database:
    """A URL serves sync code and asyncio, and a user's engine one of them. No I/O until used."""

    def __init__(self, source: Source, schema: str | None = None) -> None:
        self._schema = schema
        self._given = source if isinstance(source, Engine | AsyncEngine) else None
        self._url = self._given.url if self._given else engines.parse(source)
        self.path = engines.file_of(self._url)
        self.name = engines.shown(self._url)
        self.blocking = not isinstance(source, AsyncEngine)
        self.has_url = self._given is None
        self._connectors: dict[asyncio.AbstractEventLoop | None, Connector] = {}
        self._closers: dict[asyncio.AbstractEventLoop, AsyncIterator[None]] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()
        engine = self._given.sync_engine if isinstance(self._given, AsyncEngine) else self._given
        if engine:
            engines.check(engine)
        # Made now, so that a missing driver is an error where the URL was given.
        self._connectors[None] = self._connector(engine or engines.create(self._url, aio=False))

    @property
    def given(self) -> Connector | None:
        """That of the user's own engine, sync or async, if they gave one."""
        return self._connectors[None] if self._given else None

    def require(self, *, aio: bool) -> None:
        if self._given and aio == self.blocking:
            has, needs = ("a sync", "asyncio") if aio else ("an async", "sync")
            raise ConfigError(
                f"'{self.name}' was given as {has} engine, which {needs} code cannot use: give "
                "its URL, which serves both, or an engine of the other kind"
            )

    def for_sync_code(self) -> "Database":
        """This database, reached by its URL alone if it was given as an async engine."""
        return self if self.blocking else Database(self._url)

    def connector(self) -> Connector:
        self.require(aio=False)
        self._leave_parent()
        return self._connectors[None]

    async def _for_this_loop(self) -> Connector:
        self.require(aio=True)
        self._leave_parent()
        if self._given:
            return self._connectors[None]
        loop = asyncio.get_running_loop()
        if loop not in self._connectors:
            with self._lock:
                for closed in [other for other in self._closers if other.is_closed()]:
                    del self._connectors[closed], self._closers[closed]
                self._connectors[loop] = self._connector(engines.create(self._url, aio=True))
                self._closers[loop] = _close_with_loop(self._connectors[loop])
            await anext(self._closers[loop])
        return self._connectors[loop]

    def run(self, work: Callable[[Connector, *Args], T], *args: *Args) -> T:
        return work(self.connector(), *args)

    async def arun(self, work: Callable[[Connector, *Args], T], *args: *Args) -> T:
        return await greenlet_spawn(work, await self._for_this_loop(), *args)

    def bind(self, work: Callable[..., Any], *, aio: bool | None = None) -> Callable[..., Any]:
        """`work` as a coroutine function, or as a blocking one: by default, if that can be."""
        aio = not self.blocking if aio is None else aio
        self.require(aio=aio)
        return partial(self.arun if aio else self.run, work)

    def close(self) -> None:
        """Close the idle connections of sync code. A user's engine is theirs to dispose of."""
        if not self._given:
            self.connector().engine.dispose()

    def _connector(self, engine: Engine) -> Connector:
        kind = engines.KINDS[self._url.get_backend_name()]
        return kind(engine, self.name, self.path or self, self._schema)

    def _leave_parent(self) -> None:
        """A forked child must neither use nor close the connections that it inherited."""
        if self._pid != os.getpid():
            self._lock = threading.Lock()
            for db in self._connectors.values():
                db.engine.dispose(close=False)
            self._pid = os.getpid()


async def _close_with_loop(db: Connector) -> AsyncIterator[None]:
    """A pool belongs to one loop, and a loop that shuts down closes its suspended generators."""
    try:
        yield
    finally:
        await greenlet_spawn(db.engine.dispose)


def is_async(function: Callable[..., Any], *, lambdas: bool | None = None) -> bool:
    """Whether a user's function is to be awaited.

    A lambda cannot say, so unless `lambdas` does, it is taken to be like the code that is running.
    """
    if not callable(function):
        raise ConfigError(f"expected a function, not {type(function).__name__}: pass it uncalled")
    while isinstance(function, partial):
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>":
        return _in_coroutine() if lambdas is None else lambdas
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _in_coroutine() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
