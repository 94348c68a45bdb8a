"""The fenced resource: a model behind the bad network, or the real `SqlFence` on SQLite."""

import asyncio
from dataclasses import asdict, replace
from functools import partial

import sqlalchemy

from coordinator import Unavailable
from coordinator._drills.observations import LedgerEntry
from coordinator._steps.driver import FenceWithSteps
from coordinator._steps.passes import StepRefused
from coordinator.fences import SqlFence
from coordinator.fences._holder import is_replay, term_of
from tests.simulation.network import BadLink

STALE, ABORTED, DECLINED = "stale", "aborted", "declined"


class CardDeclined(Exception):
    """Fails one step, and the task falls back on another."""


class ModelBank:
    """Each method is one transaction, which happens when its request arrives."""

    def __init__(self):
        self.ledger = []
        self._stamps = {}
        self._steps = {}
        self._failures = {}
        self._aborted = set()
        self._reruns = set()
        self._reopened = {}

    def connect(self, node):
        return ModelTeller(node, BadLink(node.process, self, node.ttl, node.trace))

    def for_operator(self):
        return self

    def read(self):
        return self.ledger

    async def adopt(self, stamp, timeout):
        held = self._stamps.get(stamp.election, stamp)
        self._stamps[stamp.election] = replace(stamp, token=max(stamp.token, held.token))
        await asyncio.sleep(0.02)
        return replace(stamp, token=max(stamp.token, held.token))

    def step(self, method, *args):
        return method(self, *args)

    def admits(self, stamp):
        return stamp == self._stamps[stamp.election]

    def recorded(self, run, step):
        return step in self._steps.get(run, ())

    def raise_to(self, stamp, node):
        if stamp.may_replace(self._stamps.get(stamp.election)):
            self._stamps[stamp.election] = stamp
            if not stamp.election.endswith("@1"):  # Of two shards, only the first is judged.
                self.ledger.append(LedgerEntry(node, stamp.token, "raise"))
        return self._stamps[stamp.election]

    def fenced(self, stamp, action, run, sent, *args):
        if not self.admits(stamp):
            return STALE
        # A real transaction that may yet commit holds its run's row, so none is overtaken.
        if sent < self._reopened.get(run, 0):
            return ABORTED
        if action is ModelBank.reopen:
            self._reopened[run] = sent
        return action(self, *args)

    def write(self, entry):
        self.ledger.append(entry)

    def take(self, entry, replaying, declines, failures):
        known = self.recorded(entry.run, entry.step)
        if not known if replaying else entry.run in self._aborted:
            return ABORTED
        if declines and not known:
            return DECLINED
        self._failures.setdefault(entry.run, {}).update({each.step: each for each in failures})
        if not known:
            self._steps.setdefault(entry.run, {})[entry.step] = "done"
            self.ledger.append(entry)

    def failures(self, run):
        return list(self._failures.get(run, {}).values())

    def retry(self, run):
        self._failures[run] = {f.step: replace(f, retried=True) for f in self.failures(run)}

    def reopen(self, run, rerun):
        steps = self._steps.get(run, {})
        if rerun not in self._reruns:
            self._reruns.add(rerun)
            steps = {step: state for step, state in steps.items() if state != "undone"}
            self._steps[run] = steps if run in self._aborted else self.without_undos(steps)
            self._aborted.discard(run)
        return any(state != "undone" for state in steps.values())

    def without_undos(self, steps):
        return dict.fromkeys(steps, "kept")

    def abort(self, run):
        self._aborted.add(run)
        return [step for step, state in self._steps.get(run, {}).items() if state == "done"][::-1]

    def undo(self, entry):
        if self._steps[entry.run][entry.step] == "done":
            self._steps[entry.run][entry.step] = "undone"
            self.ledger.append(replace(entry, kind="undo"))

    def note(self):
        pass


class ModelTeller(FenceWithSteps):
    """One node's fence. It keeps its steps through the real `coordinator._steps`."""

    def __init__(self, node, link):
        self.fence, self.link, self._node = self, link, node

    async def raise_to(self, stamp, timeout):
        return await self._ask(ModelBank.raise_to, stamp, self._node.name)

    async def write(self, holder, entry):
        term = term_of(holder, self)
        if not is_replay(holder):
            await self._fenced(term, None, ModelBank.write, entry)

    async def once(self, run, entry, declines=False):
        fenced, steps = partial(self._fenced, term_of(run, self), run.key), run._run.steps
        with steps.taking(id(self), entry.step, partial(fenced, ModelBank.undo, entry)):
            if steps.closed and run.term.active:
                raise StepRefused(f"this attempt at {entry.run} has ended")
            if id(self) not in steps.recalled and (run.attempt > 1 or steps.stores is None):
                steps.recall(id(self), await fenced(ModelBank.failures, run.key))
            steps.follow(entry.step)
            failures = steps.unrecorded()
            answer = await fenced(ModelBank.take, entry, steps.replaying, declines, failures)
            if answer == ABORTED:
                raise StepRefused(f"run {entry.run} has failed for good")
            if answer == DECLINED:
                raise CardDeclined
            steps.committed(failures)

    def _step_store(self, run):
        return _StepStore(id(self), partial(self._fenced, run.term, run.key), run.key)

    async def _fenced(self, term, run, action, *args):
        # The kindest client: it looks at the clock at the last moment. That is not enough.
        term.check()
        sent = next(self._node.world.count)
        result = await self._ask(ModelBank.fenced, term.stamp, action, run, sent, *args)
        if result == STALE:
            raise term.refused("the bank")
        return result

    async def _ask(self, method, *args):
        try:
            async with asyncio.timeout(self._node.ttl):
                return await self.link._ask(method, *args)
        except TimeoutError:
            raise Unavailable("the bank did not answer") from None


class _StepStore:
    def __init__(self, store_id, fenced, run):
        self.store_id = store_id
        self.retry = partial(fenced, ModelBank.retry, run)
        self.abort = partial(fenced, ModelBank.abort, run)
        self.reopen = partial(fenced, ModelBank.reopen, run)
        self._fenced = fenced

    async def note(self, step, problem):
        await self._fenced(ModelBank.note)


class SqliteBank:
    """No pause falls inside a transaction: on SQLite that would block everybody, in real time."""

    def __init__(self, path):
        self._url = f"sqlite:///{path}"
        self._engine = sqlalchemy.create_engine(self._url)
        self._fences = []
        with self._engine.begin() as tx:
            tx.exec_driver_sql("CREATE TABLE ledger (node, token, kind, run, step)")

    def connect(self, node):
        return SqlTeller(self.for_operator())

    def for_operator(self):
        self._fences.append(SqlFence(self._url))
        return self._fences[-1]

    def read(self):
        with self._engine.begin() as tx:
            return [
                LedgerEntry(*row)
                for row in tx.exec_driver_sql("SELECT * FROM ledger ORDER BY rowid")
            ]

    def close(self):
        self._engine.dispose()
        for fence in self._fences:
            fence.close()


class SqlTeller:
    link = None

    def __init__(self, fence):
        self.fence = fence

    async def write(self, holder, entry):
        def write():
            with self.fence.transaction(holder) as tx:
                _insert(entry, tx)

        await asyncio.to_thread(write)

    async def once(self, run, entry, declines=False):
        def take(tx):
            _insert(entry, tx)
            if declines:
                raise CardDeclined

        undo = partial(_insert, replace(entry, kind="undo"))
        await asyncio.to_thread(self.fence.once, run, entry.step, take, undo=undo)


def _insert(entry, tx, value=None):
    insert = sqlalchemy.text("INSERT INTO ledger VALUES (:node, :token, :kind, :run, :step)")
    tx.execute(insert, asdict(entry))
