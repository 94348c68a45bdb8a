"""`cron`: a crontab's entries as the scheduler's tasks, their commands under the watchdog."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from logging import ERROR, INFO, WARNING
from typing import Any, BinaryIO

from coordinator._commands import definitions, entry_options, environment
from coordinator._commands.crontab import Crontab, CrontabEntry, place
from coordinator._commands.notify import Notifier
from coordinator._commands.pipes import piped_to
from coordinator._election.term import TermState
from coordinator._errors import ConfigError
from coordinator._model import KeepOutput
from coordinator._store.client import Client
from coordinator._tasks.housekeeping import CrontabInfo
from coordinator._tasks.masking import MASK, mask_command
from coordinator._tasks.run_state import RunState
from coordinator._tasks.schedule import Cron, zone
from coordinator._tasks.tail import STREAMS, Tail
from coordinator._tasks.task import CommandFailed, RunInterrupted, Task
from coordinator._watchdog import Command, CommandResult, Launch, Watchdog
from coordinator.aio import Coordinator, Election

MAX_RUNNING = 150
"""Commands at once; more wait their turn. Each takes five descriptors until the watchdog has it,
and the usual limit is 1,024."""
GRACE = 2.0
"""Seconds from TERM to KILL, past a timeout or at the end of a drain."""


async def run_crontab(co: Coordinator, election: Election, load: Callable[[], Crontab]) -> None:
    """Until we are told to stop. SIGHUP loads the file again."""
    client, reload = co._client, asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    commands = _Commands(co._watchdog, client.ttl, co._engine.drain)
    election._candidate.add_work(commands)
    co._engine.keeper.before_first.append(partial(co._watchdog.start, commands=True))
    notifier = Notifier(client)
    jobs = _Jobs(client, election, commands, notifier, co._keep_output)
    jobs.adopt(_runnable(load))

    async def reload_when_asked() -> None:
        while await reload.wait():
            reload.clear()
            try:
                jobs.adopt(await asyncio.to_thread(_runnable, load))
            except ConfigError as error:
                jobs.refuse(error)

    reloading = asyncio.create_task(reload_when_asked())
    try:
        await co.run()
    finally:
        reloading.cancel()
        await asyncio.to_thread(notifier.flush)


def _runnable(load: Callable[[], Crontab]) -> Crontab:
    crontab = load()
    account, entries = cache(environment.account), []
    for entry in crontab.entries:
        try:
            account(entry.user)
            entries.append(_with_ping_url(entry))
        except ConfigError as error:
            raise ConfigError(f"{place(crontab.source, entry.line)}: {error}") from None
    return replace(crontab, entries=tuple(entries))


def _with_ping_url(entry: CrontabEntry) -> CrontabEntry:
    if not (variable := entry_options.VARIABLE.fullmatch(entry.ping or "")):
        return entry
    name = variable[1] or variable[2]
    if not (url := entry.variables.get(name) or os.environ.get(name)):
        raise ConfigError(
            f"ping names the variable {name:.80}, which is not set: set it above the entry, or in "
            "the environment of `coordinator cron`"
        )
    return replace(entry, ping=entry_options.check_url(url.strip()))


class _Jobs:
    """Lives on the main thread's loop, so that logging a command's output delays no renewal."""

    def __init__(
        self,
        client: Client,
        election: Election,
        commands: "_Commands",
        notifier: Notifier,
        keep_output: KeepOutput,
    ) -> None:
        self._client, self._election, self._commands = client, election, commands
        self._notifier, self._keep_output = notifier, keep_output
        self._entries: dict[str, CrontabEntry] = {}
        self._tasks: dict[str, Task] = {}
        self._unrecorded: dict[tuple[str, int], tuple[CrontabEntry, Tail]] = {}
        """By run key and attempt, what this term has started and has yet to record."""
        self._shared_pings: list[str] = []
        """The URLs that are in variables, where any entry's command could print them."""
        self._warned: set[str] = set()
        self._room = asyncio.Semaphore(MAX_RUNNING)
        client.events.listeners.append(self._hear)

    def adopt(self, crontab: Crontab) -> None:
        old, emit = self._entries, self._client.events.emit
        self._entries = {entry.name: entry for entry in crontab.entries if entry.schedule}
        for name in old.keys() - self._entries.keys():
            self._election._undefine(name)
            del self._tasks[name]
        passwords = self._client.passwords()
        variables = {
            *os.environ.values(),
            *(v for e in crontab.entries for v in e.variables.values()),
        }
        self._shared_pings = [*{entry.ping or "" for entry in crontab.entries} & variables - {""}]
        for name, entry in self._entries.items():
            if entry != old.get(name):
                run = partial(self._run, entry)
                self._tasks[name] = definitions.task_of(entry, run, self._keep_output, passwords)
                self._election._define(self._tasks[name])
        version, now = definitions.version(self._tasks.values()), self._client.wall_ms()
        self._describe(CrontabInfo(file=crontab.source, version=version, loaded=now, refused=None))
        warnings = [*crontab.warnings, *_zone_warning(crontab)]
        for warning in warnings:
            if warning not in self._warned:
                emit(WARNING, "crontab warning", detail=warning)
        self._warned = set(warnings)
        emit(INFO, "crontab loaded", file=crontab.source, entries=len(self._tasks), version=version)

    def refuse(self, error: ConfigError) -> None:
        client = self._client
        cause = mask_command(str(error), client.passwords())
        client.events.emit(ERROR, "crontab refused", error=f"{cause}; the old schedule stays")
        self._describe({**self._info, "refused": cause})

    def _describe(self, info: CrontabInfo) -> None:
        self._info = info
        self._election._change_scheduler(lambda scheduler: scheduler.describe_crontab(info))

    def _hear(self, event: str, fields: Mapping[str, Any]) -> None:
        """On the engine's loop. An outcome is told once it is recorded, by whoever recorded it."""
        if event == "term began":
            self._unrecorded.clear()
        if event != "run ended":
            return
        current = (self._entries.get(fields["task"]), Tail())
        entry, tail = self._unrecorded.pop((fields["run"], fields["attempt"]), current)
        if entry and fields["outcome"] == "succeeded":
            self._notifier.ping(entry, "")
        elif entry and fields["final"]:
            self._notifier.ping(entry, "/fail")
            self._notifier.run_hook(entry, environment.of_failure(fields), tail)

    async def _run(self, entry: CrontabEntry, run: RunState) -> None:
        def log(stream: str, line: str) -> None:
            for url in pings:
                line = line.replace(url, MASK)
            emit(INFO, "output", task=run.task, run=run.key, stream=stream, line=line)

        emit = self._client.events.emit
        pings = [*self._shared_pings, entry.ping] if entry.ping else self._shared_pings
        run.output.secrets = [*entry.secrets, *pings]
        self._unrecorded[run.key, run.attempt] = (entry, run.output)
        told = environment.of_run(run.term.stamp, run.key, run.scheduled_at)
        async with self._room, AsyncExitStack() as stack:
            launch = await asyncio.to_thread(environment.launch_of, entry, entry.command, told)
            stdio = [stack.enter_context(_reading(entry.stdin))]
            for name in STREAMS:
                pipe = piped_to(partial(log, name), partial(run.output.add, name))
                stdio.append(await stack.enter_async_context(pipe))
            if launch.identity:  # Or it could not open /dev/stdout.
                for file in stdio:
                    os.fchown(file.fileno(), *launch.identity[:2])
            self._notifier.ping(entry, "/start")
            result = await self._run_to_end(run, launch, stdio)
        if result.cause:
            raise RunInterrupted(f"its command was ended ({result.cause})")
        if result.status or result.problem:
            raise CommandFailed(result.problem or f"exit status {result.status}")

    async def _run_to_end(
        self, run: RunState, launch: Launch, stdio: list[BinaryIO]
    ) -> CommandResult:
        """Even if cancelled, return only once the group is gone, so that no run overlaps it."""
        runtime = self._client.runtime
        running = asyncio.create_task(runtime.arun(self._commands.run(run, launch, stdio)))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            runtime.soon(partial(self._commands.stop, run))
            await running
            raise


class _Commands:
    """It is a `TermWork`, so the ticket stays in place until every command's group is gone."""

    def __init__(self, watchdog: Watchdog, ttl: float, drain: float) -> None:
        self._watchdog, self._ttl, self._drain = watchdog, ttl, drain
        self._running: dict[RunState, Command] = {}
        self._drain_timer: asyncio.TimerHandle | None = None

    async def run(self, run: RunState, launch: Launch, stdio: list[BinaryIO]) -> CommandResult:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._watchdog.ready(), self._ttl)
        if run.stopped.is_set() or not run.term.active:
            return CommandResult(cause="stopped before it started")
        fds = [file.fileno() for file in stdio]
        self._running[run] = self._watchdog.launch(launch, fds, run.term.hold)
        for file in stdio:
            file.close()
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
        delay = max(self._drain - GRACE, self._drain / 2)
        self._drain_timer = asyncio.get_running_loop().call_later(delay, self._stop_all)

    def _stop_all(self) -> None:
        for command in self._running.values():
            command.stop(signal.SIGTERM, GRACE, "the drain ran out")

    async def end(self, term: TermState) -> None:
        if self._drain_timer:
            self._drain_timer.cancel()
        commands = list(self._running.values())
        for command in commands:
            command.kill(term.ended or "lease lapsed")
        for command in commands:
            await command.wait()


def _reading(text: str) -> BinaryIO:
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        os.set_blocking(sink, False)  # A crontab's longest line fits in a pipe.
        file.write(text.encode(errors="surrogateescape"))
    return open(source, "rb", 0)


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
