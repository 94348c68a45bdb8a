"""What is particular to MySQL: its defaults, accounts, TLS, replicas and stalled clients."""

import asyncio
import contextlib
import secrets
from pathlib import Path

import pymysql
import pytest
from sqlalchemy import make_url

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._servers import MySql
from coordinator.backend import Write
from coordinator.fences import SqlFence
from tests.support import wait_for
from tests.support.certs import Authority
from tests.support.stores import LONG, Switch, connect, findings, join, on_a_loop, put


@contextlib.contextmanager
def session(url):
    """A function that runs a statement, in autocommit."""
    url = make_url(url)
    login = url.translate_connect_args(username="user")
    with pymysql.connect(**login, autocommit=True, ssl_disabled=True) as db:

        def run(statement):
            cursor = db.cursor()
            cursor.execute(statement)
            return list(cursor.fetchall())

        yield run


@pytest.fixture
def sql(mysql_database):
    with session(mysql_database) as run:
        yield run


def others(sql, condition="TRUE"):
    return sql(
        "SELECT id FROM information_schema.processlist "
        f"WHERE db = DATABASE() AND id <> CONNECTION_ID() AND {condition}"
    )


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A server with awkward defaults, on which `app` needs TLS, and `certified` a certificate."""
    authority = Authority(tmp_path_factory.mktemp("certs"))
    issued = authority.issue("server", hosts=("127.0.0.1",))
    settings = {
        "transaction-isolation": "SERIALIZABLE",
        "default-storage-engine": "MyISAM",
        "sql-mode": "NO_BACKSLASH_ESCAPES",
        "autocommit": "OFF",
        "default-time-zone": "-07:00",
        "innodb-flush-log-at-trx-commit": 1,
    }
    with MySql(settings=settings) as server:
        with session(server.database_url()) as sql:
            sql("CREATE USER app IDENTIFIED BY 's3cr:t' REQUIRE SSL")
            sql("CREATE USER certified REQUIRE X509")
            sql("CREATE USER here@localhost IDENTIFIED BY 'local'")
            sql("GRANT ALL ON coordinator.* TO app, here@localhost")
            sql("GRANT SELECT ON coordinator.* TO certified")
        server.stop()
        for name, file in {"cert": issued.cert, "key": issued.key, "ca": authority.ca}.items():
            server.settings[f"ssl-{name}"] = server.write(name, Path(file).read_text())
        server.start()
        yield server, authority


@on_a_loop
async def test_tables_are_made_by_the_first_write_of_many_and_by_no_read(mysql_database, sql):
    backends = [connect(mysql_database) for _ in range(5)]
    assert await backends[0].elections() == []
    assert sql("SHOW TABLES") == []
    leases = await asyncio.gather(*(backend.grant(LONG) for backend in backends))
    tickets = await asyncio.gather(*map(join, backends, leases))
    assert len({ticket.token for ticket in tickets}) == 5
    sql("UPDATE coordinator_store_format SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        await connect(mysql_database).elections()


@on_a_loop
async def test_a_table_without_transactions_is_named(mysql_database, sql):
    await put(connect(mysql_database), "f/k", b"v")
    sql("ALTER TABLE coordinator_store_namespaces ENGINE=MyISAM")
    with pytest.raises(ConfigError, match=r"coordinator_store_namespaces .* is MyISAM"):
        await connect(mysql_database).grant(LONG)


@on_a_loop
async def test_namespaces_that_differ_in_case_are_apart(mysql, namespace):
    await put(connect(mysql.url(namespace)), "f/k", b"v")
    assert await connect(mysql.url(namespace.upper())).get(["f/k"]) == [None]


@on_a_loop
async def test_a_connection_that_the_server_found_idle_is_replaced_unnoticed(mysql_database, sql):
    backend = connect(mysql_database)
    record = await put(backend, "f/k", b"v")
    ((idle,),) = wait_for(lambda: others(sql, "time >= 2"))
    sql(f"KILL {idle}")
    wait_for(lambda: not others(sql))
    await put(backend, "f/k", b"w", record)


@pytest.mark.parametrize("moment", ["as it sends", "before the reply", "after an error"])
@on_a_loop
async def test_a_client_cut_in_mid_commit_holds_no_lock(mysql, mysql_database, sql, moment):
    other = connect(mysql_database)
    async with Switch(mysql.members[0].port) as switch:
        victim = connect(mysql_database.replace(mysql.hosts(), f"127.0.0.1:{switch.port}"))
        ticket = await join(victim, await victim.grant(LONG))
        await victim.get(["f/k"])
        if moment == "after an error":
            sql("ALTER TABLE coordinator_store_records ADD CONSTRAINT unlucky CHECK (value <> 'x')")
        # In the middle of our message, in the server's first answer, and in its error.
        markers = {"as it sends": b"f/doomed", "before the reply": b"Rows matched"}
        switch.cut_at(markers.get(moment, b"unlucky"))
        commit = asyncio.create_task(victim.commit([Write("f/doomed", b"x", None)], []))
        await switch.silenced.wait()
        await put(other, "f/other", b"v")
        assert (await join(other, await other.grant(LONG))).token > ticket.token
        assert not commit.done()
        commit.cancel()


@on_a_loop
async def test_a_renewal_does_not_wait_for_the_namespaces_lock(mysql_database, sql):
    backend = connect(mysql_database)
    lease = await backend.grant(LONG)
    sql("BEGIN")
    sql("SELECT 1 FROM coordinator_store_namespaces FOR UPDATE")
    writes = asyncio.gather(*(put(backend, f"f/{n}", b"") for n in range(10)))
    await asyncio.sleep(0)
    await backend.renew(lease)
    assert not writes.done()
    sql("COMMIT")
    await writes


@on_a_loop
async def test_an_expiry_that_races_a_renewal_loses(mysql_database, sql):
    """The renewal was in time, but has not committed when somebody finds the lease overdue."""
    backend = connect(mysql_database)
    ticket = await join(backend, await backend.grant(LONG))
    sql("UPDATE coordinator_store_leases SET expires = 1")
    sql("BEGIN")
    sql("UPDATE coordinator_store_leases SET expires = 9e18")
    queue = asyncio.create_task(backend.queue("e"))
    await asyncio.to_thread(wait_for, lambda: others(sql, "command = 'Query' AND time >= 1"))
    sql("COMMIT")
    assert await queue == [ticket]


@on_a_loop
async def test_doctor_names_unsafe_settings(mysql, odd):
    found = await findings(mysql.url())
    assert {name for name, it in found.items() if it.level != "ok"} == {"durability"}
    assert found["durability"].advice == "set innodb_flush_log_at_trx_commit to 1"
    assert {it.level for it in (await findings(odd[0].url())).values()} == {"ok"}


@on_a_loop
async def test_one_writer_wins_whatever_the_servers_defaults(odd, namespace):
    backends = [connect(odd[0].url(namespace)) for _ in range(4)]
    record = await put(backends[0], "f/k", b"")
    for _ in range(10):
        race = (backend.commit([Write("f/k", b"v", record)], []) for backend in backends)
        ((record,),) = filter(None, await asyncio.gather(*race))


@on_a_loop
async def test_a_server_that_has_become_read_only_is_passed_over(odd, mysql, namespace):
    server, user = odd[0], f"u{secrets.token_hex(4)}"
    for each in (server, mysql):
        with session(each.database_url()) as sql:
            sql(f"CREATE USER {user}")
            sql(f"GRANT ALL ON coordinator.* TO {user}")
    backend = connect(f"mysql://{user}@{server.hosts()}/coordinator?namespace={namespace}")
    await put(backend, "f/k", b"from the past")
    with session(server.database_url()) as sql:
        sql("SET GLOBAL read_only = ON")
        try:
            with pytest.raises(Unavailable, match="read-only"):
                await backend.get(["f/k"])
            both = f"{server.hosts()},{mysql.hosts()}"
            await put(
                connect(f"mysql://{user}@{both}/coordinator?namespace={namespace}"), "f/k", b""
            )
        finally:
            sql("SET GLOBAL read_only = OFF")


def test_a_unix_socket(odd, namespace):
    path = odd[0].members[0].data / "socket"
    url = f"mariadb://here:local@/coordinator?unix_socket={path}&namespace={namespace}"
    with Coordinator(url) as co, Coordinator(odd[0].url(namespace)) as tcp:
        term = co.election("e").wait(30)
        assert tcp.observe("e").leader().token == term.token


@on_a_loop
async def test_tls_passwords_and_client_certificates(odd, tmp_path):
    server, authority = odd
    at = f"{server.hosts()}/coordinator?ca={authority.ca}"
    await put(connect(f"mysql://app:s3cr%3At@{at}"), "f/k", b"v")
    (tmp_path / "password").write_text("s3cr:t\r\n")
    elsewhere = f"mysql+pymysql://app@{at}&password_file={tmp_path}/password"
    elsewhere = elsewhere.replace("127.0.0.1", "localhost")
    assert await connect(f"{elsewhere}&verify_hostname=false").read("f")
    with pytest.raises(ConfigError, match="certificate was not accepted"):
        await connect(elsewhere).read("f")

    client = authority.issue("certified")
    reader = connect(f"mysql://certified@{at}&cert={client.cert}&key={client.key}")
    assert await reader.read("f")
    with pytest.raises(ConfigError, match="the user needs SELECT, INSERT"):
        await reader.grant(LONG)


def test_a_fence_verifies_tls_in_sync_code_and_in_asyncio(odd):
    async def effect(tx):
        return "awaited"

    url = f"mysql://app:s3cr%3At@{odd[0].hosts()}/coordinator?ssl_ca={odd[1].ca}"
    with contextlib.closing(SqlFence(url)) as fence:
        assert fence.once_for("sync", lambda tx: "called") == "called"
        assert asyncio.run(fence.once_for("async", effect)) == "awaited"
    misnamed = SqlFence(url.replace("127.0.0.1", "localhost"))
    with pytest.raises(Unavailable, match="mismatch"):
        misnamed.once_for("sync", pytest.fail)
    with pytest.raises(Unavailable, match="mismatch"):
        asyncio.run(misnamed.once_for("async", effect))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("app:hunter2@{}/coordinator?ca={}", "the user and the password"),
        ("app:s3cr%3At@{}/coordinator", "demands TLS"),
        ("app:s3cr%3At@{}/typo?ca={}", "the database's name"),
        ("app:hunter2@{}/coordinator?tls=true", "check ca="),
        ("app:hunter2@{}/coordinator?ca=missing.pem", "cannot read ca file"),
        ("app:hunter2@{}", "name one database"),
        (":hunter2@{}/coordinator", "name a user"),
        ("app:hunter2@/coordinator", "names no host"),
        ("app:hunter2@{}/coordinator?unix_socket=/tmp/x", "in place of the host"),
    ],
)
@on_a_loop
async def test_what_a_person_must_mend_is_a_config_error(odd, url, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        await connect(f"mysql://{url.format(odd[0].hosts(), odd[1].ca)}").grant(LONG)
    assert "hunter2" not in str(caught.value)
