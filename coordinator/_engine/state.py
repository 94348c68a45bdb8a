"""Users' JSON values in the store: an election's, which are fenced, and shared ones."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from coordinator._engine.records import Doc, TicketGone
from coordinator._engine.term import TermState
from coordinator._errors import ConfigError, Conflict, CoordinatorError
from coordinator._model import to_json
from coordinator.backend import Ticket

if TYPE_CHECKING:
    from coordinator._engine.engine import Engine

MAX_KEY_BYTES = 256


@dataclass(frozen=True, slots=True)
class StateCore:
    """Methods that are not coroutines run on the caller's thread, and cost the loop nothing."""

    engine: "Engine"
    folder: str
    term: TermState | None = None
    check_timeout: Callable[[], None] | None = None

    @property
    def _ticket(self) -> Ticket | None:
        return self.term.ticket if self.term else None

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

    async def get(self, path: str) -> Any:
        return (await self.engine.store.within(self.engine.records.get(path))).body.get("value")

    async def put(self, path: str, value: Any) -> None:
        await self._write(self._edit(path, lambda body: {**body, "value": value}))

    async def delete(self, path: str) -> None:
        await self._write(self._edit(path, lambda body: None))

    async def read_for_update(self, path: str) -> Doc:
        return await self.engine.store.within(self.engine.records.get(path))

    async def swap(self, doc: Doc, value: Any) -> bool:
        landed: bool = await self._write(self._swap(doc, value))
        return landed

    async def _edit(self, path: str, change: Callable[[Any], Any]) -> None:
        await self.engine.records.edit(path, change, self._ticket)

    async def _swap(self, doc: Doc, value: Any) -> bool:
        records, ticket = self.engine.records, self._ticket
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

    async def _write(self, write: Any) -> Any:
        try:
            return await self.engine.store.within(self._checked(write))
        except TicketGone:
            assert self.term
            raise await self._refusal(self.term) from None
        finally:
            write.close()

    async def _checked(self, write: Any) -> Any:
        if self.check_timeout:
            self.check_timeout()
        if self.term and not self.term.active:
            raise TicketGone
        return await write

    async def _refusal(self, term: TermState) -> Exception:
        """`StaleToken` if a successor is known, as from any fence; otherwise `NotLeader`."""
        store = self.engine.store
        term.end("ticket removed")
        queue = []
        with suppress(CoordinatorError):
            queue = await store.attempt(store.backend.queue(term.stamp.election), 1.0)
        if queue and queue[0].token > term.ticket.token:
            return term.refused("the election's state")
        return term.over()
