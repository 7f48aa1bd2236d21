-- The facts of table $1.$2 and of publication $3, as the JSON of `TableFacts`. It takes no lock on the table.
SELECT json_build_object(
    'oid', c.oid::int8,
    'kind', c.relkind::text,
    'is_logged', c.relpersistence = 'p',
    'has_full_identity', c.relreplident = 'f',
    'user', current_user,
    'database', current_database(),
    'may_use_schema', has_schema_privilege(n.oid, 'USAGE'),
    'may_read', has_table_privilege(c.oid, 'SELECT'),
    'may_create', has_database_privilege(current_database(), 'CREATE'),
    'is_owner', pg_has_role(c.relowner, 'USAGE'),
    'has_row_security', row_security_active(c.oid),
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname,
            'number', a.attnum,
            'type_oid', a.atttypid::int8,
            'type_modifier', a.atttypmod,
            'not_null', a.attnotnull,
            'is_generated', a.attgenerated <> '',
            'base_type', (
                WITH RECURSIVE chain (type, modifier) AS (
                    SELECT a.atttypid, a.atttypmod
                    UNION ALL
                    SELECT t.typbasetype, t.typtypmod FROM chain JOIN pg_type t ON t.oid = type AND t.typtype = 'd')
                SELECT format_type(type, modifier) FROM chain JOIN pg_type t ON t.oid = type
                WHERE t.typtype <> 'd' AND t.typnamespace = 'pg_catalog'::regnamespace))
        FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum),
    'primary_key', (
        SELECT json_build_object('name', conname, 'columns', conkey, 'is_deferrable', condeferrable)
        FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
    'foreign_keys', ARRAY(
        SELECT to_json(conkey)
        FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0 ORDER BY conkey),
    'publication', (
        SELECT json_build_object(
            'has_every_action', p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate,
            -- Through JSON, because PostgreSQL 14 has neither row filters nor column lists.
            'membership', (
                SELECT r.oid::int8 FROM pg_publication_rel r
                WHERE r.prpubid = p.oid AND r.prrelid = c.oid
                  AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL))
        FROM pg_publication p WHERE p.pubname = $3)
)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = $1 AND c.relname = $2
