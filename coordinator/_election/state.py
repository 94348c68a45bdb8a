"""Users' JSON values in the store: an election's, which are fenced, and shared ones."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from coordinator._election.term import TermState
from coordinator._errors import ConfigError, Conflict, CoordinatorError
from coordinator._model import to_json
from coordinator._steps.passes import Steps, drops_writes
from coordinator._store.client import Client
from coordinator._store.records import Doc, TicketGone
from coordinator.backend import Ticket

MAX_KEY_BYTES = 256


@dataclass(frozen=True, slots=True)
class StateCore:
    """Methods that are not coroutines run on the caller's thread, and cost the loop nothing."""

    client: Client
    folder: str
    term: TermState | None = None
    check_timeout: Callable[[], None] | None = None
    steps: Steps | None = None

    @property
    def drops_writes(self) -> bool:
        return self.term is not None and drops_writes(self.steps)

    def path(self, key: str) -> str:
        raw = key.encode(errors="surrogatepass") if isinstance(key, str) else b""
        if not 0 < len(raw) <= MAX_KEY_BYTES:
            raise ConfigError(f"bad state key {key!r:.200}: use text of 1 to {MAX_KEY_BYTES} bytes")
        return f"{self.folder}/{quote(raw, safe='').replace('.', '%2E')}"

    @staticmethod
    def freeze(key: str, value: Any) -> Any:
        """A copy of the value, as it will be read back."""
        return json.loads(to_json(value, f"the value for state key {key!r}"))

    @staticmethod
    def conflict(key: str, retries: int) -> Conflict:
        return Conflict(
            f"state key {key!r} was changed by another writer on each of {retries + 1} tries, and "
            "nothing was written: try again, or raise retries="
        )

    async def read(self, path: str) -> Doc:
        return await self.client.store.within(self.client.records.get(path))

    async def put(self, path: str, value: Any) -> None:
        await self._write(self.client.records.edit, path, lambda body: {**body, "value": value})

    async def delete(self, path: str) -> None:
        await self._write(self.client.records.edit, path, lambda body: None)

    async def swap(self, doc: Doc, value: Any) -> bool:
        return bool(await self._write(self._swap, doc, value))

    async def _swap(self, doc: Doc, value: Any, ticket: Ticket | None) -> bool:
        records = self.client.records
        if doc.record is None:
            # "Missing" can recur, so a repeated create might land twice. A version cannot.
            doc = await records.edit(doc.key, lambda body: body, ticket)
            if "value" in doc.body:
                return False
        if await records.swap(doc, {**doc.body, "value": value}, [ticket] if ticket else []):
            return True
        if ticket:
            await records.confirm(ticket)
        return False

    async def _write(self, write: Callable[..., Awaitable[object]], *args: object) -> object:
        """`write` is given one more argument: the ticket that must guard it, if there is one."""
        if self.drops_writes:
            return None
        if self.check_timeout:
            self.check_timeout()
        if self.term is None:
            return await self.client.store.within(write(*args, None))
        if self.term.active:
            with suppress(TicketGone):
                return await self.client.store.within(write(*args, self.term.ticket))
        raise await self._refusal(self.term)

    async def _refusal(self, term: TermState) -> Exception:
        """`StaleToken` if a successor is known, as from any fence; otherwise `NotLeader`."""
        term.end("ticket removed")
        store = self.client.store
        with suppress(CoordinatorError):
            queue = await store.attempt(store.backend.queue(term.stamp.election), 1.0)
            if queue and queue[0].token > term.ticket.token:
                return term.refused("the election's state")
        return term.over()
