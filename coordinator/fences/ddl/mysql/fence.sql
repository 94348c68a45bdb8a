-- The fence. Apply base.sql first.

CREATE TABLE IF NOT EXISTS coordinator_fence (
    namespace varchar(255) NOT NULL,
    election  varchar(255) NOT NULL,
    origin    text         NOT NULL,
    token     bigint       NOT NULL,
    term      text         NOT NULL,
    PRIMARY KEY (namespace, election)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4
/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;
