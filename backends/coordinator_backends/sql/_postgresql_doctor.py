"""What `coordinator doctor` asks of PostgreSQL."""

from coordinator.backend import Finding
from coordinator_backends.sql._psycopg import Connection

ADVISORY_BEHIND_POOLER = (
    "liveness=advisory has no effect behind a pooler such as PgBouncer, whose sessions outlive "
    "their clients: a crashed leader is replaced only after its TTL"
)

_SETTINGS = """SELECT current_setting('server_version'), current_setting('fsync'),
    current_setting('autovacuum'), current_setting('synchronous_standby_names'),
    current_setting('synchronous_commit'), (SELECT count(*) FROM pg_stat_replication)"""
_NO_FSYNC = Finding(
    "durability",
    "warning",
    "fsync is off, so a power cut can take back tokens and slots (promises 1 and 4)",
    "set fsync = on",
)
_NO_AUTOVACUUM = Finding(
    "autovacuum",
    "warning",
    "autovacuum is off, and every renewal leaves a dead row",
    "set autovacuum = on, or vacuum the tables coordinator_store_* every few minutes",
)


async def examine(connection: Connection, advisory: bool) -> list[Finding]:
    ((settings,),) = await connection.send([_SETTINGS])
    version, fsync, autovacuum, named, commit, standbys = settings
    pooler = "behind a pooler: changes are found by polling, without LISTEN"
    return [
        Finding("server", "ok", f"PostgreSQL {version}, accepting writes"),
        Finding("durability", "ok", "commits are flushed to disk") if fsync == "on" else _NO_FSYNC,
        _replication(standbys, synchronous=bool(named) and commit != "local"),
        Finding("autovacuum", "ok", "on") if autovacuum == "on" else _NO_AUTOVACUUM,
        Finding(
            "pooler", "ok", pooler if connection.pooled else "none: changes are announced by NOTIFY"
        ),
        _liveness(advisory, connection.pooled),
    ]


def _replication(standbys: int, *, synchronous: bool) -> Finding:
    if standbys and not synchronous:
        return Finding(
            "replication",
            "warning",
            "replication is asynchronous: a promoted standby may lack the latest tickets, "
            "renewals and slots (promises 1, 3 and 4)",
            "set synchronous_standby_names and synchronous_commit = on, and fence every write",
        )
    return Finding("replication", "ok", "synchronous" if standbys else "no standby")


def _liveness(advisory: bool, pooled: bool) -> Finding:
    if not advisory:
        return Finding("liveness", "ok", "leases end by the database's clock, which must not step")
    if pooled:
        advice = "connect to PostgreSQL directly, or drop liveness=advisory"
        return Finding("liveness", "warning", ADVISORY_BEHIND_POOLER, advice)
    return Finding(
        "liveness",
        "warning",
        "liveness=advisory gives up promise 3: if a live leader's connection breaks, its successor "
        "starts while it may still believe that it leads",
        "fence every write, or drop liveness=advisory",
    )
