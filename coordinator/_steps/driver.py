"""Takes one run, or one message, through its attempts and its undoing."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from coordinator._errors import NotRun, Unavailable
from coordinator._model import describe
from coordinator._steps.failures import Failure
from coordinator._steps.passes import StepId, StepRefused, Steps, Undo, doing


class StepStore(Protocol):
    """One run's steps in one database. Each method is a transaction, and may be async."""

    @property
    def store_id(self) -> int: ...

    def failures(self) -> Sequence[Failure] | Awaitable[Sequence[Failure]]: ...

    def retry(self) -> object:
        """Mark the failures as retried, so that their steps run again."""

    def abort(self) -> Sequence[str] | Awaitable[Sequence[str]]:
        """Refuse every later step, and name those that await their undo, the last first."""

    def reopen(self, rerun: str) -> bool | Awaitable[bool]:
        """Once for each rerun: take steps again, and forget those that were undone.

        The steps of a run that succeeded lose their undo, so that a rerun that fails cannot take
        back what it did not do. Says whether any step stands.
        """

    def note(self, step: str, problem: str) -> object:
        """Record why a step was not undone."""


class FenceWithSteps(ABC):
    """A fence that has `once`. No fence of a user's own is one, whatever its attributes."""

    _path: Path | None = None
    """Its database's file, if that is SQLite."""

    @abstractmethod
    def _step_store(self, run: Any) -> StepStore: ...


@dataclass(frozen=True, slots=True)
class Driver:
    records: Callable[[], Sequence[StepStore]]
    call: Callable[..., Awaitable[Any]]
    """Runs blocking or async code where it can do the engine no harm."""
    play: Callable[[Steps], Awaitable[Any]]
    """Makes one pass through the user's function, with these steps.

    It closes those of a replay when the function has really returned."""
    rerun: str | None = None
    """The id of an operator's request to run a finished run again."""

    async def attempt(self, steps: Steps, retry_on: tuple[type[BaseException], ...]) -> object:
        """Returns or raises what the user's function did."""
        try:
            await self._reopen()
            await self._recall(steps)
            check_finished(value := await self.play(steps), "the function")
            return value
        except Exception as error:
            if isinstance(error, retry_on):
                await self.retry(steps)
            raise

    async def retry(self, steps: Steps) -> None:
        """The pass has asked for another attempt, so the steps that failed are to run again."""
        if steps.recorded:
            for records in self._used(steps):
                # If this is lost, the next pass keeps to the recorded path, which is the safe one.
                with suppress(Exception):
                    await self.call(records.retry)

    async def undo(self, failed: Steps) -> list[str]:
        """Undo a run that has failed for good, and return what could not be undone.

        An undo that fails is noted, and does not keep the earlier steps from being undone.
        Raises if the database is away or the right to write has ended: call it again, or leave
        that to the successor.
        """
        records = {each.store_id: each for each in self._used(failed)}
        try:
            await self._reopen()
            pending = {key: list(await self.call(each.abort)) for key, each in records.items()}
        except StepRefused as error:
            return [str(error)]
        wanted = {(key, step) for key, steps in pending.items() for step in steps}
        undos = await self._recover(wanted, dict(failed.undos))

        # A database knows the order of its own steps. Only the code knows the order between two.
        turns = [key for key, _ in wanted - undos.keys()]
        turns += [key for key, step in reversed(undos) if (key, step) in wanted]
        problems: list[str] = []
        for key in turns:
            step = pending[key].pop(0)
            if reason := await self._reverse(undos.get((key, step))):
                await self.call(records[key].note, step, reason)
                problems.append(f"step {step!r} was not undone: {reason}")
        return problems

    async def _reopen(self) -> None:
        if self.rerun is None:
            return
        stores = self.records()
        standing = [await self.call(each.reopen, self.rerun) for each in stores]
        # A step that stands may be the fallback of one that failed, which must then fail again.
        if not any(standing):
            for each in stores:
                await self.call(each.retry)

    def _used(self, steps: Steps) -> list[StepStore]:
        used = steps.stores
        return [each for each in self.records() if used is None or each.store_id in used]

    async def _recall(self, steps: Steps) -> None:
        """A step reads the failures in its own database, but not those recorded in another."""
        if steps.stores != set() and len(self.records()) > 1:
            try:
                for records in self._used(steps):
                    steps.recall(records.store_id, await self.call(records.failures))
            except Exception as error:
                steps.outage = Unavailable(f"cannot read this run's steps ({describe(error)})")

    async def _recover(self, wanted: set[StepId], undos: dict[StepId, Undo]) -> dict[StepId, Undo]:
        """Replay the code for each `undo` that we lack: by its latest path, then by its earlier."""
        for follows_retried in (False, True):
            if not (missing := wanted - undos.keys()):
                break
            steps = Steps(None, frozenset(missing), follows_retried)
            try:
                await self._recall(steps)
                with doing(steps):
                    await self.play(steps)
            except Exception as error:
                if isinstance(error, Unavailable) and error not in steps.raised_again:
                    steps.outage = error
            undos = steps.undos | undos
            if steps.outage and not wanted <= undos.keys():
                raise steps.outage
            if not steps.skipped_retried:
                break
        return undos

    async def _reverse(self, undo: Undo | None) -> str | None:
        if undo is None:
            return "the code no longer reaches it, or gives it no undo"
        try:
            with doing("undo"):
                await self.call(undo)
        except Unavailable:
            raise
        except Exception as error:
            # If the cause is that the term is over, noting this is refused too, and that raises.
            return f"its undo raised {describe(error)}"[:500]
        return None


def check_finished(result: object, what: str) -> None:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise NotRun(f"{what} yields, so its work was not done: use return")
    if inspect.iscoroutine(result):
        result.close()
        raise NotRun(f"{what} returned a coroutine, so its work was not done: await it")
