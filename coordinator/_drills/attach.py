"""Runs inside a drilled service, and reports what the store cannot show: what the node believes.

The engine knows nothing of this. `sitecustomize.py` loads it, as a coverage tool would be loaded.
"""

import json
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

from coordinator._api.coordinators import BaseCoordinator
from coordinator._drills.journal import Attached, Journal
from coordinator._drills.observations import Belief, ObservedWrite
from coordinator._election.term import TermState

VARIABLE = "COORDINATOR_DRILL_ATTACH"


@dataclass(frozen=True, slots=True)
class Attachment:
    """What a copy of the service finds, as JSON, in the environment's VARIABLE."""

    node: str
    namespace: str
    election: str
    folder: str
    skews: bool


def install() -> None:
    if VARIABLE not in os.environ:
        return
    told = Attachment(**json.loads(os.environ[VARIABLE]))
    journal, start, true_time = Journal(Path(told.folder)), BaseCoordinator._start, time.time

    @wraps(start)
    def attached_start(co: BaseCoordinator[Any]) -> None:
        if not co._started and co._client.namespace == told.namespace:
            # Copies that name themselves after their host could not be told apart.
            co._client.events.node = told.node
            co._client.events.listeners.append(partial(_hear, told, journal, co))
        start(co)

    BaseCoordinator._start = attached_start  # type: ignore[method-assign, assignment]
    if told.skews:
        time.time = lambda: true_time() + journal.skew(told.node)


def _hear(
    told: Attachment,
    journal: Journal,
    co: BaseCoordinator[Any],
    event: str,
    fields: Mapping[str, Any],
) -> None:
    if fields.get("election") != told.election:
        return
    if event == "stale write refused":
        now = time.monotonic()
        journal.report(ObservedWrite(told.node, fields["token"], now, now, "refused"))
    elif event == "term began" and (term := co._engine.candidates[told.election].term):
        journal.report(Attached(term.hold.lease.ttl))
        _report_belief(told.node, journal, term)
        threading.Thread(target=_keep_asking, args=(told.node, journal, term), daemon=True).start()


def _report_belief(node: str, journal: Journal, term: TermState) -> bool:
    before = time.monotonic()
    if active := term.active:
        journal.report(Belief(node, term.stamp.token, time.monotonic(), before))
    return active


def _keep_asking(node: str, journal: Journal, term: TermState) -> None:
    """On a thread of its own, so that it asks before the engine can when a freeze ends."""
    with suppress(FileNotFoundError):
        while _report_belief(node, journal, term):
            time.sleep(term.hold.lease.ttl / 100)
