-- The keys of once_for. Apply 0001_step_failures.sql first.

CREATE TABLE coordinator_once (
    name    TEXT    NOT NULL PRIMARY KEY,
    value   TEXT,              -- JSON; NULL until the effect's transaction has written it
    calls   INTEGER NOT NULL,
    done_at INTEGER NOT NULL
);
CREATE INDEX coordinator_once_age ON coordinator_once (done_at);

INSERT INTO coordinator_migration VALUES ('once_for');
