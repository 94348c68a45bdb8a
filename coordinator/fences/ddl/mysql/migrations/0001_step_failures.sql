-- Lets a replay take the path that a failed step led to. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_migration (name varchar(100) PRIMARY KEY) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS coordinator_step_failure (
    owner   varchar(300)  CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    run     varchar(1000) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    step    varchar(256)  NOT NULL,
    times   bigint        NOT NULL,
    retried boolean       NOT NULL DEFAULT false,
    error   longtext      NOT NULL,
    PRIMARY KEY (owner, run, step),
    FOREIGN KEY (owner, run) REFERENCES coordinator_run (owner, run) ON DELETE CASCADE
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

INSERT IGNORE INTO coordinator_migration VALUES ('step_failures');
