-- What fences and queues share. Times are milliseconds since the Unix epoch.

-- One row for each run or message that has taken a step. Every step locks it.
CREATE TABLE coordinator_run (
    owner      text    NOT NULL,  -- NAMESPACE/ELECTION, or queue:NAME
    run        text    NOT NULL,
    task       text    NOT NULL,
    due_at     bigint  NOT NULL,
    touched_at bigint  NOT NULL,
    turns      bigint  NOT NULL,
    aborted    boolean NOT NULL,
    PRIMARY KEY (owner, run)
);
CREATE INDEX coordinator_run_age ON coordinator_run (owner, touched_at);

-- The proof that a step's effect has committed.
CREATE TABLE IF NOT EXISTS coordinator_step (
    owner    text    NOT NULL,
    run      text    NOT NULL,
    step     text    NOT NULL,
    turn     bigint  NOT NULL,
    value    text    NOT NULL,
    undoable boolean NOT NULL,
    undone   boolean NOT NULL DEFAULT false,
    problem  text,                -- why it was not undone
    PRIMARY KEY (owner, run, step)
);

-- The latest due time of a task whose records have been pruned.
CREATE TABLE IF NOT EXISTS coordinator_watermark (
    owner  text   NOT NULL,
    task   text   NOT NULL,
    due_at bigint NOT NULL,
    PRIMARY KEY (owner, task)
);

CREATE TABLE IF NOT EXISTS coordinator_format (version integer PRIMARY KEY);
INSERT INTO coordinator_format VALUES (1) ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION coordinator_refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a fenced transaction commits only at the end of its block' USING ERRCODE = 'CF002';
END $$;

-- End the connections that hold one advisory lock as writers.
CREATE OR REPLACE FUNCTION coordinator_evict(lock bigint) RETURNS bigint LANGUAGE sql AS $$
    SELECT count(pg_terminate_backend(pid)) FROM pg_locks
    WHERE locktype = 'advisory' AND mode = 'ShareLock' AND granted AND objsubid = 1
      AND (classid::bigint << 32 | objid::bigint) = lock
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;
