"""The phases of a candidate, and every way from one to another."""

from enum import Enum, auto


class Phase(Enum):
    OUT = auto()
    """It has no ticket."""
    JOINED = auto()
    """It has a ticket, and has yet to check that the token offset on it is current."""
    WAITING = auto()
    """It watches the ticket ahead of its own."""
    WINNING = auto()
    """Its ticket is at the head, and it raises its fences."""
    LEADING = auto()
    DRAINING = auto()
    """It still leads, and lets its work finish."""
    ENDING = auto()
    """Its term is over. The ticket stays, so that no successor starts before the clean-up ends."""
    LEAVING = auto()
    """It removes its ticket."""


TRANSITIONS = {
    (Phase.OUT, Phase.JOINED): "it stands, and has a lease",
    (Phase.OUT, Phase.LEAVING): "a join that it had given up on has landed after all",
    (Phase.JOINED, Phase.WAITING): "the offset is current",
    (Phase.JOINED, Phase.LEAVING): "the offset has moved, or it steps down",
    (Phase.JOINED, Phase.OUT): "its lease has lapsed",
    (Phase.WAITING, Phase.WINNING): "a linearizable read shows its ticket at the head",
    (Phase.WAITING, Phase.LEADING): "the same, with no fence to raise",
    (Phase.WAITING, Phase.LEAVING): "it steps down",
    (Phase.WAITING, Phase.OUT): "its ticket was removed, or its lease has lapsed",
    (Phase.WINNING, Phase.LEADING): "every fence is raised",
    (Phase.WINNING, Phase.LEAVING): "it cannot lead, or is to let another",
    (Phase.LEADING, Phase.DRAINING): "it steps down, or its term has ended",
    (Phase.DRAINING, Phase.ENDING): "the work is done, the drain has run out, or the term ended",
    (Phase.ENDING, Phase.LEAVING): "the clean-up is done, or has had one TTL",
    (Phase.LEAVING, Phase.OUT): "its ticket is gone, or its lease has lapsed",
}
