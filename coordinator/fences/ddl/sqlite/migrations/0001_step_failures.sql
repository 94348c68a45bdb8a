-- Lets a replay take the path that a failed step led to. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_migration (name TEXT PRIMARY KEY);

CREATE TABLE coordinator_step_failure (
    owner   TEXT    NOT NULL,
    run     TEXT    NOT NULL,
    step    TEXT    NOT NULL,
    times   INTEGER NOT NULL,
    retried INTEGER NOT NULL DEFAULT 0,
    error   TEXT    NOT NULL,
    PRIMARY KEY (owner, run, step)
);

-- A foreign key would cascade only on connections that have switched foreign keys on.
CREATE TRIGGER coordinator_step_failure_cascade AFTER DELETE ON coordinator_run BEGIN
    DELETE FROM coordinator_step_failure WHERE owner = old.owner AND run = old.run;
END;

INSERT INTO coordinator_migration VALUES ('step_failures');
