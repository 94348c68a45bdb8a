"""`once`: of the hosts that come for a slot, the one that gets it into the ledger runs it.

Nobody waits to lead. A host takes a ticket only for its token, and as the sign that it is alive:
the watchdog ends the command before that ticket can go.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from logging import ERROR, INFO, WARNING

from coordinator._commands import environment
from coordinator._commands.foreground import STOPPING, Foreground, relay_signals
from coordinator._election.control import Control, Pause, with_ended_pauses
from coordinator._election.cordon import is_cordoned
from coordinator._election.lease import LeaseKeeper
from coordinator._election.term import HeldLease
from coordinator._election.tickets import TicketInfo, holder
from coordinator._errors import Conflict, CoordinatorError, Unavailable
from coordinator._model import KeepOutput, Stamp, describe, to_datetime
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks import ledger as rules
from coordinator._tasks.calls import run_key
from coordinator._tasks.ledger import Leading, Ledger, Open, Policy, Result
from coordinator._tasks.output import OutputWriter, keeps_output
from coordinator._tasks.pages import turn_page
from coordinator._tasks.schedule import Cron, Every
from coordinator._tasks.tail import Tail
from coordinator._watchdog import CommandResult
from coordinator.aio import Coordinator
from coordinator.backend import Join, Ticket

TASK = "once"
SUSPECT_MS = 300_000
"""A record that is further ahead of our clock than this points to a wrong clock."""


async def run_once(
    co: Coordinator, election: str, schedule: Every | Cron, arrived: int, argv: Sequence[str]
) -> int:
    """The command's status, or 0 if the slot is not ours."""
    client = co._client
    foreground = Foreground(client.events, co._watchdog, co._engine.drain, argv)
    once = _Once(
        client,
        co._engine.keeper,
        foreground,
        election,
        schedule,
        arrived,
        co._outputs,
        co._keep_output,
    )
    relay_signals(client.runtime, once.hear)
    async with co:
        return await client.runtime.arun(once.run())


@dataclass(eq=False)
class _Once:
    """Lives on the engine's loop."""

    client: Client
    keeper: LeaseKeeper
    foreground: Foreground
    name: str
    schedule: Every | Cron
    arrived: int
    outputs: OutputWriter
    keep_output: KeepOutput

    def __post_init__(self) -> None:
        self._key = keys.ledger(self.name, TASK)
        self._slot = self.schedule.latest(self.arrived) or 0
        self._claiming: asyncio.Task[tuple[HeldLease, Open] | None] | None = None
        self._stopped_by = 0

    def hear(self, number: int) -> None:
        self.foreground.pass_on(number)
        if number in STOPPING:
            self._stopped_by = number
            if self._claiming:
                self._claiming.cancel()

    async def run(self) -> int:
        client = self.client
        if not self._stopped_by:
            self._claiming = asyncio.create_task(self._claim())
            await asyncio.wait([self._claiming])
        if not self._claiming or self._stopped_by:
            return 128 + self._stopped_by
        if not (claim := self._claiming.result()):
            return 0
        hold, work = claim
        entry = work["entry"]
        stamp = Stamp(client.namespace, self.name, "", entry["token"], client.runtime.new_id())
        key = run_key(client.namespace, self.name, TASK, entry)
        told = environment.of_run(stamp, key, to_datetime(entry["slot"]))
        tail = None if self.keep_output == "never" else Tail()
        ended = await self.foreground.wait(self.foreground.start(hold, told, tail))
        await self._record(work, ended, tail)
        await self._pass_on_output()
        if ended.status is None or ended.cause not in (None, "stopped"):
            raise Unavailable(
                f"the command of run {key} was ended ({ended.cause}), and will not be run again: "
                "see that the store is reachable, or ride out longer outages with a higher --ttl"
            )
        return ended.status

    async def _pass_on_output(self) -> None:
        """Wait for our reader, as the command would have. After a signal, for the drain at most."""
        deadline = math.inf
        while self.foreground.copying and (now := self.client.runtime.now()) < deadline:
            if self._stopped_by:
                deadline = min(deadline, now + self.foreground.drain)
            await asyncio.sleep(0.02)

    async def _claim(self) -> tuple[HeldLease, Open] | None:
        client = self.client
        stored = (await client.store.within(client.records.get(self._key))).body
        if stored and stored["cursor"] >= self._slot:
            if stored["cursor"] > self.arrived + SUSPECT_MS:
                advice = "nothing runs until then: check the hosts' clocks"
                slot = to_datetime(stored["cursor"]).isoformat()
                client.events.emit(ERROR, "a future slot has run", slot=slot, advice=advice)
            return None
        if await client.store.within(is_cordoned(client)):
            client.events.emit(WARNING, "node cordoned", advice="it leaves the slot to other hosts")
            return None
        await self.foreground.watchdog.start(commands=True)
        return await client.store.within(self._contend())

    async def _contend(self) -> tuple[HeldLease, Open] | None:
        client, store = self.client, self.client.store
        control: Control = (await client.records.get(keys.control(self.name))).body
        control = with_ended_pauses(control, self.arrived)
        hold, ticket = await self._take_ticket(
            TicketInfo(client.node, offset=control.get("offset", 0))
        )
        token = holder(ticket).token
        standing = {holder(t).token for t in await store.retry(lambda: store.queue(self.name))}
        # No host comes back for a slot, so a pause that began after it was due skips it as well.
        pauses: dict[str, Pause] = {
            name: pause if pause["until"] else {**pause, "since": min(pause["since"], self._slot)}
            for name, pause in control.get("pauses", {}).items()
        }
        us = Leading(
            node=client.node,
            token=token,
            now=self.arrived,
            control={**control, "pauses": pauses, "triggers": {}, "reruns": {}},
            began=self._slot - 1,
            free_since=self._slot - 1,
            busy=0,
            claiming=True,
            step_stores=0,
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
            ledger = rules.advance(
                rest, Policy(TASK, self.schedule, overlap=True, attempts=1), us, ()
            )
            return {**ledger, "open": [*live, *ledger["open"]], "keep": True}

        doc = await client.records.get(self._key)
        if doc.body:
            turned = await turn_page(client.records, self.name, TASK, doc.body, ticket)
            if turned is not doc.body:
                await client.records.swap(doc, turned, [ticket])
        else:
            # No term is ever logged, but `status` finds an election with no ticket by this record.
            await client.records.edit(keys.terms(self.name), lambda log: log)
        ledger = (await client.records.edit(self._key, claim, ticket)).body
        ours = [work for work in ledger["open"] if work["entry"]["token"] == token]
        return (hold, ours[0]) if ours else None

    async def _take_ticket(self, info: TicketInfo) -> tuple[HeldLease, Ticket]:
        keeper, store, told = self.keeper, self.client.store, asyncio.Event()
        keeper.listeners.append(lambda _: told.set())
        keeper.start()
        while not (hold := keeper.hold):
            await told.wait()
            told.clear()
        join = (hold.lease, Join(self.name, info.encode()))
        return hold, await store.retry(lambda: store.join(join))

    async def _record(self, work: Open, ended: CommandResult, tail: Tail | None) -> None:
        client = self.client
        result = Result(work, "succeeded", client.wall_ms())
        if ended.cause:
            result = replace(result, outcome="interrupted", error=ended.cause)
        elif ended.status:
            error = ended.problem or f"exit status {ended.status}"
            result = replace(result, outcome="failed", error=error)
        if tail and tail.size and keeps_output(self.keep_output, result.outcome):
            await self.outputs.store(self.name, TASK, work["entry"], result.outcome, tail)

        def settle(stored: Ledger) -> Ledger | None:
            return rules.settle(stored, result, 1, step_stores=0) if stored else None

        try:
            await client.store.within(client.records.edit(self._key, settle))
        except CoordinatorError as error:
            client.events.emit(ERROR, "outcome not recorded", error=describe(error))
        else:
            client.events.emit(INFO, "run ended", election=self.name, outcome=result.outcome)
