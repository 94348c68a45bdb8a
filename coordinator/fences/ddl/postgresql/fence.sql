-- The fence. Apply base.sql first.

CREATE TABLE coordinator_fence (
    namespace text   NOT NULL,
    election  text   NOT NULL,
    origin    text   NOT NULL,
    token     bigint NOT NULL,
    term      text   NOT NULL,
    PRIMARY KEY (namespace, election)
);

-- Writers share this advisory lock and a successor takes it alone. Unlike a row lock it is
-- granted in order, so that a stream of writers cannot starve the successor.
CREATE OR REPLACE FUNCTION coordinator_fence_lock(namespace text, election text)
RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(namespace || '/' || election, 'coordinator_fence'::regclass::bigint)
$$;

-- Fence the current transaction and return its id, or abort it.
CREATE OR REPLACE FUNCTION coordinator_enter(namespace text, election text, token bigint, term text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    ignored text;
BEGIN
    ignored := pg_advisory_xact_lock_shared(coordinator_fence_lock($1, $2));
    -- FOR SHARE is what fails under a snapshot that was taken before the successor's raise.
    PERFORM FROM coordinator_fence f
    WHERE f.namespace = $1 AND f.election = $2 AND f.token = $3 AND f.term = $4 FOR SHARE;
    IF NOT FOUND THEN
        RAISE 'token % of election %/% is not the current one', $3, $1, $2 USING ERRCODE = 'CF001';
    END IF;
    RETURN set_config('coordinator.fenced', pg_current_xact_id()::text, true);
END $$;

-- One statement, so that a successor that freezes is never left holding the lock.
CREATE OR REPLACE FUNCTION coordinator_raise(
    namespace text, election text, origin text, token bigint, term text, adopt boolean, wait text
) RETURNS SETOF coordinator_fence LANGUAGE plpgsql AS $$
BEGIN
    -- One who is too late must not make the current leader's writers wait.
    IF adopt OR NOT EXISTS (
        SELECT FROM coordinator_fence f
        WHERE f.namespace = $1 AND f.election = $2 AND (f.origin <> $3 OR f.token >= $4)
    ) THEN
        PERFORM set_config('lock_timeout', wait, true);
        PERFORM set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
        PERFORM pg_advisory_xact_lock(coordinator_fence_lock($1, $2));
        INSERT INTO coordinator_fence AS f VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT ON CONSTRAINT coordinator_fence_pkey
        DO UPDATE SET origin = $3, token = greatest(f.token, $4), term = $5
        WHERE adopt OR (f.origin = $3 AND f.token < $4);
    END IF;
    RETURN QUERY SELECT * FROM coordinator_fence f WHERE f.namespace = $1 AND f.election = $2;
END $$;

CREATE OR REPLACE FUNCTION coordinator_refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'table % is protected, and this transaction is not fenced', TG_RELID::regclass
    USING ERRCODE = 'CF003', HINT = 'Write inside fence.transaction(run), or call '
        'coordinator_enter() first. In a migration: SET LOCAL coordinator.unfenced = on';
END $$;

-- Statement triggers see TRUNCATE and writes that match no row. Row triggers see writes that
-- arrive through a parent table, and pass to partitions that are made later.
CREATE OR REPLACE FUNCTION coordinator_protect(target regclass) RETURNS void LANGUAGE plpgsql
SET lock_timeout = '10s' AS $$
DECLARE
    part regclass;
    action text := $when$
        WHEN (current_setting('coordinator.fenced', true)
                  IS DISTINCT FROM pg_current_xact_id()::text
              AND NOT coalesce(nullif(current_setting('coordinator.unfenced', true), '')::boolean,
                               false))
        EXECUTE FUNCTION coordinator_refuse_write()$when$;
BEGIN
    FOR part IN SELECT target UNION SELECT relid FROM pg_partition_tree(target) LOOP
        IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = part AND tgname = 'coordinator') THEN
            EXECUTE format('CREATE TRIGGER coordinator BEFORE INSERT OR UPDATE OR DELETE OR '
                           'TRUNCATE ON %s FOR EACH STATEMENT %s', part, action);
        END IF;
    END LOOP;
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = target AND tgname = 'coordinator_row')
    THEN
        EXECUTE format('CREATE TRIGGER coordinator_row BEFORE INSERT OR UPDATE OR DELETE '
                       'ON %s FOR EACH ROW %s', target, action);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION coordinator_unprotect(target regclass) RETURNS void LANGUAGE plpgsql
SET lock_timeout = '10s' AS $$
DECLARE
    part regclass;
BEGIN
    EXECUTE format('DROP TRIGGER IF EXISTS coordinator_row ON %s', target);
    FOR part IN SELECT target UNION SELECT relid FROM pg_partition_tree(target) LOOP
        EXECUTE format('DROP TRIGGER IF EXISTS coordinator ON %s', part);
    END LOOP;
END $$;
