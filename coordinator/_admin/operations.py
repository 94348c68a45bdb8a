"""The operator's commands, once. `Admin` and `AsyncAdmin` run these on a loop of their own."""

import asyncio
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar, get_args

from coordinator._address import Address
from coordinator._admin import controls, cordons, cursors, logs, reports, results, runs
from coordinator._admin.actions import Action
from coordinator._admin.attention import attention
from coordinator._admin.connection import connect, disconnect
from coordinator._admin.doctor import examine
from coordinator._admin.history import Selection, history
from coordinator._admin.names import require
from coordinator._admin.status import read_status
from coordinator._errors import ConfigError, Conflict
from coordinator._model import (
    Duration,
    Fence,
    check_election,
    check_flag,
    check_node,
    seconds,
    to_ms,
)
from coordinator._runtime.runtime import Runtime
from coordinator._store import keys

T = TypeVar("T")


class Operations:
    def __init__(self, address: Address, runtime: Runtime, ttl: float, limit: float) -> None:
        self._address, self._limit = address, limit
        self._long_limit = max(limit, reports.LONG_READ)
        self.client = connect(address, runtime, ttl)

    async def status(self, name: str | None = None) -> results.StatusResult:
        """The leader, queue and tasks of one election or of all, and what needs a person."""
        client, names = self.client, [] if name is None else [check_election(name)]
        cordoned = await self._soon(cordons.cordons_of(client))
        names = names or await self._soon(reports.election_names(client))
        found = await reports.each_election(client, names, read_status, self._long_limit)
        elections = tuple(each.status for each in found)
        return results.StatusResult(elections, cordoned, attention(found, client.store.where))

    async def history(
        self,
        name: str,
        *,
        task: str | None = None,
        node: str | None = None,
        outcomes: Collection[results.RunOutcome] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> results.HistoryResult:
        """Past terms, runs and operators' actions: all that are kept, or the newest `limit`."""
        known = get_args(results.RunOutcome)
        if any(outcome not in known for outcome in outcomes):
            raise ConfigError(
                f"bad outcomes {outcomes!r:.200}: give a list from {', '.join(known)}"
            )
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"bad limit {limit!r:.200}: give a whole number above 0, or None")
        wanted = Selection(task, node, outcomes, _ms(since, "since"), _ms(until, "until"), limit)
        await self._soon(require(self.client, name, task))
        return await history(self.client, name, wanted, self._long_limit)

    async def logs(
        self, name: str, task: str, *, slot: datetime | None = None
    ) -> results.LogsResult:
        """The output of a slot, or of the newest run that has some. `Conflict` if none is kept."""
        due = _ms(slot, "slot")
        await self._soon(require(self.client, name, task))
        return await self._soon(logs.logs_of(self.client, name, task, due))

    async def doctor(self, name: str | None = None) -> results.DoctorResult:
        """Check the store and the candidates. A store that is away is a finding, not an error."""
        findings = await examine(self.client, name and check_election(name), self._limit)
        return results.DoctorResult(all(f.level != "error" for f in findings), tuple(findings))

    async def handover(
        self,
        name: str,
        *,
        to: str | None = None,
        timeout: Duration = "2m",
        reason: str | None = None,
        by: str | None = None,
    ) -> results.HandoverResult:
        """Drain the leader, move leadership, and wait for the new term to begin."""
        action = Action(self.client, name, "handover", by, reason)
        patience = seconds(timeout, "timeout")
        await self._soon(require(self.client, name))
        late = (
            f"no new term of election {name!r} began within {patience:g}s. The request is "
            "withdrawn, but a leader that is draining already will still hand over: see "
            f"`coordinator status {name}`"
        )
        moving = controls.handover(self.client, name, to, action)
        return results.HandoverResult(name, await _wait(moving, patience, late))

    async def pause(
        self,
        name: str,
        task: str | None = None,
        *,
        duration: Duration | None = None,
        reason: str | None = None,
        by: str | None = None,
    ) -> results.PauseResult:
        """Start no more runs of a task, or of any: for a `duration`, or until `resume`."""
        client, action, ends = self.client, Action(self.client, name, "pause", by, reason), None
        length = None if duration is None else seconds(duration, "duration")
        await self._soon(require(client, name, task))
        if length is not None:
            # Any of them may be the leader when the time is up.
            queue = await self._soon(reports.queue_of(client, name))
            controls.require_current(queue, "the end of a pause", "pause without --for")
            ends = client.wall_ms() + round(length * 1000)
        await self._soon(controls.set_paused(client, name, task, True, ends, action))
        return await self._pauses(name, task, ends)

    async def resume(
        self,
        name: str,
        task: str | None = None,
        *,
        reason: str | None = None,
        by: str | None = None,
    ) -> results.PauseResult:
        """Undo the pause of a task, or of the election. Paused slots are not caught up."""
        action = Action(self.client, name, "resume", by, reason)
        await self._soon(require(self.client, name, task))
        await self._soon(controls.set_paused(self.client, name, task, False, None, action))
        return await self._pauses(name, task, None)

    async def _pauses(self, name: str, task: str | None, ends: int | None) -> results.PauseResult:
        reading = read_status(self.client, name, task)
        status = (await self.client.store.within(reading, self._long_limit)).status
        return results.PauseResult(
            election=name,
            paused=status.paused,
            paused_tasks=tuple(each.name for each in status.tasks if each.paused),
            running=tuple(each.name for each in status.tasks if each.running),
            ends=reports.time_of(ends),
        )

    async def trigger(
        self,
        name: str,
        task: str,
        *,
        slot: datetime | None = None,
        wait: bool = False,
        timeout: Duration = "30s",
        reason: str | None = None,
        by: str | None = None,
    ) -> results.RunRecord:
        """Run a task now, or a past `slot` again under its own key. `wait` is for the run's end.

        A run that fails is no error: look at the `outcome` that this returns.
        """
        client, action = self.client, Action(self.client, name, "trigger", by, reason)
        due, patience = _ms(slot, "slot"), seconds(timeout, "timeout")
        check_flag(wait, "wait")
        await self._soon(require(client, name, task))
        if due is not None:
            await self._soon(runs.check_rerun(client, name, task, due))
        late = (
            f"task {task!r} did not start within {patience:g}s, so the trigger is withdrawn. "
            f"An earlier run may still be going: see `coordinator status {name}`"
        )
        request = await _wait(controls.trigger(client, name, task, due, action), patience, late)
        # Our caller has left, but too late for the request to be withdrawn.
        if (caller := asyncio.current_task()) and caller.cancelling():
            raise asyncio.CancelledError
        # A change of leader may hold a read up for one TTL.
        limit = self._limit + client.ttl
        return await runs.follow(client, name, task, request, patience if wait else None, limit)

    async def cancel(
        self,
        name: str,
        task: str,
        *,
        timeout: Duration = "30s",
        reason: str | None = None,
        by: str | None = None,
    ) -> results.CancelResult:
        """Stop the task's runs that are under way, and wait until they have ended."""
        client, action = self.client, Action(self.client, name, "cancel", by, reason)
        patience = seconds(timeout, "timeout")
        await self._soon(require(client, name, task))
        entries = await self._soon(runs.under_way(client, name, task))

        async def each_in_turn() -> tuple[results.RunRecord, ...]:
            return tuple([await runs.cancel(client, name, task, e, action) for e in entries])

        late = (
            f"a run of task {task!r} has not stopped within {patience:g}s, though it may yet: see "
            f"`coordinator status {name}`"
        )
        return results.CancelResult(name, await _wait(each_in_turn(), patience, late))

    async def cordon(
        self,
        node: str,
        *,
        force: bool = False,
        wait: bool = True,
        timeout: Duration = "2m",
        reason: str | None = None,
        by: str | None = None,
    ) -> results.CordonResult:
        """Keep a node out of every election, across its restarts. `wait` is for it to have left."""
        action = Action(self.client, None, "cordon", by, reason)
        patience = seconds(timeout, "timeout")
        force, wait = check_flag(force, "force"), check_flag(wait, "wait")
        result = await cordons.cordon(self.client, check_node(node), force, action, self._limit)
        late = (
            f"node {node!r} is cordoned, but has not left within {patience:g}s. It may still be "
            "draining: see `coordinator status`"
        )
        if wait:
            leaving = cordons.until_gone(self.client, node, [*result.elections], self._limit)
            await _wait(leaving, patience, late)
        return result

    async def uncordon(
        self, node: str, *, force: bool = False, reason: str | None = None, by: str | None = None
    ) -> results.CordonResult:
        """Let a node stand again. With `force`, one that is not cordoned is no error."""
        action = Action(self.client, None, "uncordon", by, reason)
        check_flag(force, "force")
        await self._soon(cordons.uncordon(self.client, check_node(node), force, action))
        return results.CordonResult(node, False, (), None)

    async def realign(
        self,
        name: str,
        task: str | None = None,
        *,
        reason: str | None = None,
        by: str | None = None,
    ) -> results.RealignResult:
        """Have the tasks that a wrong clock has put off go on from now."""
        action = Action(self.client, name, "realign", by, reason)
        await self._soon(require(self.client, name, task))
        if moved := await cursors.realign(self.client, name, task, self._limit):
            await self._soon(action.note(task=task))
        return results.RealignResult(name, tuple(moved))

    async def token_floor(
        self,
        name: str,
        fences: Sequence[Fence],
        *,
        reason: str | None = None,
        by: str | None = None,
    ) -> results.TokenFloorResult:
        """Make all of an election's fences trust this store, and lift its tokens above theirs."""
        if not fences or not all(isinstance(fence, Fence) for fence in fences):
            raise ConfigError("bad fences: give a list of fences, such as [SqlFence(url)]")
        # A new server has no tables yet, but a mistyped file must not become the trusted store.
        address = replace(self._address, create=not self._address.scheme.startswith("sqlite"))
        client = connect(address, self.client.runtime, self.client.ttl)
        within, limit = client.store.within, self._limit
        try:
            action = Action(client, check_election(name), "token-floor", by, reason)
            await within(client.records.get(keys.control(name)), limit)
            # Each fence may have to wait out a frozen writer.
            patience = limit + 2 * client.ttl * len(fences)
            tokens = await within(controls.token_floor(client, name, fences), patience)
            if not any(tokens):
                raise Conflict(
                    f"no fence has ever seen election {name!r} of namespace {client.namespace!r}: "
                    "check the name and the --fence URL, and that --url has the same namespace as "
                    "the old store"
                )
            await within(action.note(), limit)
        finally:
            await disconnect(client)
        held = map(results.FenceToken, (type(fence).__name__ for fence in fences), tokens)
        return results.TokenFloorResult(name, max(tokens), tuple(held))

    async def _soon(self, work: Awaitable[T]) -> T:
        return await self.client.store.within(work, self._limit)


async def _wait(work: Awaitable[T], timeout: float, otherwise: str) -> T:
    try:
        async with asyncio.timeout(timeout):
            return await work
    except TimeoutError:
        raise Conflict(otherwise) from None


def _ms(moment: datetime | None, what: str) -> int | None:
    if moment is None:
        return None
    if isinstance(moment, datetime) and moment.tzinfo:
        with suppress(OverflowError):
            return to_ms(moment.astimezone(UTC))
    raise ConfigError(
        f"bad {what} {moment!r:.200}: give a datetime that has a time zone, in the years 1 to 9999"
    )
