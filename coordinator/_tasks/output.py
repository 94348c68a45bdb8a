"""The output of runs, in the store, for `coordinator logs`.

A namespace has a fixed number of output records, each of a bounded size, and a task's name decides
which one it uses. So the total is bounded with no index to keep, and a read is one request.
"""

import asyncio
import json
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, fields
from functools import partial
from logging import WARNING
from typing import Any, TypeAlias

from coordinator._model import KeepOutput, describe
from coordinator._runtime.background import Throttle
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._tasks.ledger import Entry
from coordinator._tasks.tail import Tail

RECORDS = 256
MAX_RECORD_BYTES = 64 * 1024
MAX_TASK_BYTES = 28 * 1024
MAX_TASK_RUNS = 10
LONGEST_WAIT = 2.0
"""Seconds that the recording of a failure, or a stop, waits for output to be stored."""
_AT_ONCE = 4
"""Records in flight. So few that a claim never queues behind much output."""

_Stored: TypeAlias = dict[str, Any]
_IDENTITY = ("election", "task", "slot", "trigger", "attempt", "token", "started")


@dataclass(frozen=True, slots=True)
class Output:
    """What one attempt left. Times are ms since the epoch. The texts are not safe to print raw."""

    election: str
    task: str
    slot: int
    trigger: str | None
    attempt: int
    node: str
    token: int
    started: int
    outcome: str
    truncated: bool
    """Earlier text was left out."""
    stdout: str = ""
    stderr: str = ""
    traceback: str = ""


def keeps_output(setting: KeepOutput, outcome: str) -> bool:
    return setting == "always" or (setting == "failed" and outcome != "succeeded")


async def read(client: Client, election: str, task: str, slot: int | None = None) -> Output | None:
    """The newest attempt that has output, of any slot or of this one."""
    found = await read_all(client, election, task)
    return next((output for output in reversed(found) if slot in (None, output.slot)), None)


async def read_all(client: Client, election: str, task: str) -> list[Output]:
    """Oldest first. Like every read of records, it retries until the caller's limit."""
    runs = (await client.records.get(_key(election, task))).body.get("runs", [])
    known = {field.name for field in fields(Output)}
    ours = (run for run in runs if _owner(run) == (election, task))
    return [Output(**{name: run[name] for name in run.keys() & known}) for run in ours]


async def forget(
    client: Client, election: str, tasks: Iterable[str], unwanted: Container[str], before: int
) -> None:
    """Delete these tasks' old output, and all the output of those that are `unwanted`."""

    def stays(run: _Stored) -> bool:
        gone = run["task"] in unwanted or run["started"] < before
        return run["election"] != election or not gone

    def change(body: Any) -> Any:
        runs = list(filter(stays, body.get("runs", [])))
        return None if not runs else body if runs == body["runs"] else {**body, "runs": runs}

    for key in sorted({_key(election, task) for task in tasks}):
        await client.records.edit(key, change)


class OutputWriter:
    """One for a node, on the engine's loop. What piles up during a write shares the next one."""

    def __init__(self, client: Client) -> None:
        self._client, self._throttle = client, Throttle()
        self._waiting: dict[tuple[str, str], deque[tuple[_Stored, Tail]]] = {}
        self._next_written: asyncio.Future[None] | None = None
        self._writing: asyncio.Task[None] | None = None

    def store(
        self, election: str, task: str, entry: Entry, outcome: str, tail: Tail
    ) -> asyncio.Task[object]:
        """The result ends when the output is stored or lost, or else after `LONGEST_WAIT`."""
        run: _Stored = {"election": election, "task": task, "outcome": outcome}
        run |= {name: entry.get(name) for name in (*_IDENTITY[2:], "node")}
        self._waiting.setdefault((election, task), deque(maxlen=MAX_TASK_RUNS)).append((run, tail))
        self._next_written = self._next_written or asyncio.get_running_loop().create_future()
        spawn = self._client.background.spawn
        if not self._writing or self._writing.done():
            self._writing = spawn(self._write_all())
        return spawn(asyncio.wait([self._next_written], timeout=LONGEST_WAIT))

    async def flush(self) -> None:
        if self._writing:
            await asyncio.wait([self._writing], timeout=LONGEST_WAIT)

    async def _write_all(self) -> None:
        client = self._client
        while written := self._next_written:
            taken = [each for runs in self._waiting.values() for each in runs]
            self._waiting, self._next_written = {}, None
            try:
                # Off the loop, since a traceback reads source files.
                records = await client.runtime.call(_by_record, taken, client.passwords())
                for start in range(0, len(records), _AT_ONCE):
                    await asyncio.gather(*map(self._write, records[start : start + _AT_ONCE]))
            except Exception as error:
                self._complain(error)
            written.set_result(None)

    async def _write(self, runs: list[_Stored]) -> None:
        edit = self._client.records.edit(_key(*_owner(runs[0])), partial(_with_runs, runs))
        try:
            await self._client.store.within(edit)
        except Exception as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        if self._throttle.allows():
            self._client.events.emit(WARNING, "output not stored", error=describe(error))


def _key(election: str, task: str) -> str:
    return f"{keys.OUTPUT}/{zlib.crc32(f'{election}/{task}'.encode()) % RECORDS}"


def _owner(run: _Stored) -> tuple[str, str]:
    return run["election"], run["task"]


def _by_record(taken: list[tuple[_Stored, Tail]], secrets: Collection[str]) -> list[list[_Stored]]:
    records = defaultdict(list)
    for run, tail in taken:
        texts, truncated = tail.texts(secrets)
        records[_key(*_owner(run))].append({**run, **texts, "truncated": truncated})
    return list(records.values())


def _with_runs(new: list[_Stored], body: Any) -> Any:
    """Add runs, or replace them where they stand. Then drop others until the bounds hold."""
    runs = list({tuple(map(r.get, _IDENTITY)): r for r in (*body.get("runs", []), *new)}.values())
    sizes = {index: len(json.dumps(run)) for index, run in enumerate(runs)}
    by_task = defaultdict(list)
    for index, run in enumerate(runs):
        by_task[_owner(run)].append(index)
    # A task's newest run and its newest failure go last. Otherwise the oldest goes first.
    newest = {(_owner(run), run["outcome"] == "succeeded"): i for i, run in enumerate(runs)}
    protected = {index for (_, succeeded), index in newest.items() if not succeeded}
    protected |= {indexes[-1] for indexes in by_task.values()}

    def trim(indexes: Iterable[int], count: int, size: int) -> None:
        kept = sorted(indexes, key=lambda index: (index in protected, index), reverse=True)
        total = sum(sizes[index] for index in kept)
        while len(kept) > count or total > size:
            total -= sizes.pop(kept.pop())

    for indexes in by_task.values():
        trim(indexes, MAX_TASK_RUNS, MAX_TASK_BYTES)
    trim(sizes, len(sizes), MAX_RECORD_BYTES)
    return {**body, "runs": [runs[index] for index in sizes]}
