"""`jsonfile:///folder?namespace=NAME`: a whole back end, kept small enough to read.

Each call locks a file, reads all the state, and writes it back if it changed. That is slow, and
a process frozen while it holds the lock blocks the rest, so use it to learn from.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import time
from pathlib import Path

from coordinator import Unavailable
from coordinator.backend import Backend, Lease, LeaseLost, Leave, Place, Record, Ticket

POLL = 0.05


class State:
    """Tickets are kept in token order. One counter gives lease ids, tokens and versions."""

    def __init__(self, text):
        stored = json.loads(text) if text else [0, {}, [], []]
        self.counter, leases, tickets, records = stored
        self.leases = {lease: end for lease, end in leases.items() if end > time.time()}
        self.tickets = [Ticket(*t[:4], bytes.fromhex(t[4])) for t in tickets if t[3] in self.leases]
        self.records = {key: Record(key, bytes.fromhex(v), version) for key, v, version in records}

    def dump(self):
        tickets = [(t.election, t.key, t.token, t.lease, t.value) for t in self.tickets]
        records = [(r.key, r.value, r.version) for r in self.records.values()]
        return json.dumps([self.counter, self.leases, tickets, records], default=bytes.hex)

    def next(self):
        self.counter += 1
        return self.counter

    def queue(self, election):
        return [ticket for ticket in self.tickets if ticket.election == election]

    def place(self, ticket):
        queue = [None, *self.queue(ticket.election)]
        return Place(queue[queue.index(ticket) - 1]) if ticket in queue else None

    def require(self, lease):
        if lease.id not in self.leases:
            raise LeaseLost(f"lease {lease.id} has ended")

    def holds(self, guard):
        if isinstance(guard, Ticket):
            return guard in self.tickets
        return self.records.get(guard.key) == guard

    def allows(self, change):
        if isinstance(change, Leave):
            return self.holds(change.ticket)
        return self.records.get(change.key) == change.replaces

    def apply(self, change):
        if isinstance(change, Leave):
            self.tickets.remove(change.ticket)
        elif change.value is None:
            del self.records[change.key]
        else:
            self.records[change.key] = Record(change.key, change.value, self.next())
            return self.records[change.key]
        return None


class JsonFileBackend(Backend):
    def __init__(self, address):
        address.allow("namespace")
        self.namespace = address.namespace(in_path=False)
        self._path = Path("/", address.path, f"{self.namespace}.json")
        self._watches = {}
        self._poller = None

    async def _step(self, action):
        try:
            return await asyncio.to_thread(self._locked, action)
        except OSError as error:
            raise Unavailable(f"cannot use {self._path}: {error.strerror}") from None

    def _locked(self, action):
        with open(self._path.parent / ".lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = self._path.read_text() if self._path.exists() else ""
            state = State(before)
            result = action(state)
            if not state.counter:
                self._path.unlink(missing_ok=True)
            elif (after := state.dump()) != before:
                self._path.with_suffix(".new").write_text(after)
                os.replace(self._path.with_suffix(".new"), self._path)
            return result

    async def grant(self, ttl):
        def grant(state):
            lease = Lease(str(state.next()), ttl)
            state.leases[lease.id] = time.time() + ttl
            return lease

        return await self._step(grant)

    async def renew(self, lease):
        def renew(state):
            state.require(lease)
            state.leases[lease.id] = time.time() + lease.ttl

        await self._step(renew)

    async def revoke(self, lease):
        await self._step(lambda state: state.leases.pop(lease.id, None))

    async def join(self, lease, joins):
        def join(state):
            state.require(lease)
            ours = {t.election: t for t in state.tickets if t.lease == lease.id}
            for each in joins:
                if (name := each.election) not in ours:
                    ours[name] = Ticket(name, lease.id, state.next(), lease.id, each.value)
                    state.tickets.append(ours[name])
            return [ours[each.election] for each in joins]

        return await self._step(join)

    async def places(self, tickets):
        return await self._step(lambda state: [state.place(ticket) for ticket in tickets])

    async def queue(self, election):
        return await self._step(lambda state: state.queue(election))

    async def elections(self):
        return await self._step(lambda state: sorted({t.election for t in state.tickets}))

    async def get(self, keys):
        return await self._step(lambda state: [state.records.get(key) for key in keys])

    async def read(self, folder):
        records = await self._step(lambda state: state.records)
        return [records[key] for key in sorted(records) if key.rpartition("/")[0] == folder]

    async def commit(self, changes, guards):
        def commit(state):
            if all(map(state.holds, guards)) and all(map(state.allows, changes)):
                return [state.apply(change) for change in changes]
            return None

        return await self._step(commit)

    def watch(self, topic, wake):
        key = object()
        self._watches[key] = wake
        self._poller = self._poller or asyncio.create_task(self._poll())
        return lambda: self._watches.pop(key, None)

    async def _poll(self):
        """One read serves every watch. Any change wakes them all: a needless wake is harmless."""
        seen, woken = None, set()
        while True:
            # Only a watch from before the read began is sure to be in place.
            watches = set(self._watches)
            with contextlib.suppress(Unavailable):
                now = await self._step(lambda state: (state.counter, state.tickets, state.records))
                for key in watches if now != seen else watches - woken:
                    if key in self._watches:
                        self._watches[key]()
                seen, woken = now, watches
            await asyncio.sleep(POLL)

    async def erase(self):
        await self._step(lambda state: setattr(state, "counter", 0))

    async def close(self):
        if self._poller:
            self._poller.cancel()
