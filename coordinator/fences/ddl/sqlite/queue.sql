-- Queues. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_message (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT    NOT NULL,
    key        TEXT,
    body       TEXT    NOT NULL,
    sent_at    INTEGER NOT NULL,
    visible_at INTEGER,
    attempt    INTEGER NOT NULL DEFAULT 0,
    token      INTEGER NOT NULL DEFAULT 0,
    error      TEXT
);
CREATE INDEX IF NOT EXISTS coordinator_message_due ON coordinator_message (queue, visible_at, id);

CREATE TABLE IF NOT EXISTS coordinator_message_key (
    queue   TEXT    NOT NULL,
    key     TEXT    NOT NULL,
    sent_at INTEGER NOT NULL,
    PRIMARY KEY (queue, key)
);
CREATE INDEX IF NOT EXISTS coordinator_message_key_age ON coordinator_message_key (queue, sent_at);
