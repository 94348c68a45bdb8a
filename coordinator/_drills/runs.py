"""Follows the runs of the user's service through the store, and starts one when none is due."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from coordinator._drills.election_view import ElectionView, SeenRun, unfinished
from coordinator._errors import Unavailable

TERM = ""
"""In place of a task's name under `coordinator run`, where the start of each term is the run."""

_LOOK_EVERY, _LOOK_LIMIT = 0.1, 2.0
_LATEST_SLOT_AGE = 60_000
"""How many ms after its slot a run may begin, and still be found."""
_DUE_SOON = 3.0
"""A slot that is this near, or within one TTL, is waited for. Otherwise the task is triggered."""


class RunFollower:
    def __init__(self, view: ElectionView, term_is_young: Callable[[int], bool]) -> None:
        self._view, self._term_is_young = view, term_is_young
        self.seen: dict[object, SeenRun] = {}
        """By id, in the order in which they were found."""
        self.found_at: dict[object, float] = {}
        self._latest: list[SeenRun] = []
        self._since = 0
        self._asked: Future[Any] | None = None
        self._next_look = self._next_ask = 0.0

    def look_if_due(self) -> None:
        if time.monotonic() >= self._next_look:
            self.look()

    def look(self) -> None:
        """If the store is down, as a scenario may have it, there is simply no news."""
        view = self._view
        with suppress(Unavailable):
            view.look(_LOOK_LIMIT)
            still_open = [slot for _, slot, _ in unfinished(self._latest)]
            _, self._latest = view.history(min([self._since, *still_open]), _LOOK_LIMIT)
            self._since = view.client.wall_ms() - _LATEST_SLOT_AGE
        young = view.leader and self._term_is_young(view.leader.token) and view.leader.token
        starts = [
            SeenRun(TERM, token, term.node, token, "running" if token == young else "succeeded")
            for token, term in view.terms.items()
        ]
        now = time.monotonic()
        for run in (*self._latest, *starts):
            if run.attempt:
                self.seen[run.id] = run
                self.found_at.setdefault(run.id, now)
        self._next_look = now + _LOOK_EVERY

    def next(
        self, task: str, wanted: Callable[[SeenRun], bool], ttl: float, *, after: int = -1
    ) -> SeenRun | None:
        """The first wanted run. Until there is one, this asks a term later than `after` for it."""

        def found() -> SeenRun | None:
            return next((r for r in self.seen.values() if r.task == task and wanted(r)), None)

        if found() or time.monotonic() < self._next_ask or (self._asked and not self._asked.done()):
            return found()
        self.look()
        leader, busy = self._view.leader, any(name == task for name, *_ in unfinished(self._latest))
        self._next_ask = time.monotonic() + 0.25
        if not found() and not busy and leader and leader.token > after:
            with suppress(Unavailable):
                self._start(task, ttl)
        return found()

    def _start(self, task: str, ttl: float) -> None:
        """A request that fails or times out is made again, for as long as the caller waits."""
        if task == TERM:
            self._asked = self._view.hand_over(60)
            return
        due = next((each.next for each in self._view.tasks(_LOOK_LIMIT) if each.name == task), None)
        if not due or abs(due.timestamp() - time.time()) > max(ttl, _DUE_SOON):
            self._asked = self._view.trigger(task, 10 + ttl)
