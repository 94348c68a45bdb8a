"""What is particular to PostgreSQL: poolers, advisory locks, roles, TLS and stalled clients."""

import asyncio
import time
from pathlib import Path

import psycopg
import pytest

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import Postgres
from coordinator.backend import LeaseLost, Write
from coordinator.fences import SqlFence
from coordinator.testing import conformance
from coordinator_backends.sql import postgresql as module
from tests.support import wait_for
from tests.support.certs import Authority
from tests.support.servers import PgBouncer
from tests.support.stores import (
    LONG,
    SHORT,
    Switch,
    Watcher,
    connect,
    findings,
    gone,
    join,
    on_a_loop,
    put,
)


@pytest.fixture(scope="session")
def bouncer(postgresql):
    with PgBouncer(postgresql) as bouncer:
        yield bouncer.database_url()


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    """A server on which `app` needs TLS and a password, and `certified` a certificate."""
    authority = Authority(tmp_path_factory.mktemp("certs"))
    issued = authority.issue("server", hosts=("127.0.0.1",))
    hba = [
        "hostssl all app 127.0.0.1/32 scram-sha-256",
        "hostssl all certified 127.0.0.1/32 cert",
        "host all app,certified 127.0.0.1/32 reject",
    ]
    with Postgres(settings={"password_encryption": "scram-sha-256"}) as server:
        sql(
            server.database_url(),
            "CREATE ROLE app LOGIN PASSWORD 's3cr:t'; CREATE ROLE certified LOGIN;"
            "GRANT ALL ON SCHEMA public TO app",
        )
        server.stop()
        files = {"cert": issued.cert, "key": issued.key, "ca": authority.ca}
        for name, file in files.items():
            server.settings[f"ssl_{name}_file"] = server.write(name, Path(file).read_text())
        server.settings["ssl"], server.hba = "on", hba
        server.start()
        yield server, authority


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


class TestBehindPgBouncer(conformance.Conformance):
    @pytest.fixture
    def store_at(self, bouncer):
        return lambda namespace: f"{bouncer}?namespace={namespace}"


@on_a_loop
async def test_a_notification_wakes_a_watch_without_a_poll(postgresql, namespace, monkeypatch):
    monkeypatch.setattr(module.PostgresBackend, "_poll_interval", lambda *_: 3600)
    backend, writer = connect(postgresql.url(namespace)), connect(postgresql.url(namespace))
    watcher, record = Watcher(backend, "f/k"), None
    for _ in range(3):
        record = await put(writer, "f/k", b"v", record)
        await watcher.sees(lambda: backend.get(["f/k"]), [record])


@on_a_loop
async def test_tables_are_made_by_the_first_write_of_many_and_by_no_read(database):
    backends = [connect(database) for _ in range(5)]
    assert await backends[0].elections() == []
    assert sql(database, "SELECT to_regclass('coordinator_store_format')") == [(None,)]
    leases = await asyncio.gather(*(backend.grant(LONG) for backend in backends))
    tickets = await asyncio.gather(*map(join, backends, leases))
    assert len({ticket.token for ticket in tickets}) == 5
    sql(database, "UPDATE coordinator_store_format SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        await connect(database).elections()


@on_a_loop
async def test_a_connection_that_the_server_found_idle_is_replaced_unnoticed(database):
    name = database.rpartition("/")[2]
    backend = connect(f"{database}?options=-cidle_session_timeout%3D500")
    record = await put(backend, "f/k", b"v")
    others = f"SELECT 1 FROM pg_stat_activity WHERE datname = '{name}' AND pid <> pg_backend_pid()"
    wait_for(lambda: not sql(database, others))
    await put(backend, "f/k", b"w", record)


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
@on_a_loop
async def test_one_writer_wins_whatever_the_default_isolation(database, level):
    name = database.rpartition("/")[2]
    sql(database, f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
    backends = [connect(database) for _ in range(4)]
    record = await put(backends[0], "f/k", b"")
    for _ in range(10):
        race = (backend.commit([Write("f/k", b"v", record)], []) for backend in backends)
        ((record,),) = filter(None, await asyncio.gather(*race))


@pytest.mark.parametrize("moment", ["as it sends", "before the reply"])
@on_a_loop
async def test_a_client_cut_in_mid_commit_holds_no_lock(postgresql, namespace, moment):
    url = postgresql.url(namespace)
    other = connect(url)
    async with Switch(postgresql.members[0].port) as switch:
        victim = connect(url.replace(postgresql.hosts(), f"127.0.0.1:{switch.port}"))
        ticket = await join(victim, await victim.grant(LONG))
        # The first is in the middle of our message, and the second the server's first answer.
        switch.cut_at(b"f/doomed" if moment == "as it sends" else b"NOTIFY\0")
        commit = asyncio.create_task(victim.commit([Write("f/doomed", b"x" * 400_000, None)], []))
        await switch.silenced.wait()
        await put(other, "f/other", b"v")
        assert (await join(other, await other.grant(LONG))).token > ticket.token
        assert not commit.done()
        commit.cancel()


@on_a_loop
async def test_a_renewal_does_not_wait_for_the_namespaces_lock(database):
    backend = connect(database)
    lease = await backend.grant(LONG)
    with psycopg.connect(database) as blocker:
        blocker.execute("SELECT FROM coordinator_store_namespaces FOR UPDATE")
        writes = asyncio.gather(*(put(backend, f"f/{n}", b"") for n in range(10)))
        await asyncio.sleep(0)
        await backend.renew(lease)
        assert not writes.done()
    await writes


@on_a_loop
async def test_an_expiry_that_races_a_renewal_loses(database):
    """The renewal was in time, but has not committed when somebody finds the lease overdue."""
    backend = connect(database)
    ticket = await join(backend, await backend.grant(LONG))
    sql(database, "UPDATE coordinator_store_leases SET expires = 1")
    with psycopg.connect(database) as renewal:
        renewal.execute("UPDATE coordinator_store_leases SET expires = 9e18")
        queue = asyncio.create_task(backend.queue("e"))
        waiting = """SELECT 1 FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event_type = 'Lock'"""
        await asyncio.to_thread(wait_for, lambda: sql(database, waiting))
    assert await queue == [ticket]


@on_a_loop
async def test_an_advisory_lease_ends_with_its_connection(database):
    url = f"{database}?liveness=advisory"
    holder, onlooker = connect(url), connect(database)
    lease = await holder.grant(3600)
    ticket = await join(holder, lease)
    await holder.renew(lease)
    assert await onlooker.queue("e") == await holder.queue("e") == [ticket]
    leaving = asyncio.create_task(gone(onlooker, ticket))
    sql(
        database,
        """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_database d ON d.oid = database
        WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND datname = current_database()""",
    )
    await leaving
    with pytest.raises(LeaseLost):
        await holder.renew(lease)
    ticket = await join(holder, await holder.grant(3600))
    await holder.close()
    await gone(onlooker, ticket)
    assert "promise 3" in (await findings(url))["liveness"].detail


@on_a_loop
async def test_an_advisory_lease_still_expires_if_its_holder_is_frozen(postgresql, namespace):
    url = f"{postgresql.url(namespace)}&liveness=advisory"
    holder, promised = connect(url), time.monotonic() + SHORT
    ticket = await join(holder, await holder.grant(SHORT))
    assert await gone(connect(url), ticket) >= promised


@on_a_loop
async def test_advisory_behind_pgbouncer_is_a_plain_lease_and_says_so(bouncer, namespace, caplog):
    url = f"{bouncer}?namespace={namespace}&liveness=advisory"
    holder, onlooker = connect(url), connect(url)
    ticket = await join(holder, await holder.grant(LONG))
    # Sooner or later one of these gets the session that would have held the lock.
    for _ in range(12):
        assert await onlooker.queue("e") == [ticket]
    finding = (await findings(url))["liveness"]
    assert finding.level == "warning"
    assert "PgBouncer" in finding.detail
    assert finding.detail in caplog.text


def test_the_store_and_a_fence_share_a_database(database):
    bank = SqlFence(database)
    with Coordinator(database, ttl=LONG) as co:
        term = co.election("e", fences=[bank]).wait(60)
        with bank.transaction(term) as tx:
            tx.exec_driver_sql("CREATE TABLE paid AS SELECT 1")
            term.state.put("inside", True)
        assert term.state.get("inside")
    bank.close()
    assert sql(database, "TABLE paid") == [(1,)]


@on_a_loop
async def test_doctor_names_unsafe_settings(postgresql):
    found = await findings(postgresql.url())
    assert {name for name, it in found.items() if it.level != "ok"} == {"durability"}
    assert found["durability"].advice == "set fsync = on"


@on_a_loop
async def test_a_read_only_server_is_passed_over(postgresql, database):
    name = database.rpartition("/")[2]
    sql(database, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with pytest.raises(Unavailable, match="read-only"):
        await connect(database).elections()


def test_a_unix_socket_and_a_login_in_libpqs_options():
    with Postgres(settings={"unix_socket_directories": "."}, hba=["local all all md5"]) as server:
        member = server.members[0]
        login = f"user={server.user}&password={server.password}&dbname=postgres"
        where = f"host={member.data}&port={member.port}&target_session_attrs=read-write"
        with Coordinator(f"postgresql://?{login}&{where}") as co, Coordinator(server.url()) as tcp:
            term = co.election("e").wait(30)
            assert tcp.observe("e").leader().token == term.token


@on_a_loop
async def test_tls_passwords_and_client_certificates(secured, tmp_path, monkeypatch):
    server, authority = secured
    at = f"{server.hosts()}/postgres"
    await put(connect(f"postgresql://app:s3cr%3At@{at}?ca={authority.ca}"), "f/k", b"v")
    (tmp_path / "password").write_text("s3cr:t\r\n")
    libpq = f"sslmode=verify-full&sslrootcert={authority.ca}&password_file={tmp_path}/password"
    assert await connect(f"postgresql://app@{at}?{libpq}").read("f")
    monkeypatch.setenv("COORDINATOR_PASSWORD", "s3cr:t")
    elsewhere = f"postgresql://app@{at.replace('127.0.0.1', 'localhost')}?ca={authority.ca}"
    assert await connect(f"{elsewhere}&verify_hostname=false").read("f")
    with pytest.raises(ConfigError, match="does not match host name"):
        await connect(elsewhere).read("f")

    client = authority.issue("certified")
    Path(client.key).chmod(0o600)
    url = f"postgresql://certified@{at}?ca={authority.ca}&cert={client.cert}&key={client.key}"
    with pytest.raises(ConfigError, match="the user needs SELECT"):
        await connect(url).read("f")
    tables = "ALL TABLES IN SCHEMA public"
    sql(server.database_url(), f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO certified")
    backend = connect(url)
    await join(backend, await backend.grant(LONG))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("app:hunter2@{}/postgres", "the user and the password"),
        ("app@{}/postgres", "the user and the password"),
        ("stranger:hunter2@{}/postgres", "the user and the password"),
        ("app:s3cr%3At@{}/typo", "the database's name"),
        ("app:hunter2@{}/postgres?tls=false", "pg_hba.conf"),
        ("app:hunter2@{}/postgres?tls=true", "TLS options"),
        ("app:hunter2@{}/postgres?ca=missing.pem", "TLS options"),
        ("app:hunter2@{}/postgres?sslmode=sure", "the URL's options"),
        ("app:hunter2@{}/postgres?connect_timeout=soon", "the URL's options"),
        ("app:hunter2@{}/postgres?tls=true&sslmode=disable", "not both"),
        ("app:hunter2@{}/postgres?target_session_attrs=any", "a standby"),
        ("app:hunter2@{}/postgres?host=/tmp", "not both"),
        ("app:hunter2@/postgres", "Unix socket"),
        ("app:hunter2@/postgres?host=", "names no host"),
        ("app:hunter2@/postgres?host=/tmp&port=x", "one port"),
        ("app:hunter2@{}/postgres?liveness=quick", "liveness=advisory"),
    ],
)
@on_a_loop
async def test_what_a_person_must_mend_is_a_config_error(secured, url, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        await connect(f"postgresql://{url.format(secured[0].hosts())}").grant(LONG)
    assert "hunter2" not in str(caught.value)
