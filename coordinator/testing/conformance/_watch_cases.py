"""Watches: a needless wake is harmless, and a missed one is not."""

import asyncio

from coordinator.backend import Leave, Queue
from coordinator.testing.conformance._harness import (
    LONG,
    SHORT,
    Harness,
    Watcher,
    cases,
    delete,
    join,
    put,
)


@cases
class WatchCases:
    async def test_a_watch_wakes_once_it_is_in_place(self, harness: Harness) -> None:
        backend, lease, live = await harness.candidate()
        gone = await join(backend, lease, "gone")
        await backend.commit([Leave(gone)], [])
        await put(backend, "f/k", b"v")
        for topic in (live, gone, Queue("e"), Queue("empty"), "f/k", "missing/folder/k"):
            await Watcher(backend, topic).woken()
        await Watcher(harness.connect(), "f/k").woken()

    async def test_a_record_watch_sees_each_change(self, harness: Harness) -> None:
        watching = harness.connect()
        watcher = await Watcher(watching, "new/folder/k").woken()
        for writer in (harness.connect(), watching):
            record = None
            for value in (b"1", b"2", b"2"):
                record = await put(writer, "new/folder/k", value, record)
                await watcher.sees(lambda: watching.get(["new/folder/k"]), [record])
            assert record
            await delete(writer, record)
            await watcher.sees(lambda: watching.get(["new/folder/k"]), [None])

    async def test_the_last_change_of_a_burst_is_seen(self, harness: Harness) -> None:
        watching, writer = harness.connect(), harness.connect()

        async def values() -> list[bytes]:
            return [record.value for record in await watching.read("f")]

        async def burst() -> None:
            record = None
            for number in range(30):
                record = await put(writer, "f/k", b"%d" % number, record)

        await asyncio.gather(Watcher(watching, "f/k").sees(values, [b"29"]), burst())

    async def test_a_queue_watch_sees_each_join_and_leave(self, harness: Harness) -> None:
        watching = harness.connect()
        watcher = await Watcher(watching, Queue("e")).woken()
        for _ in range(2):
            one, _, first = await harness.candidate()
            await watcher.sees(lambda: watching.queue("e"), [first])
            other, lease, second = await harness.candidate()
            await watcher.sees(lambda: watching.queue("e"), [first, second])
            await one.commit([Leave(first)], [])
            await watcher.sees(lambda: watching.queue("e"), [second])
            await other.revoke(lease)
            await watcher.sees(lambda: watching.queue("e"), [])

    async def test_a_ticket_watch_sees_a_leave_and_a_revocation(self, harness: Harness) -> None:
        backend, lease, left = await harness.candidate()
        revoked = await join(backend, lease, "f")
        watching = harness.connect()
        first, second = Watcher(watching, left), Watcher(watching, revoked)
        await first.woken()
        await second.woken()
        await backend.commit([Leave(left)], [])
        await join(backend, lease)
        await first.sees(lambda: watching.places([left]), [None])
        await backend.revoke(lease)
        await second.sees(lambda: watching.places([revoked]), [None])

    async def test_a_ticket_watch_sees_an_expiry_in_an_idle_store(self, harness: Harness) -> None:
        watching, backend = harness.connect(), harness.connect()
        await Watcher(watching, "f/k").woken()
        ticket = await join(backend, await backend.grant(SHORT))
        watcher = Watcher(watching, ticket)
        await asyncio.gather(
            watcher.sees(lambda: watching.places([ticket]), [None]), backend.close()
        )

    async def test_watches_of_one_topic_stop_apart(self, harness: Harness) -> None:
        watching, writer = harness.connect(), harness.connect()
        stopped, kept = Watcher(watching, "f/k"), Watcher(watching, "f/k")
        await stopped.woken()
        await kept.woken()
        stopped.stop()
        wakes = stopped.wakes
        record = await put(writer, "f/k", b"1")
        await kept.sees(lambda: watching.get(["f/k"]), [record])
        assert stopped.wakes == wakes
        kept.stop()
        again = await Watcher(watching, "f/k").woken()
        record = await put(writer, "f/k", b"2", record)
        await again.sees(lambda: watching.get(["f/k"]), [record])

    async def test_a_watch_outlives_a_lease(self, harness: Harness) -> None:
        watching, writer = harness.connect(), harness.connect()
        watcher = await Watcher(watching, "f/k").woken()
        record = None
        for _ in range(2):
            lease = await watching.grant(LONG)
            record = await put(writer, "f/k", b"v", record)
            await watcher.sees(lambda: watching.get(["f/k"]), [record])
            await watching.revoke(lease)
            record = await put(writer, "f/k", b"v", record)
            await watcher.sees(lambda: watching.get(["f/k"]), [record])
