"""What `coordinator doctor` asks of MySQL and MariaDB."""

from coordinator.backend import Finding, printable
from coordinator_backends.sql._asyncmy import Connection

_SEMISYNC = ("rpl_semi_sync_master_enabled", "rpl_semi_sync_source_enabled")
_NAMES = (
    *("version", "innodb_flush_log_at_trx_commit", "log_bin", "sync_binlog", "wsrep_on"),
    *("group_replication_group_name", "group_replication_single_primary_mode", *_SEMISYNC),
)
_SETTINGS = f"SHOW GLOBAL VARIABLES WHERE variable_name IN {_NAMES}"
_REPLICAS = "SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"


async def examine(connection: Connection) -> list[Finding]:
    rows, ((replicas,),) = await connection.select([_SETTINGS, _REPLICAS])
    settings: dict[str, str] = dict(rows)
    product = "MariaDB" if "MariaDB" in settings["version"] else "MySQL"
    version = printable(settings["version"].partition("-")[0])
    return [
        Finding("server", "ok", f"{product} {version}, accepting writes"),
        _durability(settings),
        _replication(settings, replicas),
        Finding("liveness", "ok", "leases end by the database's clock, which must not step"),
    ]


def _durability(settings: dict[str, str]) -> Finding:
    lax = []
    if settings["innodb_flush_log_at_trx_commit"] not in ("1", "3"):
        lax.append("innodb_flush_log_at_trx_commit")
    if settings["log_bin"] == "ON" and settings["sync_binlog"] != "1":
        lax.append("sync_binlog")
    if not lax:
        return Finding("durability", "ok", "commits are flushed to disk")
    found = " and ".join(f"{name} is {settings[name]}" for name in lax)
    detail = f"{found}, so a power cut can take back tokens and slots (promises 1 and 4)"
    return Finding("durability", "warning", detail, f"set {' and '.join(lax)} to 1")


def _replication(settings: dict[str, str], replicas: int) -> Finding:
    grouped = settings.get("group_replication_group_name")
    many_primaries = grouped and settings.get("group_replication_single_primary_mode") == "OFF"
    if settings.get("wsrep_on") == "ON" or many_primaries:
        detail = "several servers take writes, and a row's lock holds on only one (promises 1 to 4)"
        return Finding("replication", "error", detail, "use a single primary")
    if grouped or any(settings.get(name) == "ON" for name in _SEMISYNC):
        return Finding("replication", "ok", "commits wait for a replica")
    if not replicas:
        return Finding(
            "replication", "ok", "no replica that this user can see (that takes PROCESS)"
        )
    detail = (
        "replication is asynchronous: a promoted replica may lack the latest tickets, renewals and "
        "slots (promises 1, 3 and 4)"
    )
    return Finding("replication", "warning", detail, "make it semi-synchronous; fence every write")
