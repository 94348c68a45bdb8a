"""A task's older entries, in a ring of pages beside its ledger."""

from typing import Any

from coordinator._decisions.ledger import Entry, Ledger
from coordinator._engine import keys
from coordinator._engine.records import Records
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

    await records.edit(f"{keys.pages(election, task)}/{number % PAGES}", replace, ticket)
    return {**ledger, "recent": ledger["recent"][PAGE_SIZE:], "pages": number + 1}


async def closed_entries(records: Records, election: str, task: str, ledger: Ledger) -> list[Entry]:
    """All that is retained, oldest first."""
    docs = await records.read(keys.pages(election, task)) if ledger["pages"] else []
    pages = sorted((doc.body for doc in docs), key=lambda page: page["number"])
    counted = (page["entries"] for page in pages if page["number"] < ledger["pages"])
    return [entry for entries in counted for entry in entries] + ledger["recent"]
