-- Queues. Apply base.sql first.

CREATE TABLE coordinator_message (
    id         bigint  GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue      text    NOT NULL,
    key        text,
    body       text    NOT NULL,
    sent_at    bigint  NOT NULL,
    visible_at bigint,                      -- NULL for a dead letter
    attempt    integer NOT NULL DEFAULT 0,
    token      bigint  NOT NULL DEFAULT 0,  -- random, and new for each delivery
    error      text
);
-- Partial, so that a plan made while the table is small cannot scan it whole to find one id.
CREATE INDEX coordinator_message_due ON coordinator_message (queue, visible_at, id)
WHERE visible_at IS NOT NULL;

-- A key outlives its message.
CREATE TABLE IF NOT EXISTS coordinator_message_key (
    queue   text   NOT NULL,
    key     text   NOT NULL,
    sent_at bigint NOT NULL,
    PRIMARY KEY (queue, key)
);
CREATE INDEX IF NOT EXISTS coordinator_message_key_age ON coordinator_message_key (queue, sent_at);

CREATE OR REPLACE FUNCTION coordinator_message_lock(id bigint)
RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashint8extended(id, 'coordinator_message'::regclass::bigint)
$$;

-- Deliver the first due message past a place in the queue, and return its row as it was before.
-- That is a JSON array, because one value costs the server less than several columns do.
-- A queue's length changes faster than its statistics, so these routines pin their plans.
CREATE OR REPLACE FUNCTION coordinator_receive(
    queue text, token bigint, visibility bigint, after_time bigint, after_id bigint
) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_sort = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := floor(date_part('epoch', statement_timestamp()) * 1000);
    -- If a crash loses this delivery, its random token is lost too and its holder is refused.
    ignored text := set_config('synchronous_commit', 'off', true);
    chosen bigint;
    taken text;
BEGIN
    SELECT m.id, json_build_array(m.visible_at, m.id, m.key, m.body, m.sent_at, m.attempt, m.error)
    INTO chosen, taken FROM coordinator_message m
    WHERE m.queue = $1 AND (m.visible_at, m.id) > (after_time, after_id) AND m.visible_at <= now
    ORDER BY m.visible_at, m.id LIMIT 1 FOR UPDATE SKIP LOCKED;
    UPDATE coordinator_message m SET visible_at = now + $3, attempt = m.attempt + 1, token = $2
    WHERE m.id = chosen;
    RETURN taken;
END $$;

-- The row stays unlocked while a worker works, so that a frozen one cannot keep its message. The
-- advisory lock only lets the next holder find that worker's connection, and end it.
CREATE OR REPLACE FUNCTION coordinator_enter_message(id bigint, token bigint)
RETURNS text LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    ignored text;
BEGIN
    ignored := pg_advisory_xact_lock_shared(coordinator_message_lock($1));
    PERFORM FROM coordinator_message m WHERE m.id = $1 AND m.token = $2;
    IF NOT FOUND THEN
        RAISE 'message % has another holder', $1 USING ERRCODE = 'CF001';
    END IF;
    RETURN set_config('coordinator.fenced', pg_current_xact_id()::text, true);
END $$;

-- The check that counts. It comes last, and its row lock keeps off a redelivery until COMMIT.
CREATE OR REPLACE PROCEDURE coordinator_leave_message(id bigint, token bigint, finished boolean)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    -- For drivers that send COMMIT separately: a worker may freeze between the two.
    ignored text := set_config('idle_in_transaction_session_timeout', '5s', true);
BEGIN
    IF finished THEN
        DELETE FROM coordinator_message m WHERE m.id = $1 AND m.token = $2;
    ELSE
        PERFORM FROM coordinator_message m WHERE m.id = $1 AND m.token = $2 FOR SHARE;
    END IF;
    IF NOT FOUND THEN
        RAISE 'message % has another holder', $1 USING ERRCODE = 'CF001';
    END IF;
END $$;
