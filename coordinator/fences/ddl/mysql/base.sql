-- What fences and queues share. The columns are explained in ../postgresql/base.sql.
-- MySQL commits each CREATE by itself. So the table which shows that a file was applied comes last.
-- Users' text is compared exactly, case and final spaces too. MySQL and MariaDB each have their own
-- name for that collation, and each reads only its own comment.

CREATE TABLE IF NOT EXISTS coordinator_step (
    owner    varchar(300)  CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    run      varchar(1000) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    step     varchar(256)  NOT NULL,
    turn     bigint        NOT NULL,
    value    longtext      NOT NULL,
    undoable boolean       NOT NULL,
    undone   boolean       NOT NULL DEFAULT false,
    problem  longtext,
    PRIMARY KEY (owner, run, step)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

CREATE TABLE IF NOT EXISTS coordinator_watermark (
    owner  varchar(300) NOT NULL,
    task   varchar(300) NOT NULL,
    due_at bigint       NOT NULL,
    PRIMARY KEY (owner, task)
) ENGINE=InnoDB CHARACTER SET ascii COLLATE ascii_bin;

CREATE TABLE IF NOT EXISTS coordinator_format (version integer PRIMARY KEY) ENGINE=InnoDB;
INSERT IGNORE INTO coordinator_format VALUES (1);

CREATE TABLE IF NOT EXISTS coordinator_run (
    owner      varchar(300)  NOT NULL,
    run        varchar(1000) NOT NULL,
    task       varchar(300)  NOT NULL,
    due_at     bigint        NOT NULL,
    touched_at bigint        NOT NULL,
    turns      bigint        NOT NULL,
    aborted    boolean       NOT NULL,
    PRIMARY KEY (owner, run),
    INDEX coordinator_run_age (owner, touched_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET ascii COLLATE ascii_bin;
