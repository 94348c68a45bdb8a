"""An election's control record: all that operators and other candidates ask of its leader."""

from typing import TypedDict

EVERY_TASK = "*"


class Handover(TypedDict):
    """A request to one term, which expires with it: no clock is involved."""

    leader: int
    """The store's number on the leader's ticket."""
    target: int | None
    """The store's number on the successor's ticket, or None for whoever is next."""
    reason: str


class Pause(TypedDict):
    """The latest pause. It is kept after `until`, for a leader that was not there to see it."""

    since: int
    until: int | None


class Trigger(TypedDict):
    id: str
    at: int


class Control(TypedDict, total=False):
    origin: str
    offset: int
    handover: Handover | None
    pauses: dict[str, Pause]
    """By task name, or `EVERY_TASK`."""
    triggers: dict[str, Trigger]
    """By task name. One is pending until the task's ledger holds its id."""


def pauses_of(control: Control, task: str) -> list[Pause]:
    pauses = control.get("pauses", {})
    return [pauses[name] for name in (EVERY_TASK, task) if name in pauses]


def is_paused(control: Control, task: str) -> bool:
    return any(pause["until"] is None for pause in pauses_of(control, task))
