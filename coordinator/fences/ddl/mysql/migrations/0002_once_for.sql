-- The keys of once_for. Apply 0001_step_failures.sql first.

CREATE TABLE IF NOT EXISTS coordinator_once (
    name    varchar(256) NOT NULL PRIMARY KEY,
    value   longtext,
    calls   bigint       NOT NULL,
    done_at bigint       NOT NULL,
    INDEX coordinator_once_age (done_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

INSERT IGNORE INTO coordinator_migration VALUES ('once_for');
