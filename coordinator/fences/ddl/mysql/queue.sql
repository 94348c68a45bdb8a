-- Queues. Apply base.sql first. The columns are explained in ../postgresql/.

CREATE TABLE IF NOT EXISTS coordinator_message_key (
    queue   varchar(255) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    `key`   varchar(256) NOT NULL,
    sent_at bigint       NOT NULL,
    PRIMARY KEY (queue, `key`),
    INDEX coordinator_message_key_age (queue, sent_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

CREATE TABLE IF NOT EXISTS coordinator_message (
    id         bigint       AUTO_INCREMENT PRIMARY KEY,
    queue      varchar(255) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
    `key`      varchar(256),
    body       longtext     NOT NULL,
    sent_at    bigint       NOT NULL,
    visible_at bigint,
    attempt    integer      NOT NULL DEFAULT 0,
    token      bigint       NOT NULL DEFAULT 0,
    error      longtext,
    group_name varchar(256),
    due_at     bigint,
    schedule   varchar(256),
    slot       bigint,
    INDEX coordinator_message_due (queue, visible_at, id),
    INDEX coordinator_message_keyed (queue, `key`),
    INDEX coordinator_message_line (group_name, queue, visible_at, due_at, id)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;
