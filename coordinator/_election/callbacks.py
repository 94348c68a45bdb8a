"""An election's `on_elected` and `on_deposed`, called one at a time and in order."""

import asyncio
from collections.abc import Callable
from logging import ERROR
from typing import Any, TypeAlias

from coordinator._election.candidate import Candidate
from coordinator._election.term import TermState
from coordinator._election.work import Wait
from coordinator._errors import NotLeader
from coordinator._model import describe

Callback: TypeAlias = Callable[[TermState], Any]

MAX_PENDING = 1000
"""Calls that wait behind a callback that never returns. The oldest are dropped."""


class Callbacks:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._elected: list[Callback] = []
        self._deposed: list[Callback] = []
        self._term: TermState | None = None
        self._pending: list[tuple[str, Callback, TermState]] = []
        self._calling: asyncio.Task[None] | None = None

    def on_elected(self, callback: Callback) -> None:
        self._elected.append(callback)
        if self._term and self._term.active:
            self._call("on_elected", [callback], self._term)

    def on_deposed(self, callback: Callback) -> None:
        self._deposed.append(callback)

    def begin(self, term: TermState) -> None:
        self._term = term
        self._call("on_elected", self._elected, term)

    def drain(self, term: TermState) -> None:
        pass

    def end(self, term: TermState) -> Wait:
        self._term = None
        self._call("on_deposed", self._deposed, term)
        # While the lease holds, the successor can be made to wait until our clean-up is done.
        return self._finish() if self._calling and term.hold.alive() else None

    async def _finish(self) -> None:
        if self._calling:
            await asyncio.shield(self._calling)

    def _call(self, kind: str, callbacks: list[Callback], term: TermState) -> None:
        self._pending += [(kind, callback, term) for callback in callbacks]
        del self._pending[:-MAX_PENDING]
        if self._pending and not self._calling:
            self._calling = self._candidate.shared.client.background.spawn(self._call_all())

    async def _call_all(self) -> None:
        candidate, client = self._candidate, self._candidate.shared.client
        while self._pending:
            kind, callback, term = self._pending.pop(0)
            try:
                await client.runtime.call(callback, term)
            except Exception as error:
                if isinstance(error, NotLeader) and not term.active:
                    continue
                about = {"election": candidate.name, "callback": kind, "error": describe(error)}
                client.events.emit(ERROR, "callback failed", exc_info=error, **about)
                if term is candidate.term:
                    candidate.fail("on_elected failed", error)
        self._calling = None
