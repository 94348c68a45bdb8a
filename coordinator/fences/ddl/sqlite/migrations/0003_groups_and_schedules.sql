-- Groups and stored schedules. Apply queue.sql first. PostgreSQL's file explains the tables.

CREATE TABLE IF NOT EXISTS coordinator_migration (name TEXT PRIMARY KEY);

ALTER TABLE coordinator_message ADD COLUMN group_name TEXT;
ALTER TABLE coordinator_message ADD COLUMN due_at INTEGER;
ALTER TABLE coordinator_message ADD COLUMN schedule TEXT;
ALTER TABLE coordinator_message ADD COLUMN slot INTEGER;

CREATE INDEX coordinator_message_keyed ON coordinator_message (queue, key) WHERE key IS NOT NULL;
CREATE INDEX coordinator_message_line
ON coordinator_message (queue, group_name, visible_at, due_at, id) WHERE group_name IS NOT NULL;
CREATE UNIQUE INDEX coordinator_message_head ON coordinator_message (queue, group_name)
WHERE group_name IS NOT NULL AND visible_at < 4611686018427387904;

CREATE TABLE coordinator_group_change (
    id         INTEGER PRIMARY KEY,
    queue      TEXT    NOT NULL,
    group_name TEXT    NOT NULL,
    due_at     INTEGER NOT NULL,
    message    INTEGER NOT NULL
);
CREATE INDEX coordinator_group_change_due ON coordinator_group_change (queue, due_at, message);

CREATE TABLE coordinator_schedule (
    queue      TEXT    NOT NULL,
    name       TEXT    NOT NULL,
    rule       TEXT    NOT NULL,
    catch_up   TEXT    NOT NULL,
    body       TEXT    NOT NULL,
    group_name TEXT,
    done_until INTEGER NOT NULL,
    next_at    INTEGER,
    version    INTEGER NOT NULL,
    PRIMARY KEY (queue, name)
);
CREATE INDEX coordinator_schedule_due ON coordinator_schedule (queue, next_at);

CREATE TRIGGER coordinator_group_sent AFTER INSERT ON coordinator_message
WHEN NEW.group_name IS NOT NULL
BEGIN
    INSERT INTO coordinator_group_change (queue, group_name, due_at, message)
    VALUES (NEW.queue, NEW.group_name, NEW.due_at, NEW.id);
END;

CREATE TRIGGER coordinator_group_deleted AFTER DELETE ON coordinator_message
WHEN OLD.group_name IS NOT NULL
BEGIN
    DELETE FROM coordinator_group_change
    WHERE queue = OLD.queue AND due_at = OLD.due_at AND message = OLD.id;
    INSERT INTO coordinator_group_change (queue, group_name, due_at, message) VALUES (
        OLD.queue, OLD.group_name,
        CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER), OLD.id);
END;

CREATE TRIGGER coordinator_group_dead_or_resent AFTER UPDATE OF visible_at ON coordinator_message
WHEN NEW.group_name IS NOT NULL AND (OLD.visible_at IS NULL) <> (NEW.visible_at IS NULL)
BEGIN
    INSERT INTO coordinator_group_change (queue, group_name, due_at, message) VALUES (
        NEW.queue, NEW.group_name,
        CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER), NEW.id);
END;

INSERT INTO coordinator_migration VALUES ('groups_and_schedules');
