"""The fenced resource: a model behind the bad network, or the real `SqlFence` on SQLite."""

import asyncio
from dataclasses import asdict, replace
from functools import partial

import sqlalchemy

from coordinator import Unavailable
from coordinator._drills.history import Entry
from coordinator._steps import StepRefused
from coordinator.fences import SqlFence
from coordinator.fences._holder import term_of
from tests.simulation.network import BadLink

STALE, ABORTED = "stale", "aborted"


class ModelBank:
    """Each method is one transaction, which happens when its request arrives."""

    def __init__(self):
        self.ledger = []
        self._stamps = {}
        self._steps = {}
        self._aborted = set()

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
                self.ledger.append(Entry(node, stamp.token, "raise"))
        return self._stamps[stamp.election]

    def fenced(self, stamp, action, *args):
        return action(self, *args) if self.admits(stamp) else STALE

    def write(self, entry):
        self.ledger.append(entry)

    def take(self, entry, replaying):
        known = self.recorded(entry.run, entry.step)
        if not known if replaying else entry.run in self._aborted:
            return ABORTED
        if not known:
            self._steps.setdefault(entry.run, {})[entry.step] = "done"
            self.ledger.append(entry)

    def abort(self, run):
        self._aborted.add(run)
        return [step for step, state in self._steps.get(run, {}).items() if state == "done"][::-1]

    def undo(self, entry):
        if self._steps[entry.run][entry.step] == "done":
            self._steps[entry.run][entry.step] = "undone"
            self.ledger.append(replace(entry, kind="undo"))

    def note(self):
        pass


class ModelTeller:
    """One node's fence. It keeps its steps through the real `coordinator._steps`."""

    def __init__(self, node, link):
        self.fence, self.link, self._node = self, link, node

    async def raise_to(self, stamp, timeout):
        return await self._ask(ModelBank.raise_to, stamp, self._node.name)

    async def write(self, holder, entry):
        await self._fenced(term_of(holder, self), ModelBank.write, entry)

    async def once(self, run, entry):
        term, steps = term_of(run, self), run._run.steps
        with steps.taking(self, entry.step, partial(self._fenced, term, ModelBank.undo, entry)):
            if await self._fenced(term, ModelBank.take, entry, steps.replaying) == ABORTED:
                raise StepRefused(f"run {entry.run} has failed for good")

    def _ledger(self, run):
        return _Ledger(partial(self._fenced, run.term), run.key)

    async def _fenced(self, term, action, *args):
        # The kindest client: it looks at the clock at the last moment. That is not enough.
        term.check()
        if (result := await self._ask(ModelBank.fenced, term.stamp, action, *args)) == STALE:
            raise term.refused("the bank")
        return result

    async def _ask(self, method, *args):
        try:
            async with asyncio.timeout(self._node.ttl):
                return await self.link._ask(method, *args)
        except TimeoutError:
            raise Unavailable("the bank did not answer") from None


class _Ledger:
    def __init__(self, fenced, run):
        self.abort = partial(fenced, ModelBank.abort, run)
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
                Entry(*row) for row in tx.exec_driver_sql("SELECT * FROM ledger ORDER BY rowid")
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

    async def once(self, run, entry):
        undo = partial(_insert, replace(entry, kind="undo"))
        await asyncio.to_thread(
            self.fence.once, run, entry.step, partial(_insert, entry), undo=undo
        )


def _insert(entry, tx, value=None):
    insert = sqlalchemy.text("INSERT INTO ledger VALUES (:node, :token, :kind, :run, :step)")
    tx.execute(insert, asdict(entry))
