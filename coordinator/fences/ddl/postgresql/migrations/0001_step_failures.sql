-- Lets a replay take the path that a failed step led to. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_migration (name text PRIMARY KEY);

-- Apart from coordinator_step, because earlier releases read any row there as a success. The
-- cascade runs with the owner's rights, so pruning a run needs no grant on this table.
CREATE TABLE coordinator_step_failure (
    owner   text    NOT NULL,
    run     text    NOT NULL,
    step    text    NOT NULL,
    times   bigint  NOT NULL,
    retried boolean NOT NULL DEFAULT false,
    error   text    NOT NULL,  -- JSON
    PRIMARY KEY (owner, run, step),
    FOREIGN KEY (owner, run) REFERENCES coordinator_run ON DELETE CASCADE
);

INSERT INTO coordinator_migration VALUES ('step_failures');
