"""An election as its store shows it, for drills of programs that report nothing themselves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

from coordinator._address import Address
from coordinator._admin import controls, reports
from coordinator._admin.actions import Action
from coordinator._admin.connection import connect, disconnect
from coordinator._admin.history import Selection, history
from coordinator._admin.results import RunRecord, TaskStatus, TermRecord
from coordinator._admin.status import read_status
from coordinator._drills.observations import Attempt, Belief, ObservedTask, Slots
from coordinator._election.tickets import holder
from coordinator._model import Leader, slot_text, to_ms
from coordinator._runtime.threads import LoopThread, ThreadRuntime
from coordinator._store.client import Client
from coordinator._tasks.schedule import from_text

T = TypeVar("T")

LIMIT = 10.0
_MAX_LISTED = 100_000


@dataclass(frozen=True, slots=True)
class SeenRun:
    """One attempt at a slot, or a range of skipped slots, as `coordinator history` shows it."""

    task: str
    slot: int
    node: str
    token: int
    outcome: str
    attempt: int | None = 1
    final: bool = False
    trigger: str | None = None
    until: int | None = None
    started: int | None = None
    seconds: float | None = None
    error: str | None = None

    @classmethod
    def of(cls, r: RunRecord) -> "SeenRun":
        until, started = (to_ms(moment) if moment else None for moment in (r.until, r.started))
        about = (r.task, to_ms(r.slot), r.node, r.token, r.outcome, r.attempt, r.final)
        return cls(*about, r.trigger or r.rerun, until, started, r.seconds, r.error)

    @property
    def run(self) -> tuple[str, int, str | None]:
        return self.task, self.slot, self.trigger

    @property
    def id(self) -> object:
        return self.run, self.attempt

    @property
    def running(self) -> bool:
        return self.outcome in ("running", "undoing")

    @property
    def series(self) -> str:
        """A triggered run may fall on or between the slots of its task, so it is judged apart."""
        return f"{self.task} (triggered)" if self.trigger else self.task

    def as_attempt(self, node: str, start: float) -> Attempt:
        key, end = f"{self.task} {slot_text(self.slot)}", start + (self.seconds or 0)
        about = (node, self.token, self.series, self.slot, key, self.attempt or 0)
        return Attempt(*about, start, end, self.outcome == "succeeded")


def unfinished(runs: list[SeenRun]) -> set[tuple[str, int, str | None]]:
    return {each.run for each in runs} - {each.run for each in runs if each.final}


def accounts(
    runs: list[SeenRun], defined: Iterable[TaskStatus]
) -> tuple[tuple[ObservedTask, ...], tuple[Slots, ...]]:
    """The slots that must have a final record, and the records. Runs still open are left out."""
    final, tasks, still_open = [each for each in runs if each.final], [], unfinished(runs)
    schedules = {task.name: task.schedule for task in defined}
    for name in sorted({each.series for each in final}):
        ours = [each for each in final if each.series == name]
        first, last = ours[0].slot, max(each.until or each.slot for each in ours)
        due = {each.slot for each in ours}
        due.update(takewhile(last.__ge__, _slots_after(schedules.get(name), first)))
        listed = tuple(sorted(slot for slot in due if (name, slot, None) not in still_open))
        tasks.append(ObservedTask(name, None, first, last, listed=listed))
    records = (Slots(r.series, r.slot, r.until or r.slot, r.outcome) for r in final)  # type: ignore[arg-type]
    return tuple(tasks), tuple(records)


def _slots_after(text: str | None, slot: int | None) -> Iterator[int]:
    schedule = from_text(text) if text else None
    for _ in range(_MAX_LISTED):
        if not schedule or slot is None or (slot := schedule.after(slot)) is None:
            return
        yield slot


class ElectionView:
    def __init__(self, url: str, election: str, ttl: float, *, create: bool) -> None:
        self.election = election
        self.client = connect(Address.parse(url, create=create), ThreadRuntime(), ttl)
        self._thread = LoopThread("drill")
        self._requests: set[asyncio.Task[Any]] = set()
        self.leader: Leader | None = None
        """As of the last look. Its term has begun."""
        self.candidates: list[str] = []
        self.terms: dict[int, Belief] = {}
        """By token, from the first look that found each to the last."""

    def close(self) -> None:
        async def leave() -> None:
            # Cancelling a handover or a trigger withdraws it, so that nothing fires later.
            for request in self._requests:
                request.cancel()
            await asyncio.gather(*self._requests, return_exceptions=True)
            await disconnect(self.client)

        asyncio.run_coroutine_threadsafe(leave(), self._thread.loop).result()
        self._thread.close()

    def request(self, work: Callable[[Client], Awaitable[T]], limit: float) -> Future[T]:
        """Begin `work`, without waiting for it."""

        async def limited() -> T:
            task = asyncio.ensure_future(self.client.store.within(work(self.client), limit))
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
            return await task

        return asyncio.run_coroutine_threadsafe(limited(), self._thread.loop)

    def ask(self, work: Callable[[Client], Awaitable[T]], limit: float = LIMIT) -> T:
        return self.request(work, limit).result()

    def look(self, limit: float = LIMIT) -> None:
        async def read(client: Client) -> tuple[list[Leader], bool]:
            queue = await reports.queue_of(client, self.election)
            terms = await reports.terms_of(client, self.election)
            return [*map(holder, queue)], bool(queue and reports.has_begun(queue[0], terms))

        before = time.monotonic()
        queue, begun = self.ask(read, limit)
        self.candidates = [each.node for each in queue]
        self.leader = queue[0] if begun else None
        if leader := self.leader:
            seen = Belief(leader.node, leader.token, time.monotonic(), before)
            self.terms[leader.token] = seen.joined(self.terms.get(leader.token, seen))

    def tasks(self, limit: float = LIMIT) -> tuple[TaskStatus, ...]:
        return self.ask(lambda client: read_status(client, self.election), limit).status.tasks

    def history(
        self, since: int | None, limit: float = LIMIT
    ) -> tuple[tuple[TermRecord, ...], list[SeenRun]]:
        """The logged terms, and the runs by slot, from that time on."""
        wanted = Selection(None, None, (), since, None, None)
        found = self.ask(lambda client: history(client, self.election, wanted, limit), limit)
        return found.terms, [SeenRun.of(run) for run in found.runs]

    def trigger(self, task: str, limit: float) -> Future[Any]:
        return self.request(lambda client: controls.trigger(client, self.election, task), limit)

    def hand_over(self, limit: float) -> Future[Any]:
        action = Action(self.client, self.election, "handover", None, "a drill")
        return self.request(lambda c: controls.handover(c, self.election, None, action), limit)
