"""The tables, and how values are written into statements."""

import re

from coordinator import ConfigError

FORMAT = 1

_TABLES = (
    "CREATE TABLE IF NOT EXISTS coordinator_store_format (version INTEGER PRIMARY KEY)",
    """CREATE TABLE IF NOT EXISTS coordinator_store_namespaces (
    namespace TEXT PRIMARY KEY,
    epoch TEXT NOT NULL,
    revision BIGINT NOT NULL,
    passed BOOLEAN NOT NULL
)""",
    """CREATE TABLE IF NOT EXISTS coordinator_store_leases (
    id TEXT PRIMARY KEY,
    namespace TEXT NOT NULL,
    ttl BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    advisory BIGINT,
    UNIQUE (namespace, id)
)""",
    """CREATE TABLE IF NOT EXISTS coordinator_store_tickets (
    election TEXT NOT NULL,
    namespace TEXT NOT NULL,
    token BIGINT NOT NULL,
    lease TEXT NOT NULL REFERENCES coordinator_store_leases ON DELETE CASCADE,
    value {bytes} NOT NULL,
    PRIMARY KEY (election, namespace, token),
    UNIQUE (lease, election)
)""",
    """CREATE TABLE IF NOT EXISTS coordinator_store_records (
    key TEXT NOT NULL,
    namespace TEXT NOT NULL,
    folder TEXT NOT NULL,
    version TEXT NOT NULL,
    value {bytes} NOT NULL,
    PRIMARY KEY (key, namespace)
)""",
    """CREATE INDEX IF NOT EXISTS coordinator_store_folders
    ON coordinator_store_records (folder, namespace)""",
    """CREATE TABLE IF NOT EXISTS coordinator_store_changes (
    namespace TEXT NOT NULL,
    revision BIGINT NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (namespace, revision, entry)
)""",
    f"""INSERT INTO coordinator_store_format
    SELECT {FORMAT} WHERE NOT EXISTS (SELECT 1 FROM coordinator_store_format)""",
)

READ_FORMAT = "SELECT coalesce(max(version), 0) FROM coordinator_store_format"

_PLAIN = re.compile(r"[A-Za-z0-9_@%~./:#-]*")


def create(bytes_type: str) -> list[str]:
    return [statement.format(bytes=bytes_type) for statement in _TABLES]


def check_format(version: int, store: str) -> None:
    if version > FORMAT:
        raise ConfigError(
            f"the tables in {store} have format {version}, and this version of coordinator reads "
            f"format {FORMAT}: upgrade coordinator on this node"
        )


def text(name: str) -> str:
    """A script cannot have parameters. So bytes go in as hex, and text only if it is plain."""
    if not _PLAIN.fullmatch(name):
        raise ConfigError(f"{name!r:.200} cannot name anything in a store: use letters and digits")
    return f"'{name}'"
