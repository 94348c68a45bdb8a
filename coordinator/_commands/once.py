"""`once`: of the hosts that come for a slot, the one that gets it into the ledger runs it.

Nobody waits to lead. A host takes a ticket only for its token, and as the sign that it is alive:
the watchdog ends the command before that ticket can go.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from logging import ERROR, INFO

from coordinator._commands import environment
from coordinator._commands.foreground import STOPPING, Foreground, relay_signals
from coordinator._decisions import ledger as rules
from coordinator._decisions.card import Card, holder
from coordinator._decisions.control import Control
from coordinator._decisions.ledger import Leading, Ledger, Open, Policy, Result
from coordinator._decisions.schedule import Cron, Every
from coordinator._engine import keys
from coordinator._engine.events import describe
from coordinator._engine.term import Hold
from coordinator._errors import Conflict, CoordinatorError, Unavailable
from coordinator._model import Stamp, to_datetime
from coordinator._scheduler.calls import run_key
from coordinator._scheduler.history import turn_page
from coordinator._watchdog import Ending
from coordinator.aio import Coordinator
from coordinator.backend import Join, Ticket

TASK = "once"
SUSPECT_MS = 300_000
"""A record that is further ahead of our clock than this points to a wrong clock."""


async def run_once(
    co: Coordinator, election: str, schedule: Every | Cron, arrived: int, argv: Sequence[str]
) -> int:
    """The command's status, or 0 if the slot is not ours."""
    visit = _Visit(co, election, schedule, arrived, argv)
    relay_signals(co._engine, visit.hear)
    async with co:
        return await co._engine.runtime.arun(visit.make())


class _Visit:
    """Lives on the engine's loop."""

    def __init__(
        self, co: Coordinator, name: str, schedule: Every | Cron, arrived: int, argv: Sequence[str]
    ) -> None:
        self._engine, self._watchdog, self._name = co._engine, co._watchdog, name
        self._foreground = Foreground(self._engine, self._watchdog, argv)
        self._policy = Policy(TASK, schedule, overlap=True, attempts=1)
        self._key = f"{keys.ledgers(name)}/{TASK}"
        self._arrived, self._slot = arrived, schedule.latest(arrived) or 0
        self._claiming: asyncio.Task[tuple[Hold, Open] | None] | None = None
        self._stopped_by = 0

    def hear(self, number: int) -> None:
        self._foreground.pass_on(number)
        if number in STOPPING:
            self._stopped_by = number
            if self._claiming:
                self._claiming.cancel()

    async def make(self) -> int:
        engine = self._engine
        if not self._stopped_by:
            self._claiming = asyncio.create_task(self._claim())
            await asyncio.wait([self._claiming])
        if not self._claiming or self._stopped_by:
            return 128 + self._stopped_by
        if not (claim := self._claiming.result()):
            return 0
        hold, work = claim
        entry = work["entry"]
        stamp = Stamp(engine.namespace, self._name, "", entry["token"], engine.runtime.new_id())
        key = run_key(engine.namespace, self._name, TASK, entry)
        told = environment.of_run(stamp, key, to_datetime(entry["slot"]))
        ending = await self._foreground.wait(self._foreground.start(hold, told))
        await self._record(work, ending)
        if ending.status is None or ending.cause not in (None, "stopped"):
            raise Unavailable(
                f"the command of run {key} was ended ({ending.cause}), and will not be run again: "
                "see that the store is reachable, or ride out longer outages with a higher --ttl"
            )
        return ending.status

    async def _claim(self) -> tuple[Hold, Open] | None:
        engine = self._engine
        stored = (await engine.store.within(engine.records.get(self._key))).body
        if stored and stored["cursor"] >= self._slot:
            if stored["cursor"] > self._arrived + SUSPECT_MS:
                advice = "nothing runs until then: check the hosts' clocks"
                slot = to_datetime(stored["cursor"]).isoformat()
                engine.events.emit(ERROR, "a future slot has run", slot=slot, advice=advice)
            return None
        await self._watchdog.start(commands=True)
        return await engine.store.within(self._contend())

    async def _contend(self) -> tuple[Hold, Open] | None:
        engine, store = self._engine, self._engine.store
        control: Control = (await engine.records.get(keys.control(self._name))).body
        hold, ticket = await self._take_ticket(Card(engine.node, offset=control.get("offset", 0)))
        token = holder(ticket).token
        standing = {holder(t).token for t in await store.retry(lambda: store.queue(self._name))}
        us = Leading(
            node=engine.node,
            token=token,
            now=self._arrived,
            control={"pauses": control.get("pauses", {})},
            began=self._slot - 1,
            free_since=self._slot - 1,
            busy=0,
            claiming=True,
            undoes=False,
        )

        def claim(stored: Ledger) -> Ledger:
            if stored and stored["cursor"] >= self._slot:
                return stored
            # Earlier slots may still be running elsewhere. The rest were interrupted.
            opened = stored["open"] if stored else []
            live = [w for w in opened if (t := w["entry"]["token"]) in standing or t > token]
            if len(live) >= rules.MAX_OPEN:
                raise Conflict(f"{len(live)} earlier runs have not ended: end them first")
            rest = stored.copy() if stored else None
            if rest:
                rest["open"] = [work for work in opened if work not in live]
            ledger = rules.advance(rest, self._policy, us, ())
            return {**ledger, "open": [*live, *ledger["open"]], "keep": True}

        doc = await engine.records.get(self._key)
        if doc.body:
            turned = await turn_page(engine.records, self._name, TASK, doc.body, ticket)
            if turned is not doc.body:
                await engine.records.swap(doc, turned, [ticket])
        else:
            # No term is ever logged, but `status` finds an election with no ticket by this record.
            await engine.records.edit(keys.terms(self._name), lambda log: log)
        ledger = (await engine.records.edit(self._key, claim, ticket)).body
        ours = [work for work in ledger["open"] if work["entry"]["token"] == token]
        return (hold, ours[0]) if ours else None

    async def _take_ticket(self, card: Card) -> tuple[Hold, Ticket]:
        keeper, store, told = self._engine.keeper, self._engine.store, asyncio.Event()
        keeper.listeners.append(lambda _: told.set())
        keeper.start()
        while not (hold := keeper.hold):
            await told.wait()
            told.clear()
        join = (hold.lease, Join(self._name, card.encode()))
        return hold, await store.retry(lambda: store.join(join))

    async def _record(self, work: Open, ending: Ending) -> None:
        engine = self._engine
        result = Result(work, "succeeded", engine.wall_ms())
        if ending.cause:
            result = replace(result, outcome="interrupted", error=ending.cause)
        elif ending.status:
            error = ending.problem or f"exit status {ending.status}"
            result = replace(result, outcome="failed", error=error)

        def settle(stored: Ledger) -> Ledger | None:
            return rules.settle(stored, result, 1, undoes=False) if stored else None

        try:
            await engine.store.within(engine.records.edit(self._key, settle))
        except CoordinatorError as error:
            engine.events.emit(ERROR, "outcome not recorded", error=describe(error))
        else:
            engine.events.emit(INFO, "run ended", election=self._name, outcome=result.outcome)
