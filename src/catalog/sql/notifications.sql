-- Postgres can't prepare a transaction that has notified. So off home, the user's functions put their notifications in a queue.
-- The commit sends them, unless the proxy has first moved them to the machine that decides it.

CREATE OR REPLACE FUNCTION keyway.pg_notify(channel text, payload text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Postgres's own also raises the errors.
    IF keyway.at_home() OR current_setting('transaction_read_only')::boolean
       OR (octet_length(channel) BETWEEN 1 AND 63) IS NOT TRUE OR octet_length(payload) >= 8000 THEN
        PERFORM pg_catalog.pg_notify(channel, payload);
    ELSE
        INSERT INTO keyway.notification (channel, payload) VALUES (channel, payload);
    END IF;
END $$;

-- For an event trigger, which has notified on home already.
CREATE OR REPLACE FUNCTION keyway.skip_notify(channel text, payload text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
END $$;

-- For a block that runs on every machine.
CREATE OR REPLACE FUNCTION keyway.notify_on_home(channel text, payload text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT pg_notify(channel, payload) WHERE keyway.at_home()';

CREATE OR REPLACE FUNCTION keyway.send_notification() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- One that has been taken leaves nothing to write, so the transaction may be read-only by now.
    IF EXISTS (SELECT FROM keyway.notification WHERE (transaction, place) = (NEW.transaction, NEW.place)) THEN
        DELETE FROM keyway.notification WHERE (transaction, place) = (NEW.transaction, NEW.place);
        PERFORM pg_notify(NEW.channel, NEW.payload);
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    CREATE CONSTRAINT TRIGGER send AFTER INSERT ON keyway.notification INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION keyway.send_notification();
    ALTER TABLE keyway.notification ENABLE ALWAYS TRIGGER send;
EXCEPTION WHEN duplicate_object THEN
END $$;

-- The next of this transaction's, in order, as JSON. Null if there are none.
CREATE OR REPLACE FUNCTION keyway.take_notifications(OUT list text) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The transaction may be read-only by now.
    IF EXISTS (SELECT FROM keyway.notification WHERE transaction = pg_current_xact_id_if_assigned()) THEN
        WITH taken AS (
            DELETE FROM keyway.notification WHERE transaction = pg_current_xact_id_if_assigned() AND place IN (
                SELECT place FROM keyway.notification WHERE transaction = pg_current_xact_id_if_assigned() ORDER BY place LIMIT 1000) RETURNING *)
        SELECT keyway.portable(json_agg(ARRAY[channel, payload] ORDER BY place)) INTO list FROM taken;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.add_notifications(list json) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.pg_notify(item ->> 0, item ->> 1) FROM json_array_elements(list) item;
END $$;

-- A function's body as it is off home. One with dollar quotes or nested comments is left alone, since its strings can't be told from its code.
CREATE OR REPLACE FUNCTION keyway.queuing_source(p pg_proc) RETURNS text LANGUAGE plpgsql STABLE SET standard_conforming_strings = on AS $$
DECLARE
    stand_in text := CASE p.prorettype WHEN 'event_trigger'::regtype THEN 'keyway.skip_notify' ELSE 'keyway.pg_notify' END;
    language name := (SELECT lanname FROM pg_language WHERE oid = p.prolang);
BEGIN
    IF p.prosrc !~* 'notify' OR language NOT IN ('sql', 'plpgsql') OR p.prosrc ~ $r$[$]([[:alpha:]_]\w*)?[$]|\\'|/[*]([^*]|[*]+[^*/])*/[*]$r$ THEN
        RETURN p.prosrc;
    END IF;
    RETURN (SELECT string_agg(CASE
        WHEN lower(token[2]) <> 'end' AND starts_statement THEN format('%s %s(%L, %s);', CASE language WHEN 'sql' THEN 'SELECT' ELSE 'PERFORM' END,
                                                                   stand_in, (parse_ident(token[2]))[1], coalesce(token[3], quote_literal('')))
        WHEN token[1] ~* '^(pg_catalog\s*[.]\s*)?pg_notify\s*[(]$' THEN stand_in || '(' ELSE token[1] END, '' ORDER BY place)
    FROM (SELECT *, max(place) FILTER (WHERE token[1] !~ '^(\s|--|/[*])') OVER earlier
                    IS NOT DISTINCT FROM max(place) FILTER (WHERE token[1] ~* '^(;|begin|then|else|loop|notify\s.*;)$') OVER earlier
                    -- A variable may have that name.
                    AND (language = 'sql' OR bool_or(lower(token[1]) = 'begin') OVER earlier) AS starts_statement
          FROM regexp_matches(p.prosrc, $r$('[^']*'|"[^"]*"|--[^\n]*|/[*](?:[^*]|[*]+[^*/])*[*]+/|notify\s+(\w+|"[^"]+")\s*(?:,\s*((?:'[^']*')+)\s*)?;|(?:[.]\s*)?\w+(?:\s*[.]\s*\w+)*(?:\s*[(])?|\s+|.)$r$, 'gi')
               WITH ORDINALITY t (token, place)
          WINDOW earlier AS (ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) tokens);
END $$;

CREATE OR REPLACE FUNCTION keyway.queue_notifications() RETURNS void LANGUAGE plpgsql SET check_function_bodies = off AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT replace(pg_get_functiondef(oid), prosrc, wanted) AS definition, proowner, pronamespace FROM pg_proc p, keyway.queuing_source(p) wanted
        WHERE oid >= 16384 AND prosrc ~* 'notify' AND wanted <> prosrc AND keyway.function_source(p) IS NOT NULL
    LOOP
        PERFORM keyway.join_role(item.proowner, 'to pass on its functions'' notifications'), keyway.join_role(nspowner)
        FROM pg_namespace WHERE oid = item.pronamespace;
        EXECUTE item.definition;
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION keyway.pg_notify, keyway.skip_notify, keyway.notify_on_home, keyway.take_notifications, keyway.add_notifications TO PUBLIC;
