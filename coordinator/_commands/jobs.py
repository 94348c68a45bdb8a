"""`cron`: a crontab's entries as the scheduler's tasks, their commands under the watchdog."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from logging import ERROR, INFO, WARNING

from coordinator._commands import environment
from coordinator._commands.crontab import Crontab, Entry, place
from coordinator._commands.output import piped_to
from coordinator._decisions.ledger import Policy
from coordinator._decisions.schedule import Cron, zone
from coordinator._engine.engine import Engine
from coordinator._engine.term import TermState
from coordinator._errors import ConfigError
from coordinator._scheduler.run import RunState
from coordinator._scheduler.task import RunInterrupted, Task
from coordinator._watchdog import Command, Ending, Launch, Watchdog
from coordinator.aio import Coordinator, Election

MAX_RUNNING = 150
"""Commands at once; more wait their turn. Each takes six descriptors until the watchdog has it,
and the usual limit is 1,024."""
GRACE = 2.0
"""Seconds from TERM to KILL, past a timeout or at the end of a drain."""


class CommandFailed(Exception):
    pass


async def run_crontab(co: Coordinator, election: Election, load: Callable[[], Crontab]) -> None:
    """Until we are told to stop. SIGHUP loads the file again."""
    engine, reload = co._engine, asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    commands = _Commands(engine, co._watchdog)
    election._candidate.add_duty(commands)
    engine.keeper.before_first.append(partial(co._watchdog.start, commands=True))
    jobs = _Jobs(engine, election, commands)
    jobs.adopt(_runnable(load))

    async def reload_when_asked() -> None:
        while await reload.wait():
            reload.clear()
            try:
                jobs.adopt(await asyncio.to_thread(_runnable, load))
            except ConfigError as error:
                advice = "the old schedule stays"
                engine.events.emit(ERROR, "crontab refused", error=f"{error}; {advice}")

    reloading = asyncio.create_task(reload_when_asked())
    try:
        await co.run()
    finally:
        reloading.cancel()


def _runnable(load: Callable[[], Crontab]) -> Crontab:
    crontab = load()
    for entry in {entry.user: entry for entry in reversed(crontab.entries)}.values():
        try:
            environment.account(entry.user)
        except ConfigError as error:
            raise ConfigError(f"{place(crontab.source, entry.line)}: {error}") from None
    return crontab


class _Jobs:
    """Lives on the main thread's loop, so that logging a command's output delays no renewal."""

    def __init__(self, engine: Engine, election: Election, commands: "_Commands") -> None:
        self._engine, self._election, self._commands = engine, election, commands
        self._entries: dict[str, Entry] = {}
        self._warned: set[str] = set()
        self._room = asyncio.Semaphore(MAX_RUNNING)

    def adopt(self, crontab: Crontab) -> None:
        old, emit = self._entries, self._engine.events.emit
        self._entries = {entry.name: entry for entry in crontab.entries if entry.schedule}
        for name in old.keys() - self._entries.keys():
            self._election._undefine(name)
        for name, entry in self._entries.items():
            if entry.schedule and entry != old.get(name):
                policy = Policy(name, entry.schedule, entry.catch_up, entry.overlap, entry.attempts)
                self._election._define(Task(policy, partial(self._run, entry), entry.timeout))
        warnings = [*crontab.warnings, *_zone_warning(crontab)]
        for warning in warnings:
            if warning not in self._warned:
                emit(WARNING, "crontab warning", detail=warning)
        self._warned = set(warnings)
        emit(INFO, "crontab loaded", file=crontab.source, entries=len(self._entries))

    async def _run(self, entry: Entry, run: RunState) -> None:
        def log(line: str) -> None:
            self._engine.events.emit(INFO, "output", task=run.task, run=run.key, line=line)

        told = environment.of_run(run.term.stamp, run.key, run.scheduled_at)
        async with self._room:
            launch = await asyncio.to_thread(environment.launch_of, entry, told)
            with _reading(entry.stdin) as source, piped_to(log) as sink:
                if launch.identity:  # Or it could not open /dev/stdout.
                    for pipe in (source, sink):
                        os.fchown(pipe, *launch.identity[:2])
                ending = await self._see_out(run, launch, [source, sink, sink])
        if ending.cause:
            raise RunInterrupted(f"its command was ended ({ending.cause})")
        if ending.status or ending.problem:
            raise CommandFailed(ending.problem or f"exit status {ending.status}")

    async def _see_out(self, run: RunState, launch: Launch, stdio: list[int]) -> Ending:
        """Even if cancelled, return only once the group is gone, lest the next run overlap it."""
        runtime = self._engine.runtime
        running = asyncio.create_task(runtime.arun(self._commands.run(run, launch, stdio)))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            runtime.soon(partial(self._commands.stop, run))
            await running
            raise


class _Commands:
    """A duty, so the ticket stays in place until every command's group is gone."""

    def __init__(self, engine: Engine, watchdog: Watchdog) -> None:
        self._engine, self._watchdog = engine, watchdog
        self._running: dict[RunState, Command] = {}
        self._last_call: asyncio.TimerHandle | None = None

    async def run(self, run: RunState, launch: Launch, stdio: list[int]) -> Ending:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._watchdog.ready(), self._engine.ttl)
        if run.stopped.is_set() or not run.term.active:
            return Ending(cause="stopped before it started")
        self._running[run] = self._watchdog.launch(launch, stdio, run.term.hold)
        try:
            return await self._running[run].wait()
        finally:
            del self._running[run]

    def stop(self, run: RunState) -> None:
        if command := self._running.get(run):
            command.stop(signal.SIGTERM, GRACE, "stopped")

    def begin(self, term: TermState) -> None:
        pass

    async def drain(self, term: TermState) -> None:
        """The scheduler waits for the runs. Those that will not make it get TERM before KILL."""

        def last_call() -> None:
            for command in self._running.values():
                command.stop(signal.SIGTERM, GRACE, "the drain ran out")

        delay = max(self._engine.drain - GRACE, self._engine.drain / 2)
        self._last_call = asyncio.get_running_loop().call_later(delay, last_call)

    async def end(self, term: TermState) -> None:
        if self._last_call:
            self._last_call.cancel()
        commands = list(self._running.values())
        for command in commands:
            command.kill(term.ended or "lease lapsed")
        for command in commands:
            await command.wait()


@contextmanager
def _reading(text: str) -> Iterator[int]:
    source, sink = os.pipe()
    try:
        with open(sink, "wb") as file:
            os.set_blocking(sink, False)  # A crontab's longest line fits in a pipe.
            file.write(text.encode(errors="surrogateescape"))
        yield source
    finally:
        os.close(source)


def _zone_warning(crontab: Crontab) -> Iterator[str]:
    """The host's own cron would have gone by the host's zone."""
    seasons = [datetime.now(UTC) + timedelta(days=days) for days in (0, 91, 182, 273)]
    for entry in crontab.entries:
        if isinstance(entry.schedule, Cron) and not entry.variables.get("CRON_TZ"):
            ours = [moment.astimezone(zone(entry.tz)).utcoffset() for moment in seasons]
            if ours != [moment.astimezone().utcoffset() for moment in seasons]:
                yield (
                    f"times are in {entry.tz}, not in this host's zone "
                    f"({seasons[0].astimezone():%Z}): to change that, use --tz or CRON_TZ"
                )
            return
