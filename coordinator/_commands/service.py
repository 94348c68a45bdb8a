"""`run`: a command that lasts for as long as each term."""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from logging import INFO
from typing import Protocol

from coordinator._commands import environment
from coordinator._commands.foreground import STOPPING, Foreground, relay_signals
from coordinator._election.candidate import Candidate
from coordinator._election.term import TermState
from coordinator._errors import Unavailable
from coordinator._runtime.background import Background
from coordinator._watchdog import Command
from coordinator.aio import Coordinator, Election


async def keep_running(co: Coordinator, election: Election, argv: Sequence[str]) -> int:
    """Until the command exits by itself or we are told to stop. Returns its status."""
    engine, candidate, client = co._engine, election._candidate, co._client
    foreground = Foreground(client.events, co._watchdog, engine.drain, argv)
    service = _Service(candidate, foreground, client.background, engine)
    candidate.add_work(service)
    engine.keeper.before_first.append(partial(co._watchdog.start, commands=True))
    relay_signals(client.runtime, service.hear)
    client.events.emit(INFO, "standing", election=election.name, store=client.store.where)
    async with co:
        await client.runtime.arun(engine.finished())
    return service.status


class _Stoppable(Protocol):
    stopping: asyncio.Task[None] | None

    def begin_stop(self) -> object: ...


@dataclass(eq=False)
class _Service:
    """It is a `TermWork`, so the ticket stays in place until the command's whole group is gone."""

    _candidate: Candidate
    _foreground: Foreground
    _background: Background
    _node: _Stoppable
    status: int = 0

    def hear(self, number: int) -> None:
        self._foreground.pass_on(number)
        if number in STOPPING:
            self._node.begin_stop()

    def begin(self, term: TermState) -> None:
        command = self._foreground.start(term.hold, environment.of_term(term.stamp))
        self._background.spawn(self._watch(term, command))

    async def drain(self, term: TermState) -> None:
        if command := self._foreground.command:
            if not self._node.stopping:  # Or else it has had the signal that stopped us.
                command.stop(signal.SIGTERM, self._foreground.drain, "handing over")
            await command.wait()

    async def end(self, term: TermState) -> None:
        # No grace is left to give: the drain is used up, or a successor may be starting.
        if command := self._foreground.command:
            command.kill(term.ended or "lease lapsed")
            await command.wait()

    async def _watch(self, term: TermState, command: Command) -> None:
        result = await self._foreground.wait(command)
        if result.cause is None or self._node.stopping:
            self.status = result.status or 0
            self._node.begin_stop()
        elif term.active and not self._candidate.exit:
            # The watchdog acts ahead of the deadline, so the term can outlive its command.
            reason = f"command ended: {result.cause}"
            self._candidate.fail(reason, Unavailable(reason))
