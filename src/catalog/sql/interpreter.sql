-- For `exec::interpreter`. These run with their caller's rights and search path.

-- In the form of `exec::interpreter::definition::Stored`: the function of this name that takes so many arguments.
CREATE OR REPLACE FUNCTION keyway.definition(schema_name name, function_name name, given integer) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    p pg_catalog.pg_proc := (
        SELECT own FROM pg_catalog.pg_proc own JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
        WHERE (nspname, proname) = (schema_name, function_name)
          AND (given BETWEEN pronargs - pronargdefaults AND pronargs OR prokind = 'p' OR provariadic <> 0)
        ORDER BY given BETWEEN pronargs - pronargdefaults AND pronargs DESC LIMIT 1);
    language pg_catalog.name := (SELECT lanname FROM pg_catalog.pg_language WHERE oid = p.prolang);
    types pg_catalog.oid[] := coalesce(p.proallargtypes, p.proargtypes::pg_catalog.oid[]);
BEGIN
    IF NOT pg_catalog.has_function_privilege(p.oid, 'EXECUTE') THEN
        RAISE insufficient_privilege USING MESSAGE = pg_catalog.format('permission denied for function %s', function_name);
    END IF;
    RETURN keyway.portable(pg_catalog.json_build_object(
        'result', pg_catalog.format_type(p.prorettype, -1), 'is_strict', p.proisstrict, 'is_sql', language = 'sql',
        'source', coalesce(pg_catalog.pg_get_function_sqlbody(p.oid), p.prosrc),
        'arguments', ARRAY(
            SELECT pg_catalog.json_build_object('name', coalesce(name, ''), 'type_sql', pg_catalog.format_type(type, -1),
                'default', pg_catalog.pg_get_function_arg_default(p.oid, place::integer),
                'is_input', coalesce(mode, 'i') IN ('i', 'b'), 'is_output', coalesce(mode, 'i') <> 'i')
            FROM ROWS FROM (pg_catalog.unnest(types), pg_catalog.unnest(p.proargmodes), pg_catalog.unnest(p.proargnames))
                 WITH ORDINALITY a (type, mode, name, place)),
        'obstacle', CASE
            WHEN language NOT IN ('sql', 'plpgsql') OR p.prokind NOT IN ('f', 'p') THEN 'a body in another language'
            WHEN p.prosecdef THEN 'SECURITY DEFINER'
            WHEN p.proconfig IS NOT NULL THEN 'a SET clause'
            WHEN p.prokind = 'p' AND p.proallargtypes IS NOT NULL AND p.proargmodes && '{o,b}' THEN 'output arguments in a procedure'
            WHEN p.provariadic <> 0 OR EXISTS (
                SELECT FROM pg_catalog.pg_type WHERE typtype = 'p' AND (oid = ANY (types) OR oid = p.prorettype AND typname <> 'void'
                    AND NOT coalesce(p.proargmodes && '{o,b,t}', false))) THEN 'arguments or a result of no fixed type' END));
END $$;

CREATE OR REPLACE FUNCTION keyway.column_type(relation text, column_name name) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE (attrelid, attname) = (to_regclass(relation)::oid, column_name));

-- The value as PL/pgSQL assigns it to a variable of the target's type.
CREATE OR REPLACE FUNCTION keyway.assigned(value anycompatible, INOUT target anyelement) LANGUAGE plpgsql STABLE AS $$
BEGIN
    target := value;
END $$;

GRANT EXECUTE ON FUNCTION keyway.definition, keyway.column_type, keyway.assigned TO PUBLIC;
