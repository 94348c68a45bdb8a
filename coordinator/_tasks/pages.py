"""A task's older entries, in a ring of pages beside its ledger."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

from coordinator._store import keys
from coordinator._store.records import Records
from coordinator._tasks.ledger import Entry, Ledger
from coordinator.backend import Ticket

PAGE_SIZE = 16
PAGES = 64


async def turn_page(
    records: Records, election: str, task: str, ledger: Ledger, ticket: Ticket | None
) -> Ledger:
    """Copy the oldest entries to a page if they fill one, and return the ledger without them.

    A page counts only once the ledger says so, so a crash in between loses and doubles nothing.
    """
    if len(ledger["recent"]) <= PAGE_SIZE:
        return ledger
    number = ledger["pages"]
    page = {"number": number, "entries": ledger["recent"][:PAGE_SIZE]}

    def replace(old: Any) -> Any:
        return old if old.get("number", -1) > number else page

    await records.edit(_page_key(election, task, number), replace, ticket)
    return {**ledger, "recent": ledger["recent"][PAGE_SIZE:], "pages": number + 1}


class Pager:
    """Reads the pages of one task, newest first."""

    def __init__(self, records: Records, election: str, task: str, ledger: Ledger) -> None:
        self.task = task
        self._records, self._election = records, election
        self._numbers = _page_numbers(ledger)
        self._newest_unread = math.inf
        self._passed(ledger["recent"])

    @property
    def unread(self) -> int:
        return len(self._numbers) * PAGE_SIZE

    def may_hold(self, moment: int) -> bool:
        """Whether a slot at or after `moment` may be among the unread entries."""
        return bool(self._numbers) and self._newest_unread >= moment

    async def read(self) -> list[Entry]:
        number, self._numbers = self._numbers[-1], self._numbers[:-1]
        page = (await self._records.get(_page_key(self._election, self.task, number))).body
        # A later page may have taken its place in the ring.
        entries: list[Entry] = page["entries"] if page.get("number") == number else []
        self._passed(entries)
        return entries

    def _passed(self, entries: list[Entry]) -> None:
        # Entries are in the order in which they were closed, which is not always that of their
        # slots. But whatever was closed before a run ended was due by then.
        ends = (entry["ended"] for entry in entries if "ended" in entry)
        self._newest_unread = next(ends, self._newest_unread)


def _page_numbers(ledger: Ledger) -> range:
    """Of the pages that are retained, oldest first."""
    return range(max(0, ledger["pages"] - PAGES), ledger["pages"])


async def edit_pages(
    records: Records,
    election: str,
    task: str,
    ledger: Ledger,
    change: Callable[[list[Entry]], list[Entry]],
) -> None:
    """Change the entries of each page that the ledger counts. `change` must be idempotent."""

    def edit(page: Any) -> Any:
        if not page or page["number"] >= ledger["pages"]:
            return page or None
        entries = change(page["entries"])
        return page if entries == page["entries"] else {**page, "entries": entries}

    page_keys = (_page_key(election, task, number) for number in _page_numbers(ledger))
    await asyncio.gather(*(records.edit(key, edit) for key in page_keys))


def _page_key(election: str, task: str, number: int) -> str:
    return f"{keys.pages(election, task)}/{number % PAGES}"


async def closed_entries(records: Records, election: str, task: str, ledger: Ledger) -> list[Entry]:
    """All that is retained, oldest first."""
    docs = await records.read(keys.pages(election, task)) if ledger["pages"] else []
    pages = sorted((doc.body for doc in docs), key=lambda page: page["number"])
    counted = (page["entries"] for page in pages if page["number"] < ledger["pages"])
    return [entry for entries in counted for entry in entries] + ledger["recent"]
