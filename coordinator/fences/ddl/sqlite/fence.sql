-- The fence. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_fence (
    namespace TEXT    NOT NULL,
    election  TEXT    NOT NULL,
    origin    TEXT    NOT NULL,
    token     INTEGER NOT NULL,
    term      TEXT    NOT NULL,
    PRIMARY KEY (namespace, election)
);
