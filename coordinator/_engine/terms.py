"""The log of an election's terms, for `history`. Nothing is ever decided from it."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from coordinator._engine import keys
from coordinator._engine.term import TermState
from coordinator._errors import CoordinatorError

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

MAX_TERMS = 100
MAX_WRITING = 200
DELAY, MAX_DELAYS = 0.025, 200
"""Writes wait a little, and longer in a rush, so as not to slow the changes that they record."""


class TermLog:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._unwritten: dict[str, dict[str, dict[str, Any]]] = {}
        self._writer: asyncio.Task[None] | None = None

    def note(self, term: TermState) -> None:
        """Call as a term begins, and again as it ends."""
        engine, stamp = self._engine, term.stamp
        if stamp.election.endswith(keys.MEMBERS):
            return
        now = engine.wall_ms()
        if term.ended is None:
            term.began = now
        entry = {"id": stamp.term, "node": engine.node, "token": stamp.token, "began": term.began}
        if term.ended is not None:
            # After a pause, the term ended at its deadline, and not when we woke to see it.
            overdue = max(0.0, engine.runtime.now() - term.hold.deadline)
            entry.update(ended=max(term.began, now - int(overdue * 1000)), reason=term.ended)
        self._unwritten.setdefault(stamp.election, {})[stamp.term] = entry
        self._writer = self._writer or engine.background.spawn(self._write_all())

    async def flush(self) -> None:
        if self._writer:
            await asyncio.shield(self._writer)

    async def _write_all(self) -> None:
        for _ in range(MAX_DELAYS):
            await asyncio.sleep(DELAY)
            if not self._engine.election_steps.backlog:
                break
        while self._unwritten:
            names = [name for name, _ in zip(self._unwritten, range(MAX_WRITING), strict=False)]
            await asyncio.gather(*(self._write(n, self._unwritten.pop(n)) for n in names))
        self._writer = None

    async def _write(self, election: str, entries: dict[str, dict[str, Any]]) -> None:
        def merge(log: Any) -> Any:
            terms = {entry["id"]: entry for entry in log.get("terms", [])}
            for term, entry in entries.items():
                terms[term] = {**terms.get(term, {}), **entry}
            ordered = sorted(terms.values(), key=lambda entry: entry["token"])
            return {**log, "terms": ordered[-MAX_TERMS:]}

        # Unguarded, so that an ex-leader can still say why its term ended.
        with suppress(CoordinatorError):
            await self._engine.records.edit(keys.terms(election), merge)
