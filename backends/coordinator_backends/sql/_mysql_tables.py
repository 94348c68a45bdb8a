"""The tables of `_tables.py`, as MySQL takes them.

InnoDB locks the rows that a statement passes over. So each key begins with the namespace, which
keeps a namespace's statements to its own rows.
"""

from coordinator_backends.sql._tables import FORMAT

_COLUMNS = {
    "format": "version INTEGER PRIMARY KEY",
    "namespaces": """namespace VARCHAR(255) PRIMARY KEY,
    epoch VARCHAR(32) NOT NULL,
    revision BIGINT NOT NULL,
    passed BOOLEAN NOT NULL""",
    "leases": """id VARCHAR(32) NOT NULL,
    namespace VARCHAR(255) NOT NULL,
    ttl BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    advisory BIGINT,
    PRIMARY KEY (namespace, id)""",
    "tickets": """election VARCHAR(255) NOT NULL,
    namespace VARCHAR(255) NOT NULL,
    token BIGINT NOT NULL,
    lease VARCHAR(32) NOT NULL,
    value MEDIUMBLOB NOT NULL,
    PRIMARY KEY (namespace, election, token),
    UNIQUE (namespace, lease, election),
    FOREIGN KEY (namespace, lease) REFERENCES coordinator_store_leases (namespace, id)
        ON DELETE CASCADE""",
    "records": """"key" VARCHAR(1024) NOT NULL,
    namespace VARCHAR(255) NOT NULL,
    folder VARCHAR(1024) NOT NULL,
    version VARCHAR(32) NOT NULL,
    value MEDIUMBLOB NOT NULL,
    PRIMARY KEY (namespace, "key"),
    INDEX (namespace, folder)""",
    "changes": """namespace VARCHAR(255) NOT NULL,
    revision BIGINT NOT NULL,
    entry VARCHAR(1100) NOT NULL,
    PRIMARY KEY (namespace, revision, entry)""",
}

CREATE = [
    *(
        f"CREATE TABLE IF NOT EXISTS coordinator_store_{name} ({columns}) "
        "ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET ascii COLLATE ascii_bin"
        for name, columns in _COLUMNS.items()
    ),
    f"INSERT IGNORE INTO coordinator_store_format VALUES ({FORMAT})",
]
