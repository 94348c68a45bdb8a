"""The log of an election's terms, for `history`. Nothing is ever decided from it."""

import asyncio
from contextlib import suppress
from operator import itemgetter
from typing import Any

from coordinator._election.term import TermState
from coordinator._errors import CoordinatorError
from coordinator._runtime.background import Pacer
from coordinator._store import keys
from coordinator._store.client import Client

MAX_TERMS = 100
MAX_WRITING = 200
DELAY, MAX_DELAYS = 0.025, 200
"""Writes wait a little, and longer in a rush, so as not to slow the changes that they record."""


def in_order(log: Any) -> list[dict[str, Any]]:
    """Oldest first. Tokens tell that better than clocks do, unless the store has gone back."""
    return sorted(log.get("terms", []), key=itemgetter("began" if log.get("rewound") else "token"))


class TermLog:
    def __init__(self, client: Client, elections: Pacer) -> None:
        self._client, self._elections = client, elections
        self._unwritten: dict[str, dict[str, dict[str, Any]]] = {}
        self._writer: asyncio.Task[None] | None = None

    def note(self, term: TermState, *, draining: bool = False) -> None:
        """Call as a term begins, as it drains, and as it ends."""
        client, stamp = self._client, term.stamp
        if stamp.election.endswith(keys.MEMBERS):
            return
        now = client.wall_ms()
        term.began = term.began or now
        entry = {"id": stamp.term, "node": client.node, "token": stamp.token, "began": term.began}
        if draining:
            entry["draining"] = now
        if term.ended is not None:
            # After a pause, the term ended at its deadline, and not when we woke to see it.
            overdue = max(0.0, client.runtime.now() - term.hold.deadline)
            entry.update(ended=max(term.began, now - int(overdue * 1000)), reason=term.ended)
        self._unwritten.setdefault(stamp.election, {})[stamp.term] = entry
        self._writer = self._writer or client.background.spawn(self._write_all())

    async def flush(self) -> None:
        if self._writer:
            await asyncio.shield(self._writer)

    async def _write_all(self) -> None:
        for _ in range(MAX_DELAYS):
            await asyncio.sleep(DELAY)
            if not self._elections.backlog:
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
            log = {**log, "terms": list(terms.values())}
            if self._client.rewinds.noticed:
                log["rewound"] = True
            return {**log, "terms": in_order(log)[-MAX_TERMS:]}

        # Unguarded, so that an ex-leader can still say why its term ended.
        with suppress(CoordinatorError):
            await self._client.records.edit(keys.terms(election), merge)
