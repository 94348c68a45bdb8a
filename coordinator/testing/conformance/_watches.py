"""Watches: a needless wake is harmless, and a missed one is not."""

import asyncio

from coordinator.backend import Leave, Queue
from coordinator.testing.conformance._bench import (
    LONG,
    SHORT,
    Bench,
    Watcher,
    case,
    delete,
    join,
    put,
)


class Watches:
    @case
    async def test_a_watch_wakes_once_it_is_in_place(self, bench: Bench) -> None:
        backend, lease, live = await bench.candidate()
        gone = await join(backend, lease, "gone")
        await backend.commit([Leave(gone)], [])
        await put(backend, "f/k", b"v")
        for topic in (live, gone, Queue("e"), Queue("empty"), "f/k", "missing/folder/k"):
            await Watcher(backend, topic).woken()
        await Watcher(bench.connect(), "f/k").woken()

    @case
    async def test_a_record_watch_sees_each_change(self, bench: Bench) -> None:
        watching = bench.connect()
        watcher = Watcher(watching, "new/folder/k")
        await watcher.woken()
        for writer in (bench.connect(), watching):
            record = None
            for value in (b"1", b"2", b"2"):
                record = await put(writer, "new/folder/k", value, record)
                await watcher.sees(lambda: watching.get(["new/folder/k"]), [record])
            assert record
            await delete(writer, record)
            await watcher.sees(lambda: watching.get(["new/folder/k"]), [None])

    @case
    async def test_the_last_change_of_a_burst_is_seen(self, bench: Bench) -> None:
        watching, writer = bench.connect(), bench.connect()

        async def values() -> list[bytes]:
            return [record.value for record in await watching.read("f")]

        async def burst() -> None:
            record = None
            for number in range(30):
                record = await put(writer, "f/k", b"%d" % number, record)

        await asyncio.gather(Watcher(watching, "f/k").sees(values, [b"29"]), burst())

    @case
    async def test_a_queue_watch_sees_each_join_and_leave(self, bench: Bench) -> None:
        watching = bench.connect()
        watcher = Watcher(watching, Queue("e"))
        await watcher.woken()
        for _ in range(2):
            one, _, first = await bench.candidate()
            await watcher.sees(lambda: watching.queue("e"), [first])
            other, lease, second = await bench.candidate()
            await watcher.sees(lambda: watching.queue("e"), [first, second])
            await one.commit([Leave(first)], [])
            await watcher.sees(lambda: watching.queue("e"), [second])
            await other.revoke(lease)
            await watcher.sees(lambda: watching.queue("e"), [])

    @case
    async def test_a_ticket_watch_sees_a_leave_and_a_revocation(self, bench: Bench) -> None:
        backend, lease, left = await bench.candidate()
        revoked = await join(backend, lease, "f")
        watching = bench.connect()
        first, second = Watcher(watching, left), Watcher(watching, revoked)
        await first.woken()
        await second.woken()
        await backend.commit([Leave(left)], [])
        await join(backend, lease)
        await first.sees(lambda: watching.places([left]), [None])
        await backend.revoke(lease)
        await second.sees(lambda: watching.places([revoked]), [None])

    @case
    async def test_a_ticket_watch_sees_an_expiry_in_an_idle_store(self, bench: Bench) -> None:
        watching, backend = bench.connect(), bench.connect()
        await Watcher(watching, "f/k").woken()
        ticket = await join(backend, await backend.grant(SHORT))
        watcher = Watcher(watching, ticket)
        await asyncio.gather(
            watcher.sees(lambda: watching.places([ticket]), [None]), backend.close()
        )

    @case
    async def test_watches_of_one_topic_stop_apart(self, bench: Bench) -> None:
        watching, writer = bench.connect(), bench.connect()
        stopped, kept = Watcher(watching, "f/k"), Watcher(watching, "f/k")
        await stopped.woken()
        await kept.woken()
        stopped.stop()
        wakes = stopped.wakes
        record = await put(writer, "f/k", b"1")
        await kept.sees(lambda: watching.get(["f/k"]), [record])
        assert stopped.wakes == wakes
        kept.stop()
        again = Watcher(watching, "f/k")
        await again.woken()
        record = await put(writer, "f/k", b"2", record)
        await again.sees(lambda: watching.get(["f/k"]), [record])

    @case
    async def test_a_watch_outlives_a_lease(self, bench: Bench) -> None:
        watching, writer = bench.connect(), bench.connect()
        watcher = Watcher(watching, "f/k")
        await watcher.woken()
        record = None
        for _ in range(2):
            lease = await watching.grant(LONG)
            record = await put(writer, "f/k", b"v", record)
            await watcher.sees(lambda: watching.get(["f/k"]), [record])
            await watching.revoke(lease)
            record = await put(writer, "f/k", b"v", record)
            await watcher.sees(lambda: watching.get(["f/k"]), [record])
