"""Steering an election through its control record, which the leader watches."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from coordinator._decisions.card import Card, blocker, holder
from coordinator._decisions.control import EVERY_TASK, Handover, Trigger
from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator._errors import ConfigError, Conflict
from coordinator._model import Fence, Leader, Stamp
from coordinator._operator.reports import definitions_of, has_begun, queue_of, some
from coordinator.backend import Ticket

POLL = 0.05
FLOOR_TRIES = 5


async def handover(engine: Engine, election: str, to: str | None) -> Leader:
    """Ask the leader to hand over, and return the next once its term has begun.

    The request is withdrawn if this fails or is cancelled, but a drain that has begun goes on.
    """
    queue = await queue_of(engine, election)
    target, old = _target(election, queue, to), queue[0]
    token = None if to is None else target.token
    request: Handover = {"leader": old.token, "target": token, "reason": "handover"}
    key = keys.control(election)

    def withdraw(control: Any) -> Any:
        return {**control, "handover": None} if control.get("handover") == request else control

    try:
        if target != old:
            await engine.records.edit(key, lambda control: {**control, "handover": request})
        while True:
            queue = await queue_of(engine, election)
            moved = queue and (queue[0] != old or target == old)
            if moved and await has_begun(engine, queue[0]):
                break
            if to is not None and queue[:1] == [old] and target not in queue:
                raise Conflict(f"{to!r} left election {election!r} before it could take over")
            await asyncio.sleep(POLL)
    except (asyncio.CancelledError, Conflict):
        await engine.store.within(engine.records.edit(key, withdraw), engine.store.patience)
        raise
    leader = holder(queue[0])
    if (queue[0].lease == old.lease) if to is None else (leader.node != to):
        raise Conflict(
            f"{Card.of(target).node!r} did not take over, and {leader.node!r} leads election "
            f"{election!r} with token {leader.token}: see the log of the first for why"
        )
    return leader


def _target(election: str, queue: list[Ticket], to: str | None) -> Ticket:
    nodes = [Card.of(ticket).node for ticket in queue]
    if not queue or (to is None and len(queue) == 1):
        raise Conflict(f"election {election!r} has nobody to hand over to: start another node")
    if to is not None and nodes.count(to) != 1:
        problem = "several candidates are" if to in nodes else "no candidate is"
        advice = "give each its own --node" if to in nodes else f"name one of {some(nodes)}"
        raise ConfigError(f"{problem} called {to!r} in election {election!r}: {advice}")
    target = queue[1 if to is None else nodes.index(to)]
    if foreign := blocker(queue, target):
        raise Conflict(
            f"{Card.of(foreign).node!r} stands ahead of the target in election {election!r}, and "
            "is another program, which neither takes requests nor rejoins: stop it instead"
        )
    return target


async def set_paused(engine: Engine, election: str, task: str | None, paused: bool) -> None:
    """Once a pause has returned, no leader claims another slot."""
    name, now = task or EVERY_TASK, engine.wall_ms()

    def change(control: Any) -> Any:
        pauses = control.get("pauses", {})
        if paused == (name in pauses and pauses[name]["until"] is None):
            return control
        pause = {"since": now, "until": None} if paused else {**pauses[name], "until": now}
        return {**control, "pauses": {**pauses, name: pause}}

    await engine.records.edit(keys.control(election), change)


async def trigger(engine: Engine, election: str, task: str) -> str:
    """Have the leader start one run, and return the id in that run's `trigger`.

    Cancelling withdraws the request. Every claim is guarded by the control record, so it has then
    either started or never will, and one that has started is returned all the same.
    """
    request: Trigger = {"id": engine.runtime.new_id(), "at": engine.wall_ms()}
    key, queue = keys.control(election), await queue_of(engine, election)
    defined = (await definitions_of(engine, election)).get(queue[0].lease) if queue else None
    if not queue or (defined and task not in defined):
        raise Conflict(
            f"election {election!r} has no leader that defines task {task!r}, so nothing was "
            f"triggered: see `coordinator status {election}`"
        )

    async def last_claimed() -> object:
        return (await engine.records.get(f"{keys.ledgers(election)}/{task}")).body.get("trigger")

    def ask(control: Any) -> Any:
        triggers = control.get("triggers", {})
        if triggers.get(task) == request:
            return control
        if task in triggers and triggers[task]["id"] != earlier:
            raise Conflict(f"task {task!r} has a trigger pending already: wait for it to start")
        return {**control, "triggers": {**triggers, task: request}}

    def without(control: Any) -> Any:
        triggers = dict(control.get("triggers", {}))
        return {**control, "triggers": triggers} if triggers.pop(task, None) == request else control

    async def withdraw() -> bool:
        await engine.records.edit(key, without)
        return await last_claimed() == request["id"]

    earlier = await last_claimed()
    try:
        await engine.records.edit(key, ask)
        while await last_claimed() != request["id"]:
            await asyncio.sleep(POLL)
    except asyncio.CancelledError:
        if not await engine.store.within(withdraw(), engine.store.patience):
            raise
    else:
        # Left there, it would fire again for a task that was forgotten and later defined anew.
        with suppress(asyncio.CancelledError):
            await withdraw()
    return request["id"]


async def token_floor(engine: Engine, election: str, fences: Sequence[Fence]) -> list[int]:
    """Make the fences trust this store, and its tokens clear theirs. Returns each one's token.

    The fences go first. From then on they refuse every term, old or new, until the offset is in.
    """
    for _ in range(FLOOR_TRIES):
        origin = (await engine.raiser.origin(election))["origin"]
        stamp = Stamp(engine.namespace, election, origin, 0, engine.runtime.new_id())
        stored = [await engine.runtime.call(fence.adopt, stamp, engine.ttl) for fence in fences]
        floor: int = max(each.token for each in stored)

        def lift(control: Any, origin: str = origin, floor: int = floor) -> Any:
            if control.get("origin") != origin:
                return control
            return {**control, "offset": max(control.get("offset", 0), floor)}

        # A candidate that met the fences in between has disowned the origin: start again.
        if (await engine.records.edit(keys.control(election), lift)).body.get("origin") == origin:
            return [each.token for each in stored]
    raise Conflict(f"the origin of election {election!r} kept changing: run the command again")
