"""Versioned records, atomic commits, and the life of a connection."""

import asyncio

import pytest

from coordinator._errors import ConfigError
from coordinator.backend import MAX_BATCH, MAX_BYTES, Change, Guard, Leave, Write
from coordinator.testing.conformance._harness import (
    LONG,
    Harness,
    cases,
    delete,
    join,
    open_url,
    put,
)


@cases
class RecordCases:
    async def test_a_record_is_created_replaced_and_deleted(self, harness: Harness) -> None:
        writer, reader = harness.connect(), harness.connect()
        assert await reader.get(["f/k"]) == [None]
        record = None
        for value in (b"", bytes(range(256)), b"same", b"same"):
            record = await put(writer, "f/k", value, record)
            assert (record.key, record.value) == ("f/k", value)
            assert await reader.get(["f/missing", "f/k", "missing/k"]) == [None, record, None]
            assert await reader.read("f") == [record]
        assert record
        await delete(reader, record)
        assert await writer.get(["f/k"]) == [None]
        assert await writer.read("f") == []

    async def test_a_version_never_recurs(self, harness: Harness) -> None:
        backend = harness.connect()
        past = []
        for _ in range(3):
            past.append(await put(backend, "f/k", b"same"))
            past.append(await put(backend, "f/k", b"same", past[-1]))
            await delete(backend, past[-1])
        for replacing in (False, True):
            current = await put(backend, "f/k", b"same", past[-1] if replacing else None)
            for stale in past:
                assert await backend.commit([Write("f/k", b"x", stale)], []) is None
                assert await backend.commit([Write("f/k", None, stale)], []) is None
                assert await backend.commit([Write("f/other", b"x", None)], [stale]) is None
            past.append(current)
        assert len({record.version for record in past}) == len(past)

    async def test_any_connection_can_use_a_version(self, harness: Harness) -> None:
        record = await put(harness.connect(), "f/k", b"1")
        await put(harness.connect(), "f/other", b"1")
        assert await harness.connect().commit([Write("f/third", b"1", None)], [record])
        await put(harness.connect(), "f/k", b"2", record)

    async def test_a_folder_lists_its_own_records_in_order(self, harness: Harness) -> None:
        backend = harness.connect()
        names = ["b", "B", "a", "a.b", "a-b", "a_b", "%41", "@", "~", "-", "10", "9"]
        beside = ["a_b/sub/k", "a_b0/k", "a_b.c/k", "axb/k", "A_B/k", "a_/k", "a%/k", "a/a_b/k"]
        keys = [f"a_b/{name}" for name in names]
        written = await backend.commit([Write(k, k.encode(), None) for k in keys + beside], [])
        assert written and [record and record.key for record in written] == keys + beside
        found = await backend.read("a_b")
        assert [(r.key, r.value) for r in found] == [(key, key.encode()) for key in sorted(keys)]
        for key in beside:
            assert [r.key for r in await backend.read(key.rpartition("/")[0])] == [key]
        assert await backend.read("a") == []
        assert await backend.read("missing/folder") == []

    async def test_records_and_tickets_do_not_mix(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate()
        record = await put(backend, "elections/e/k", b"v")
        assert await backend.queue("e") == [ticket]
        assert await backend.read("elections/e") == [record]
        await backend.revoke(lease)
        assert await backend.get([record.key]) == [record]

    async def test_one_failed_condition_stops_the_whole_commit(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate()
        gone = await join(backend, lease, "gone")
        await backend.commit([Leave(gone)], [])
        stale = await put(backend, "f/changed", b"1")
        changed = await put(backend, "f/changed", b"2", stale)
        deleted = await put(backend, "f/deleted", b"1")
        await delete(backend, deleted)
        kept = await put(backend, "f/kept", b"1")
        good: list[Change] = [
            Write("g/new", b"x", None),
            Write("f/kept", None, kept),
            Leave(ticket),
        ]
        bad: list[tuple[list[Change], list[Guard]]] = [
            ([Write("f/changed", b"x", None)], []),
            ([Write("f/changed", b"x", stale)], []),
            ([Write("f/changed", None, stale)], []),
            ([Write("f/deleted", b"x", deleted)], []),
            ([Write("f/deleted", None, deleted)], []),
            ([Leave(gone)], []),
            ([], [stale]),
            ([], [deleted]),
            ([], [changed, gone]),
        ]
        for changes, guards in bad:
            assert await backend.commit(good + changes, guards) is None, (changes, guards)
            assert await backend.read("f") == [changed, kept]
            assert await backend.read("g") == []
            assert await backend.queue("e") == [ticket]
        written = await backend.commit(good, [changed])
        assert written == [*await backend.read("g"), None, None]
        assert await backend.read("f") == [changed], "a guard must leave its record as it was"
        assert await backend.queue("e") == []

    async def test_a_ticket_guards_until_its_lease_ends(self, harness: Harness) -> None:
        backend, lease, ticket = await harness.candidate()
        other = harness.connect()
        assert await backend.commit([Write("f/own", b"1", None)], [ticket])
        assert await other.commit([Write("f/other", b"1", None)], [ticket])
        await backend.revoke(lease)
        for connection in (backend, other):
            assert await connection.commit([Write("f/late", b"1", None)], [ticket]) is None

    async def test_of_racing_writers_exactly_one_wins(self, harness: Harness) -> None:
        backends = [harness.connect() for _ in range(3)] * 2
        record = None
        for _ in range(5):
            racing = (
                backend.commit([Write("f/k", b"%d" % number, record)], [])
                for number, backend in enumerate(backends)
            )
            (won,) = filter(None, await asyncio.gather(*racing))
            assert await backends[0].get(["f/k"]) == won
            record = won[0]

    async def test_commits_that_guard_against_each_other_do_not_both_win(
        self, harness: Harness
    ) -> None:
        one, other = harness.connect(), harness.connect()
        leases = await one.grant(LONG), await other.grant(LONG)
        for number in range(5):
            x, y = await put(one, f"f/x{number}", b"1"), await put(other, f"f/y{number}", b"1")
            results = await asyncio.gather(
                one.commit([Write(x.key, b"2", x)], [y]), other.commit([Write(y.key, b"2", y)], [x])
            )
            assert results.count(None) == 1
            a, b = await join(one, leases[0]), await join(other, leases[1])
            results = await asyncio.gather(
                one.commit([Leave(b)], [a]), other.commit([Leave(a)], [b])
            )
            assert results.count(None) == 1

    async def test_a_cancelled_commit_is_all_or_nothing(self, harness: Harness) -> None:
        backend = harness.connect()
        await backend.read("f")
        for number, delay in enumerate((0, 0, 0.0002, 0.0005, 0.001, 0.002, 0.004, 0.008)):
            writes = [Write(f"f{number}/{name}", b"first", None) for name in "ab"]
            committing = asyncio.ensure_future(backend.commit(writes, []))
            await asyncio.sleep(delay)
            committing.cancel()
            await asyncio.wait([committing])
            await backend.commit([Write(write.key, b"second", None) for write in writes], [])
            a, b = await backend.read(f"f{number}")
            assert a.value == b.value

    async def test_the_largest_calls_fit(self, harness: Harness) -> None:
        backend, _, ticket = await harness.candidate()
        keys = [f"{'d' * 500}/{'e' * 500}/{number:022}" for number in range(MAX_BATCH - 1)]
        value = b"x" * (MAX_BYTES // len(keys))
        written = await backend.commit([Write(key, value, None) for key in keys], [ticket])
        assert written and await backend.get(keys) == written
        assert await backend.commit([Write(r.key, value, r) for r in written if r], [ticket])
        big = [await put(backend, f"big/{number}", bytes(MAX_BYTES)) for number in range(10)]
        assert await backend.get([record.key for record in big]) == big
        assert await backend.read("big") == big

    async def test_a_folder_may_hold_many_batches(self, harness: Harness) -> None:
        backend = harness.connect()
        keys = [f"f/{number:04}" for number in range(11 * MAX_BATCH)]
        for start in range(0, len(keys), MAX_BATCH):
            batch = keys[start : start + MAX_BATCH]
            assert await backend.commit([Write(key, b"v", None) for key in batch], [])
        assert [record.key for record in await backend.read("f")] == keys


@cases
class ConnectionCases:
    async def test_an_empty_namespace_reads_as_empty(self, harness: Harness) -> None:
        backend = harness.connect()
        assert backend.namespace == harness.namespace
        assert await backend.elections() == []
        assert await backend.queue("e") == []
        assert await backend.read("f") == []

    async def test_namespaces_are_apart_and_erased_apart(self, harness: Harness) -> None:
        backend, _, ticket = await harness.candidate()
        record = await put(backend, "f/deep/k", b"mine")
        other = harness.connect(harness.namespace + "x")
        assert (await other.elections(), await other.get([record.key])) == ([], [None])
        theirs = await join(other, await other.grant(LONG))
        kept = await put(other, record.key, b"theirs")
        assert await backend.queue("e") == [ticket]
        await harness.connect().erase()
        assert (await backend.elections(), await backend.read("f/deep")) == ([], [])
        assert (await other.queue("e"), await other.read("f/deep")) == ([theirs], [kept])

    async def test_an_unknown_option_is_refused(self, harness: Harness) -> None:
        url = harness.store(harness.namespace)
        if isinstance(url, str):
            with pytest.raises(ConfigError, match="no_such_option"):
                backend = open_url(f"{url}{'&' if '?' in url else '?'}no_such_option=1")
                harness.cleanup.push_async_callback(backend.close)
                await backend.elections()
        else:
            await url.close()

    async def test_closing_is_safe_unused_and_twice(self, harness: Harness) -> None:
        await harness.connect().close()
        backend = harness.connect()
        tasks = asyncio.all_tasks()
        backend.watch("f/k", lambda: None)
        await backend.renew(await backend.grant(LONG))
        await backend.close()
        await backend.close()
        if left := asyncio.all_tasks() - tasks:
            _, pending = await asyncio.wait(left, timeout=5)
            assert not pending, "close left tasks running"

    async def test_findings_that_are_not_ok_give_advice(self, harness: Harness) -> None:
        for finding in await harness.connect().inspect():
            assert finding.check and finding.detail
            assert finding.level == "ok" or (finding.level == "warning" and finding.advice)
