"""Where each kind of record lives, within a namespace."""

PROBE = "probe/request"
PROBE_REPLIES = "probe-replies"
CORDONS = "cordons/nodes"
CONTROLS = "control"
TERMS = "terms"
LEDGERS = "tasks"
OUTPUT = "output"
SHARED_STATE = "state"
MEMBERS = "@nodes"
"""Ends the name of the queue in which the nodes that take a set of shards stand."""


def control(election: str) -> str:
    return f"{CONTROLS}/{election}"


def terms(election: str) -> str:
    return f"{TERMS}/{election}"


def actions(election: str | None) -> str:
    """What operators did to an election, or with None, to nodes."""
    return f"actions/{election or MEMBERS}"


def term_state(election: str) -> str:
    return f"term-state/{election}"


def shards(name: str) -> str:
    return f"shards/{name}"


def ledgers(election: str) -> str:
    return f"{LEDGERS}/{election}"


def ledger(election: str, task: str) -> str:
    return f"{ledgers(election)}/{task}"


def pages(election: str, task: str) -> str:
    return f"runs/{election}/{task}"


def definitions(election: str) -> str:
    return f"definitions/{election}"
