-- Sealed text: what home tells the other machines travels over a client's own connections, so it
-- carries a MAC. It is ASCII with no quotes or backslashes, whatever the payload.

CREATE OR REPLACE FUNCTION keyway.mac(purpose text, message text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    secret bytea := (SELECT key FROM keyway.secret);
    signed bytea := convert_to(format('%s %I %s', purpose, session_user, message), 'UTF8');
BEGIN
    RETURN encode(sha256(substr(secret, 1, 32) || sha256(substr(secret, 33) || signed)), 'hex');
END $$;

CREATE OR REPLACE FUNCTION keyway.seal(purpose text, payload jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    body text := replace(encode(convert_to(payload::text, 'UTF8'), 'base64'), chr(10), '');
BEGIN
    RETURN keyway.mac(purpose, body) || body;
END $$;

CREATE OR REPLACE FUNCTION keyway.open_seal(purpose text, sealed text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    body text := substr(sealed, 65);
BEGIN
    -- Hashing both sides hides how much of a guess was right.
    IF sha256(convert_to(left(sealed, 64), 'UTF8')) IS DISTINCT FROM sha256(convert_to(keyway.mac(purpose, body), 'UTF8'))
       OR sealed IS NULL THEN
        PERFORM keyway.refuse('this message was not sealed by another machine', 'Only Keyway itself calls this function.', '42501');
    END IF;
    RETURN convert_from(decode(body, 'base64'), 'UTF8')::jsonb;
END $$;

-- Home takes no orders.
CREATE OR REPLACE FUNCTION keyway.unseal(purpose text, sealed text) RETURNS jsonb LANGUAGE sql STABLE
RETURN keyway.open_seal(purpose, CASE WHEN NOT keyway.at_home() THEN sealed END);
