-- Declaring that a function keeps to the key in one argument, or a trigger function to its row's.

-- An argument as the rule keeps it: its name, or `$n`. A trigger function's is `new`.
CREATE OR REPLACE FUNCTION keyway.argument_name(written text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF written ~ '^[$][1-9][0-9]?$' THEN
        RETURN written;
    ELSIF cardinality(parse_ident(written)) <> 1 THEN
        PERFORM keyway.refuse(format('%L is not the name of an argument', written),
                              'Write it as in SQL, or by its position: user_id, "userId" or $1.', '42602');
    END IF;
    RETURN (parse_ident(written))[1]::name;
END $$;

CREATE OR REPLACE FUNCTION keyway.check_function_rule(target regprocedure[], argument text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    kinds text[] := ARRAY(
        SELECT a.key_kind FROM pg_proc p, keyway.passed_arguments(p) a
        WHERE p.oid = ANY (target) AND argument IN (a.name, '$' || a.place)
        UNION ALL
        SELECT 'row' FROM pg_proc WHERE oid = ANY (target) AND prorettype = 'trigger'::regtype AND argument = 'new');
BEGIN
    IF EXISTS (SELECT FROM pg_proc p WHERE oid = ANY (target) AND
               (prokind IN ('a', 'w') OR keyway.function_source(p) IS NULL AND prorettype <> 'trigger'::regtype)) THEN
        PERFORM keyway.refuse(format('%s cannot have a rule', target[1]),
                              'Aggregates, and functions in C or from extensions, are not routed.', '42809');
    ELSIF kinds = '{}' THEN
        PERFORM keyway.refuse(format('function %s has no argument "%s"', target[1], argument),
            'Give an input argument''s name or position, as in $1. For a trigger function, give NEW.', '42703');
    ELSIF array_remove(kinds, NULL) = '{}' THEN
        PERFORM keyway.refuse(format('argument "%s" of function %s cannot be a shard key', argument, target[1]),
                              'Its type must be an integer, text, varchar or uuid.', '42804');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.set_function_rule(written text, path name[], written_argument text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[] := parse_ident(written);
    wanted name := parts[cardinality(parts)];
    place name;
    existing regprocedure[];
BEGIN
    PERFORM keyway.begin_rule_change('function');
    IF parts IS NULL OR cardinality(parts) > 2 THEN
        PERFORM keyway.refuse(format('%L is not the name of a function', written),
                              'Write it as in SQL, without arguments: transfer, bank.transfer or "Transfer".', '42602');
    END IF;
    place := coalesce(parts[cardinality(parts) - 1], (
        SELECT s.name FROM unnest(path) WITH ORDINALITY s (name, number)
        ORDER BY EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                         WHERE n.nspname = s.name AND p.proname = wanted) DESC,
                 EXISTS (SELECT FROM keyway.function_rule WHERE (schema_name, function_name) = (s.name, wanted)) DESC,
                 s.number
        LIMIT 1));
    IF place IS NULL THEN
        PERFORM keyway.refuse('no schema has been selected for the rule', 'Qualify the function''s name.', '3F000');
    END IF;
    DELETE FROM keyway.function_rule WHERE (schema_name, function_name) = (place, wanted);
    IF written_argument IS NULL THEN
        RETURN;
    END IF;
    existing := ARRAY(SELECT p.oid FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                      WHERE n.nspname = place AND p.proname = wanted ORDER BY p.oid);
    IF existing <> '{}' THEN
        PERFORM keyway.check_function_rule(existing, keyway.argument_name(written_argument));
    END IF;
    INSERT INTO keyway.function_rule VALUES (place, wanted, keyway.argument_name(written_argument));
END $$;

CREATE OR REPLACE FUNCTION keyway.route_function(name text, argument text) RETURNS void LANGUAGE sql
RETURN keyway.set_function_rule(name, current_schemas(false), argument);

CREATE OR REPLACE VIEW keyway.functions AS
SELECT schema_name::text AS schema, function_name::text AS name, argument,
       EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
               WHERE n.nspname = schema_name AND p.proname = function_name) AS present
FROM keyway.function_rule;

REVOKE ALL ON FUNCTION keyway.argument_name, keyway.check_function_rule FROM PUBLIC;
GRANT EXECUTE ON FUNCTION keyway.route_function, keyway.set_function_rule TO PUBLIC;
GRANT SELECT ON keyway.functions TO PUBLIC;
