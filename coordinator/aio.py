"""The interface for asyncio: the same names, awaited where they block.

The engine has its own thread, so a busy event loop cannot cost the node its lease. Async tasks and
callbacks run on the loop that started the coordinator.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Self

from coordinator._api.aio_handles import Run, State, StateView, Term
from coordinator._api.coordinators import BaseCoordinator
from coordinator._api.elections import BaseElection, BaseObserver
from coordinator._model import Duration, Leader, check_election
from coordinator._runtime.signals import stopping_on_signals
from coordinator._runtime.threads import Closed, ThreadRuntime

__all__ = ["Coordinator", "Election", "Observer", "Run", "State", "Term"]


class Observer(BaseObserver):
    """A view of an election that never stands in it."""

    async def leader(self) -> Leader | None:
        """Ask the store who holds the head of the queue. Raises `Unavailable` after one TTL."""
        return await self._client.runtime.arun(self._engine.leader(self._name))

    @property
    def state(self) -> StateView:
        """The election's state, read-only. A leader writes it through `term.state`."""
        return StateView(self._state_core())


class Election(BaseElection, Observer):
    """This node's candidacy in one election."""

    @property
    def term(self) -> Term | None:
        """The current term, if this node leads."""
        term = self._active_term()
        return Term(self._client, term) if term else None

    async def wait(self, timeout: Duration | None = None) -> Term:
        """Wait until this node leads, or raise `TimeoutError`."""
        return Term(self._client, await self._client.runtime.arun(self._wait(timeout)))

    async def resign(self) -> None:
        """If this node leads: drain, end the term, and rejoin at the back."""
        with suppress(Closed):
            await self._client.runtime.arun(self._resign())

    async def leave(self) -> None:
        """Drain if this node leads, and stand no more."""
        with suppress(Closed):
            await self._client.runtime.arun(self._leave())


class Coordinator(BaseCoordinator[Election]):
    """One node's connection to a store, with one lease for all of its elections."""

    _election_type = Election

    @property
    def state(self) -> State:
        """JSON values shared by the whole namespace. Any node may write them: there is no fence."""
        return State(self._state_core())

    def observe(self, name: str) -> Observer:
        return Observer(self, check_election(name))

    def start(self) -> Awaitable[None]:
        """Begin standing, in the background. It does not wait, so awaiting it is optional."""
        loop = asyncio.get_running_loop()
        if isinstance(self._runtime, ThreadRuntime) and not self._started:
            self._runtime.user_loop, self._runtime.on_user_loop_closed = loop, self._abandon
        self._start()
        started = loop.create_future()
        started.set_result(None)
        return started

    async def stop(self) -> None:
        """Drain, resign from every election and release the lease. It cannot be started again."""
        if self._must_wait_to_stop():
            with suppress(Closed):
                await self._runtime.arun(self._stop())
            self._runtime.close()

    async def run(self) -> None:
        """Start, and stop on SIGTERM or Ctrl-C. A second signal cuts the drain short."""
        with stopping_on_signals(self._on_signal, asyncio.get_running_loop()):
            async with self:
                with suppress(Closed):
                    await self._runtime.arun(self._engine.finished())

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
