-- What fences and queues share. The columns are explained in ../postgresql/base.sql.

CREATE TABLE IF NOT EXISTS coordinator_run (
    owner      TEXT    NOT NULL,
    run        TEXT    NOT NULL,
    task       TEXT    NOT NULL,
    due_at     INTEGER NOT NULL,
    touched_at INTEGER NOT NULL,
    turns      INTEGER NOT NULL,
    aborted    INTEGER NOT NULL,
    PRIMARY KEY (owner, run)
);
CREATE INDEX IF NOT EXISTS coordinator_run_age ON coordinator_run (owner, touched_at);

CREATE TABLE IF NOT EXISTS coordinator_step (
    owner    TEXT    NOT NULL,
    run      TEXT    NOT NULL,
    step     TEXT    NOT NULL,
    turn     INTEGER NOT NULL,
    value    TEXT    NOT NULL,
    undoable INTEGER NOT NULL,
    undone   INTEGER NOT NULL DEFAULT 0,
    problem  TEXT,
    PRIMARY KEY (owner, run, step)
);

CREATE TABLE IF NOT EXISTS coordinator_watermark (
    owner  TEXT    NOT NULL,
    task   TEXT    NOT NULL,
    due_at INTEGER NOT NULL,
    PRIMARY KEY (owner, task)
);

CREATE TABLE IF NOT EXISTS coordinator_format (version INTEGER PRIMARY KEY);
INSERT OR IGNORE INTO coordinator_format VALUES (1);
