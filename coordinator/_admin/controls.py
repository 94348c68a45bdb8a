"""Steering an election through its control record, which the leader watches."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from coordinator._admin.actions import Action
from coordinator._admin.history import newest_run
from coordinator._admin.names import nearest_first
from coordinator._admin.reports import definitions_of, has_begun, is_outdated, queue_of, terms_of
from coordinator._election.control import EVERY_TASK, Handover, with_pause
from coordinator._election.fencing import unblocked, with_origin
from coordinator._election.tickets import TicketInfo, blocker, holder
from coordinator._errors import ConfigError, Conflict
from coordinator._model import Fence, Leader, Stamp, some
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator.backend import Ticket

POLL = 0.05
FLOOR_TRIES = 5


async def handover(
    client: Client, election: str, to: str | None, action: Action | None = None
) -> Leader:
    """Ask the leader to hand over, and return the next once its term has begun.

    The request is withdrawn if this fails or is cancelled, but a drain that has begun goes on.
    """
    queue = await queue_of(client, election)
    target, old = _target(election, queue, to), queue[0]
    token = None if to is None else target.token
    request: Handover = {"leader": old.token, "target": token, "reason": "handover"}
    key = keys.control(election)

    def withdraw(control: Any) -> Any:
        return {**control, "handover": None} if control.get("handover") == request else control

    try:
        if target != old:
            await client.records.edit(key, lambda control: {**control, "handover": request})
            if action:
                await action.note(node=to)
        while True:
            queue = await queue_of(client, election)
            moved = queue and (queue[0] != old or target == old)
            if moved and has_begun(queue[0], await terms_of(client, election)):
                break
            if to is not None and queue[:1] == [old] and target not in queue:
                raise Conflict(f"{to!r} left election {election!r} before it could take over")
            await asyncio.sleep(POLL)
    except (asyncio.CancelledError, Conflict):
        await client.store.within(client.records.edit(key, withdraw), client.store.patience)
        if action:
            await action.withdraw()
        raise
    leader = holder(queue[0])
    if (queue[0].lease == old.lease) if to is None else (leader.node != to):
        raise Conflict(
            f"{TicketInfo.of(target).node!r} did not take over, and {leader.node!r} leads election "
            f"{election!r} with token {leader.token}: see the log of the first for why"
        )
    return leader


def _target(election: str, queue: list[Ticket], to: str | None) -> Ticket:
    nodes = [TicketInfo.of(ticket).node for ticket in queue]
    if not queue or (to is None and len(queue) == 1):
        raise Conflict(f"election {election!r} has nobody to hand over to: start another node")
    if to is not None and nodes.count(to) != 1:
        problem = "several candidates are" if to in nodes else "no candidate is"
        others = f"name one of {nearest_first(to, nodes)}"
        advice = "give each its own --node" if to in nodes else others
        raise ConfigError(f"{problem} called {to!r} in election {election!r}: {advice}")
    target = queue[1 if to is None else nodes.index(to)]
    if foreign := blocker(queue, target):
        raise Conflict(
            f"{TicketInfo.of(foreign).node!r} stands ahead of the target in election "
            f"{election!r}, and is another program, which neither takes requests nor rejoins: "
            "stop it instead"
        )
    return target


def require_current(tickets: list[Ticket], control: str, instead: str) -> None:
    """A node of an earlier release would ignore the request, and say nothing."""
    if outdated := sorted({TicketInfo.of(t).node for t in tickets if is_outdated(t)}):
        raise Conflict(
            f"an earlier release runs on {some(outdated)} and cannot honour {control}, so nothing "
            f"was changed: {instead}, or upgrade it"
        )


async def set_paused(
    client: Client,
    election: str,
    task: str | None,
    paused: bool,
    ends: int | None = None,
    action: Action | None = None,
) -> None:
    """Once a pause has returned, no leader claims another slot."""
    name, now = task or EVERY_TASK, client.wall_ms()

    def change(control: Any) -> Any:
        control = with_pause(control, name, paused, now, ends)
        if not (paused and action):
            return control
        # Kept with the pause too, which may outlast its entry in the log.
        pauses = control["pauses"]
        return {**control, "pauses": {**pauses, name: {**pauses[name], **action.who}}}

    await client.records.edit(keys.control(election), change)
    if action:
        await action.note(task=task, ends=ends)


async def trigger(
    client: Client, election: str, task: str, slot: int | None = None, action: Action | None = None
) -> str:
    """Have the leader start one run, and return the id in its `trigger`, or for a slot its `rerun`.

    Cancelling withdraws the request. Every claim is guarded by the control record, so it has then
    either started or never will, and one that has started is returned all the same.
    """
    ours = client.runtime.new_id()
    request: dict[str, object] = {"id": ours, "at": client.wall_ms()}
    kind, field = ("trigger", "triggers") if slot is None else ("rerun", "reruns")
    key, queue = keys.control(election), await queue_of(client, election)
    defined = (await definitions_of(client, election)).get(queue[0].lease) if queue else None
    if not queue or (defined and task not in defined.tasks):
        raise Conflict(
            f"election {election!r} has no leader that defines task {task!r}, so nothing was "
            f"triggered: see `coordinator status {election}`"
        )
    if slot is not None:
        # As a successor, such a node could also undo the steps of the slot's earlier, good run.
        require_current(queue, "the rerun of a slot", "trigger the task without --slot")
        request["slot"] = slot

    async def last_claimed() -> object:
        return (await client.records.get(keys.ledger(election, task))).body.get(kind)

    async def has_started() -> bool:
        if (claimed := await last_claimed()) in (ours, earlier):
            return claimed == ours
        # Another operator's request has been claimed, perhaps just after ours.
        return await newest_run(client, election, task, lambda e: e.get(kind) == ours) is not None

    def ask(control: Any) -> Any:
        pending = control.get(field, {})
        if pending.get(task) == request:
            return control
        if task in pending and pending[task]["id"] != earlier:
            raise Conflict(f"task {task!r} has a {kind} pending already: wait for it to start")
        return {**control, field: {**pending, task: request}}

    async def note() -> None:
        if action:
            await action.note(task=task, slot=slot)

    async def withdraw() -> bool:
        """Returns whether it was too late for that."""
        await take_back(client, election, field, task, request)
        if started := await has_started():
            await note()
        elif action:
            await action.withdraw()
        return started

    earlier = await last_claimed()
    try:
        await client.records.edit(key, ask)
        await note()
        while not await has_started():
            await asyncio.sleep(POLL)
    except asyncio.CancelledError:
        if not await client.store.within(withdraw(), client.store.patience):
            raise
    else:
        # Left there, it would fire again for a task that was forgotten and later defined anew.
        with suppress(asyncio.CancelledError):
            await take_back(client, election, field, task, request)
    return ours


async def take_back(client: Client, election: str, field: str, task: str, request: object) -> None:
    """Remove a request for a task from the control record, unless another has replaced it."""

    def without(control: Any) -> Any:
        pending = dict(control.get(field, {}))
        return {**control, field: pending} if pending.pop(task, None) == request else control

    await client.records.edit(keys.control(election), without)


async def token_floor(client: Client, election: str, fences: Sequence[Fence]) -> list[int]:
    """Make the fences trust this store, and its tokens clear theirs. Returns each one's token.

    The fences go first. From then on they refuse every term, old or new, until the offset is in.
    """
    for _ in range(FLOOR_TRIES):
        origin = (await with_origin(client, election))["origin"]
        stamp = Stamp(client.namespace, election, origin, 0, client.runtime.new_id())
        stored = [await client.runtime.call(fence.adopt, stamp, client.ttl) for fence in fences]
        floor: int = max(each.token for each in stored)

        def lift(control: Any, origin: str = origin, floor: int = floor) -> Any:
            if control.get("origin") != origin:
                return control
            return {**unblocked(control), "offset": max(control.get("offset", 0), floor)}

        # A candidate that met the fences in between has replaced the origin: start again.
        if (await client.records.edit(keys.control(election), lift)).body.get("origin") == origin:
            return [each.token for each in stored]
    raise Conflict(f"the origin of election {election!r} kept changing: run the command again")
