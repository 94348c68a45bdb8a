"""An election's control record: all that operators and other candidates ask of its leader."""

from typing import NotRequired, TypedDict

EVERY_TASK = "*"
MAX_EARLIER_PAUSES = 100


class Handover(TypedDict):
    """A request to one term, which expires with it: no clock is involved."""

    leader: int
    """The store's number on the leader's ticket."""
    target: int | None
    """The store's number on the successor's ticket, or None for whoever is next."""
    reason: str


class Pause(TypedDict):
    """It is kept after `until`, for a leader that has yet to reach the slots that it covers."""

    since: int
    until: int | None
    ends: NotRequired[int]
    """When it is to end by itself. The leader then sets `until`, which every release reads."""


class EarlierPause(Pause):
    task: str


class Trigger(TypedDict):
    id: str
    at: int


class Rerun(Trigger):
    slot: int


class Cancel(TypedDict):
    """Names one attempt, so that it can never stop a later run of the same slot."""

    slot: int
    trigger: str | None
    started: int


class Control(TypedDict, total=False):
    origin: str
    offset: int
    handover: Handover | None
    pauses: dict[str, Pause]
    """The latest pause, by task name or `EVERY_TASK`."""
    earlier_pauses: list[EarlierPause]
    """Those that a later pause has replaced, oldest first."""
    triggers: dict[str, Trigger]
    """By task name. One is pending until the task's ledger holds its id."""
    reruns: dict[str, Rerun]
    """Likewise."""
    cancels: dict[str, Cancel]
    """By task name."""


def pauses_of(control: Control, task: str) -> list[Pause]:
    """A timed pause has its `until` here, though that may lie ahead."""
    names, latest = (EVERY_TASK, task), control.get("pauses", {})
    earlier = [pause for pause in control.get("earlier_pauses", []) if pause["task"] in names]
    ours = [latest[name] for name in names if name in latest]
    return [*earlier, *(Pause(since=p["since"], until=p["until"] or p.get("ends")) for p in ours)]


def with_pause(
    control: Control, name: str, paused: bool, now: int, ends: int | None = None
) -> Control:
    """Pause or resume a task, or `EVERY_TASK`. Pausing it again only changes when that ends."""
    control = with_ended_pauses(control, now)
    pauses = control.get("pauses", {})
    last = pauses.get(name)
    current = last if last and last["until"] is None else None
    if not paused:
        return (
            {**control, "pauses": {**pauses, name: {**current, "until": now}}}
            if current
            else control
        )
    if current and current.get("ends") == ends:
        return control
    if last and not current:
        replaced: EarlierPause = {"task": name, "since": last["since"], "until": last["until"]}
        earlier = [*control.get("earlier_pauses", []), replaced]
        control = {**control, "earlier_pauses": earlier[-MAX_EARLIER_PAUSES:]}
    pause: Pause = {"since": current["since"] if current else now, "until": None}
    if ends is not None:
        pause["ends"] = ends
    return {**control, "pauses": {**pauses, name: pause}}


def timed_pauses(control: Control) -> dict[str, int]:
    """When each ends, of those that have no `until` yet."""
    pauses = control.get("pauses", {}).items()
    return {name: p["ends"] for name, p in pauses if p["until"] is None and "ends" in p}


def with_ended_pauses(control: Control, now: int) -> Control:
    for name, ends in timed_pauses(control).items():
        if ends < now:
            pauses = control["pauses"]
            control = {**control, "pauses": {**pauses, name: {**pauses[name], "until": ends}}}
    return control


def is_paused(control: Control, task: str, now: int) -> bool:
    pauses = control.get("pauses", {})
    ours = (pauses[name] for name in (EVERY_TASK, task) if name in pauses)
    return any(pause["until"] is None and now <= pause.get("ends", now) for pause in ours)
