-- Groups and stored schedules. Apply queue.sql first. PostgreSQL's file explains the tables.

CREATE TABLE IF NOT EXISTS coordinator_group_change (
    id         bigint       AUTO_INCREMENT PRIMARY KEY,
    queue      varchar(255) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    group_name varchar(256) NOT NULL,
    due_at     bigint       NOT NULL,
    message    bigint       NOT NULL,
    INDEX coordinator_group_change_due (queue, due_at, message)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

CREATE TABLE IF NOT EXISTS coordinator_schedule (
    queue      varchar(255) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    name       varchar(256) NOT NULL,
    rule       text         NOT NULL,
    catch_up   varchar(10)  NOT NULL,
    body       longtext     NOT NULL,
    group_name varchar(256),
    done_until bigint       NOT NULL,
    next_at    bigint,
    version    bigint       NOT NULL,
    PRIMARY KEY (queue, name),
    INDEX coordinator_schedule_due (queue, next_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

INSERT IGNORE INTO coordinator_migration VALUES ('groups_and_schedules');
