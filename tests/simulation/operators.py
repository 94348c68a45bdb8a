"""What cancels and reruns promise. The drills' checker knows of neither."""

import json
from collections import Counter
from dataclasses import replace

from coordinator._model import to_datetime
from tests.simulation.service import STEPS


class CancelWitness:
    """Holds each write of a task's ledger against the cancel that the store then had."""

    def __init__(self, problems):
        self._problems = problems
        self._cancels, self._open = {}, {}

    def saw(self, key, value):
        if key.startswith("control/"):
            self._cancels = json.loads(value)["body"].get("cancels", self._cancels)
        elif key.startswith("tasks/"):
            task = key.rpartition("/")[2]
            before, self._open[task] = self._open.get(task), value
            if before and task in self._cancels:
                self._check(task, *(json.loads(each)["body"]["open"] for each in (before, value)))

    def _check(self, task, before, after):
        cancel = self._cancels[task]

        def of_that_run(works):
            entries = (work["entry"] for work in works if work["state"] != "undoing")
            run = cancel["slot"], cancel["trigger"]
            return [entry for entry in entries if (entry["slot"], entry.get("trigger")) == run]

        for old in of_that_run(before):
            for new in of_that_run(after):
                if old["started"] == cancel["started"] and new["attempt"] > old["attempt"]:
                    self._problems.append(f"slot {new['slot']} of {task} went on despite a cancel")


def key_of(election, slot):
    time = to_datetime(slot).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return f"coordinator/{election}/transfer/{time}"


def without_reruns(history, election, slots):
    """Their tokens stay for the checker to judge. Their steps are `wrong_reruns`' business."""
    keys = {key_of(election, slot) for slot in slots}

    def plain(each):
        return replace(each, run="", step="") if each.run.partition("#")[0] in keys else each

    def rerun(record):
        return record.task == "transfer" and record.first in slots

    return replace(
        history,
        attempts=tuple(each for each in history.attempts if each.key not in keys),
        slots=tuple(replace(r, outcome="skipped") if rerun(r) else r for r in history.slots),
        writes=tuple(w for w in history.writes if plain(w) is w),
        ledger=tuple(
            each if plain(each) is each else replace(plain(each), kind="raise")
            for each in history.ledger
        ),
    )


def wrong_reruns(history, election, slot, runs, retried):
    """No step ever stands twice. In the end all stand if any run succeeded, and else none does."""
    key, standing = key_of(election, slot), Counter()
    for entry in history.ledger:
        if entry.run == key:
            standing[entry.step] += 1 if entry.kind == "write" else -1
            if standing[entry.step] not in (0, 1):
                yield f"step {entry.step} of {key} stands {standing[entry.step]} times"
    if standing["card"] and standing["wallet"] and key not in retried:
        yield f"{key} was paid by card and by wallet"
    ours = [run for run in runs if run["task"] == "transfer" and "trigger" not in run]
    ours = [run for run in ours if run["slot"] == slot]
    if any("state" in run for run in ours):
        yield f"{key} is still open"
    elif any(run["outcome"] == "succeeded" for run in ours):
        if not all(standing[step] for step in STEPS):
            yield f"{key} succeeded, and a rerun took back its steps"
    elif standing.total():
        yield f"{key} never succeeded, and {dict(+standing)} stand"
