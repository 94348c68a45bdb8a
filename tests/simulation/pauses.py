"""Holds each write of a task's ledger against the pauses, as the store has seen them."""

import json
import math


class PauseWitness:
    def __init__(self, problems):
        self._problems = problems
        self._pauses = {}
        """When each ended, by its task and its beginning."""
        self._ledgers = {}

    def saw(self, key, value):
        if key.startswith("control/"):
            for task, pause in json.loads(value)["body"].get("pauses", {}).items():
                self._pauses[task, pause["since"]] = pause["until"] or pause.get("ends", math.inf)
        elif key.startswith("tasks/"):
            before, self._ledgers[key] = self._ledgers.get(key), value
            if self._pauses and before:
                cursor = json.loads(before)["body"]["cursor"]
                self._check(key.rpartition("/")[2], cursor, json.loads(value)["body"])

    def _check(self, task, cursor, ledger):
        pauses = [
            (since, end) for (name, since), end in self._pauses.items() if name in ("*", task)
        ]

        def paused(slot):
            return any(since <= slot <= end for since, end in pauses)

        for entry in (work["entry"] for work in ledger["open"]):
            claimed = entry["slot"] > cursor and not entry.keys() & {"trigger", "rerun"}
            if claimed and (paused(entry["slot"]) or paused(math.inf)):
                self._problems.append(f"slot {entry['slot']} of {task} was claimed despite a pause")
        for entry in ledger["recent"]:
            if entry.get("error") == "paused":
                every = (entry["until"] - entry["slot"]) // max(1, entry["count"] - 1) or 1
                for slot in range(entry["slot"], entry["until"] + 1, every):
                    if slot > cursor and not paused(slot):
                        self._problems.append(f"slot {slot} of {task} was skipped with no pause")
