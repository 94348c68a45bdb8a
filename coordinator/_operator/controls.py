"""Steering an election through its control record, which the leader watches."""

import asyncio
from collections.abc import Sequence
from typing import Any

from coordinator._decisions.card import Card, blocker, holder
from coordinator._decisions.control import EVERY_TASK, Handover
from coordinator._engine import keys
from coordinator._engine.engine import Engine
from coordinator._errors import ConfigError, Conflict
from coordinator._model import Fence, Leader, Stamp
from coordinator._operator.reports import queue_of
from coordinator.backend import Ticket

POLL = 0.05
FLOOR_TRIES = 5


async def handover(engine: Engine, election: str, to: str | None) -> Leader:
    """Ask the leader to hand over, and return whoever leads next. Withdrawn if cancelled."""
    queue = await queue_of(engine, election)
    target = _target(election, queue, to)
    if target == queue[0]:
        return holder(target)
    token = target.token if to else None
    request: Handover = {"leader": queue[0].token, "target": token, "reason": "handover"}
    key = keys.control(election)

    def withdraw(control: Any) -> Any:
        return {**control, "handover": None} if control.get("handover") == request else control

    try:
        await engine.records.edit(key, lambda control: {**control, "handover": request})
        while not queue or queue[0].token == request["leader"]:
            await asyncio.sleep(POLL)
            queue = await queue_of(engine, election)
    except asyncio.CancelledError:
        await engine.store.within(engine.records.edit(key, withdraw), engine.store.patience)
        raise
    return holder(queue[0])


def _target(election: str, queue: list[Ticket], to: str | None) -> Ticket:
    nodes = [Card.of(ticket).node for ticket in queue]
    if not queue or (to is None and len(queue) == 1):
        raise ConfigError(f"election {election!r} has nobody to hand over to: start another node")
    if to is not None and nodes.count(to) != 1:
        problem = "several candidates are" if to in nodes else "no candidate is"
        raise ConfigError(
            f"{problem} called {to!r} in election {election!r}: name exactly one of {nodes}"
        )
    target = queue[1 if to is None else nodes.index(to)]
    if foreign := blocker(queue, target):
        raise ConfigError(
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
    """Ask for one run, and return the id that the task's ledger holds once it is claimed."""
    request = {"id": engine.runtime.new_id(), "at": engine.wall_ms()}
    ledger = await engine.records.get(f"{keys.ledgers(election)}/{task}")
    if not ledger.record:
        raise ConfigError(f"election {election!r} has no task {task!r}: see `coordinator status`")

    def ask(control: Any) -> Any:
        triggers = control.get("triggers", {})
        if task in triggers and triggers[task]["id"] == request["id"]:
            return control
        if task in triggers and triggers[task]["id"] != ledger.body.get("trigger"):
            raise Conflict(f"task {task!r} has a trigger pending already: wait for it to start")
        return {**control, "triggers": {**triggers, task: request}}

    await engine.records.edit(keys.control(election), ask)
    return str(request["id"])


async def token_floor(engine: Engine, election: str, fences: Sequence[Fence]) -> int:
    """Make the fences trust this store, and its tokens clear theirs. Returns the floor.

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
            return floor
    raise Conflict(f"the origin of election {election!r} kept changing: run the command again")
