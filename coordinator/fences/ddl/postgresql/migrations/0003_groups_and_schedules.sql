-- Groups, stored schedules, and claims in batches. Apply queue.sql and the earlier migrations first.
-- A queue's length changes faster than its statistics, so the routines here pin their plans.

ALTER TABLE coordinator_message
    ADD COLUMN group_name text,
    ADD COLUMN due_at     bigint,  -- in a group: when it joins the group's line
    ADD COLUMN schedule   text,
    ADD COLUMN slot       bigint;

CREATE INDEX coordinator_message_keyed ON coordinator_message (queue, key) WHERE key IS NOT NULL;

-- Only a group's head has a real visible_at. Those in line have 2^62, so that no worker of any
-- release receives them. So a group's first entry in this index is its head, or the next one.
CREATE INDEX coordinator_message_line
ON coordinator_message (queue, group_name, visible_at, due_at, id)
WHERE group_name IS NOT NULL AND visible_at IS NOT NULL;
CREATE UNIQUE INDEX coordinator_message_head ON coordinator_message (queue, group_name)
WHERE group_name IS NOT NULL AND visible_at < 4611686018427387904;

-- A row says that a group may need a new head at due_at. It commits with the change that it tells
-- of, so a receiver that sees it sees the change too, and senders never wait for each other.
CREATE TABLE coordinator_group_change (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue      text   NOT NULL,
    group_name text   NOT NULL,
    due_at     bigint NOT NULL,
    message    bigint NOT NULL
);
CREATE INDEX coordinator_group_change_due ON coordinator_group_change (queue, due_at, message);

CREATE TABLE coordinator_schedule (
    queue      text   NOT NULL,
    name       text   NOT NULL,
    rule       text   NOT NULL,  -- such as 'every 60s' or 'cron 0 6 * * * Europe/Rome'
    catch_up   text   NOT NULL,
    body       text   NOT NULL,
    group_name text,
    done_until bigint NOT NULL,  -- no slot up to this time is still to be sent
    next_at    bigint,           -- NULL if the rule has no more slots
    version    bigint NOT NULL,  -- changed by every write
    PRIMARY KEY (queue, name)
);
CREATE INDEX coordinator_schedule_due ON coordinator_schedule (queue, next_at)
WHERE next_at IS NOT NULL;

-- A trigger with its owner's rights, so that a worker of an earlier release, which knows nothing
-- of groups and may have no grant on the new table, still lets the next message through.
CREATE FUNCTION coordinator_note_group_change() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    now bigint := floor(date_part('epoch', statement_timestamp()) * 1000);
    changes text := format('%I.coordinator_group_change', TG_TABLE_SCHEMA);
    m record;
BEGIN
    IF TG_OP = 'DELETE' THEN m := OLD; ELSE m := NEW; END IF;
    IF TG_OP = 'DELETE' AND m.due_at > now AND m.visible_at = 4611686018427387904 THEN
        EXECUTE 'DELETE FROM ' || changes || ' WHERE queue = $1 AND due_at = $2 AND message = $3'
        USING m.queue, m.due_at, m.id;
    ELSE
        EXECUTE 'INSERT INTO ' || changes || ' (queue, group_name, due_at, message) '
            || 'VALUES ($1, $2, $3, $4)'
        USING m.queue, m.group_name, greatest(now, m.due_at), m.id;
    END IF;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION coordinator_note_group_change() FROM PUBLIC;

CREATE TRIGGER coordinator_group_sent AFTER INSERT ON coordinator_message FOR EACH ROW
WHEN (NEW.group_name IS NOT NULL) EXECUTE FUNCTION coordinator_note_group_change();
CREATE TRIGGER coordinator_group_deleted AFTER DELETE ON coordinator_message FOR EACH ROW
WHEN (OLD.group_name IS NOT NULL) EXECUTE FUNCTION coordinator_note_group_change();
CREATE TRIGGER coordinator_group_dead_or_resent AFTER UPDATE ON coordinator_message FOR EACH ROW
WHEN (NEW.group_name IS NOT NULL AND (OLD.visible_at IS NULL) <> (NEW.visible_at IS NULL))
EXECUTE FUNCTION coordinator_note_group_change();

-- Give a head to each changed group that has none. Returns whether more changes may be due.
CREATE FUNCTION coordinator_advance_groups(queue text, now bigint) RETURNS boolean LANGUAGE plpgsql
SET enable_incremental_sort = off AS $$
DECLARE
    most constant integer := 1000;
    seen bigint[];
    changed record;
    first record;
BEGIN
    seen := ARRAY(
        SELECT c.id FROM coordinator_group_change c WHERE c.queue = $1 AND c.due_at <= now
        ORDER BY c.due_at LIMIT most FOR UPDATE SKIP LOCKED);
    FOR changed IN
        WITH gone AS (DELETE FROM coordinator_group_change c WHERE c.id = ANY (seen) RETURNING *)
        SELECT group_name, min(due_at) AS due_at FROM gone GROUP BY group_name
    LOOP
        SELECT m.id, m.visible_at, m.due_at INTO first FROM coordinator_message m
        WHERE m.queue = $1 AND m.group_name = changed.group_name AND m.visible_at IS NOT NULL
        ORDER BY m.visible_at, m.due_at, m.id LIMIT 1;
        CONTINUE WHEN NOT FOUND OR first.visible_at < 4611686018427387904 OR first.due_at > now;
        PERFORM FROM coordinator_message m WHERE m.id = first.id FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            UPDATE coordinator_message m SET visible_at = greatest(changed.due_at, m.due_at)
            WHERE m.id = first.id;
        ELSE  -- An open transaction has cancelled it, and may yet roll back.
            INSERT INTO coordinator_group_change (queue, group_name, due_at, message)
            VALUES ($1, changed.group_name, now + 100, first.id);
        END IF;
    END LOOP;
    RETURN cardinality(seen) = most;
END $$;

-- Deliver up to `most` due messages past a place in the queue. Returns JSON: whether to call again
-- at once, and the messages as they were before.
CREATE FUNCTION coordinator_claim(
    queue text, token bigint, visibility bigint, most integer, after_time bigint, after_id bigint
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := floor(date_part('epoch', statement_timestamp()) * 1000);
    -- If a crash loses this delivery, its random token is lost too and its holder is refused.
    ignored text := set_config('synchronous_commit', 'off', true);
    more boolean := false;
    found_count bigint;
    chosen bigint[];
    taken json;
BEGIN
    PERFORM FROM coordinator_group_change c WHERE c.queue = $1 AND c.due_at <= now
    ORDER BY c.due_at LIMIT 1;
    IF FOUND THEN
        IF pg_try_advisory_xact_lock(
            hashtextextended($1, 'coordinator_group_change'::regclass::bigint))
        THEN
            more := coordinator_advance_groups($1, now);
        END IF;
    END IF;
    -- The reply is sent before the locks are released. It is kept small enough for the socket's
    -- buffer, so that the server never waits for a frozen worker to read it.
    SELECT count(*), array_agg(id) FILTER (WHERE fits), json_agg(fields) FILTER (WHERE fits)
    INTO found_count, chosen, taken FROM (
        SELECT id, sum(octet_length(body)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(body)
                   < 65536 AS fits,
               json_build_array(visible_at, id, key, body, sent_at, attempt, error IS NOT NULL,
                                group_name, schedule, slot) AS fields
        FROM (
            SELECT * FROM coordinator_message m WHERE m.queue = $1
            AND (m.visible_at, m.id) > (after_time, after_id) AND m.visible_at <= now
            ORDER BY m.visible_at, m.id LIMIT most FOR UPDATE SKIP LOCKED
        ) AS due
    ) AS sized;
    IF found_count > 0 THEN
        UPDATE coordinator_message m SET visible_at = now + $3, attempt = m.attempt + 1, token = $2
        WHERE m.id = ANY (chosen);
    END IF;
    RETURN json_build_array(
        more OR found_count > coalesce(cardinality(chosen), 0), coalesce(taken, '[]'));
END $$;

-- Delete each message that still has its token, and return the ids of those.
CREATE FUNCTION coordinator_finish(ids bigint[], tokens bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY DELETE FROM coordinator_message m
    WHERE m.id = ANY (ids) AND m.token = tokens[array_position(ids, m.id)] RETURNING m.id;
END $$;

CREATE FUNCTION coordinator_renew(ids bigint[], tokens bigint[], until bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE coordinator_message m SET visible_at = greatest(m.visible_at, until)
    WHERE m.id = ANY (ids) AND m.token = tokens[array_position(ids, m.id)];
END $$;

-- Returns JSON: the time, the earliest next_at, and up to `most` schedules that are due.
CREATE FUNCTION coordinator_due_schedules(queue text, most integer) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := floor(date_part('epoch', statement_timestamp()) * 1000);
    ignored text := set_config('synchronous_commit', 'off', true);  -- It writes only row locks.
    earliest bigint;
    due json;
BEGIN
    SELECT s.next_at INTO earliest FROM coordinator_schedule s
    WHERE s.queue = $1 AND s.next_at IS NOT NULL ORDER BY s.next_at LIMIT 1;
    IF earliest <= now THEN
        SELECT json_agg(json_build_array(name, rule, catch_up, done_until, version)) INTO due FROM (
            SELECT * FROM coordinator_schedule s WHERE s.queue = $1 AND s.next_at <= now
            ORDER BY s.next_at LIMIT most FOR UPDATE SKIP LOCKED
        ) AS free;
    END IF;
    RETURN json_build_array(now, earliest, coalesce(due, '[]'));
END $$;

-- Move each schedule on and send its slots, unless it has been written since it was read.
CREATE FUNCTION coordinator_send_slots(queue text, moves json) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := floor(date_part('epoch', statement_timestamp()) * 1000);
    planned record;
    stored record;
BEGIN
    FOR planned IN SELECT * FROM json_to_recordset(moves)
        AS (name text, version bigint, done_until bigint, next_at bigint, slots bigint[])
    LOOP
        SELECT s.body, s.group_name INTO stored FROM coordinator_schedule s
        WHERE s.queue = $1 AND s.name = planned.name AND s.version = planned.version
        FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE coordinator_schedule s
        SET done_until = planned.done_until, next_at = planned.next_at, version = s.version + 1
        WHERE s.queue = $1 AND s.name = planned.name;
        INSERT INTO coordinator_message
            (queue, body, sent_at, visible_at, group_name, due_at, schedule, slot)
        SELECT $1, stored.body, now,
               CASE WHEN stored.group_name IS NULL THEN now ELSE 4611686018427387904 END,
               stored.group_name, CASE WHEN stored.group_name IS NOT NULL THEN now END,
               planned.name, unnest(planned.slots);
    END LOOP;
END $$;

INSERT INTO coordinator_migration VALUES ('groups_and_schedules');
