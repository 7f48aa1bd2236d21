-- The facts of table $1.$2 and of publication $3, as the JSON of `TableFacts`. It takes no lock on the table.
--
-- A "version" changes whenever PostgreSQL rewrites one of the catalog rows behind it, even to the same values: `xmin` is
-- the transaction that wrote a row. Columns that only newer versions have are read through JSON.
WITH RECURSIVE
own AS (
    SELECT c.oid AS id, relkind, relpersistence, relreplident, relnamespace, relowner
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2),
partitions (id, attached) AS (
    SELECT inhrelid, i.xmin::text FROM own JOIN pg_inherits i ON inhparent = id WHERE relkind = 'p'
    UNION ALL
    SELECT inhrelid, i.xmin::text FROM partitions JOIN pg_inherits i ON inhparent = id),
-- Each column's type, and all the types that it is made of.
types (number, type) AS (
    SELECT attnum, atttypid FROM own JOIN pg_attribute ON attrelid = id AND attnum > 0 AND NOT attisdropped
    UNION
    SELECT number, part FROM types JOIN pg_type t ON t.oid = type, LATERAL (
        VALUES (t.typbasetype), (t.typelem)
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    ) parts (part)
    WHERE part <> 0),
-- What the text of a type's values depends on. A `regclass` and its kin print the present name of an object.
spellings (number, type, spelling) AS (
    SELECT number, type, spelling FROM types JOIN pg_type t ON t.oid = type, LATERAL (
        VALUES (type || ' ' || t.typoutput::oid)
        UNION ALL SELECT oid || ' ' || xmin FROM pg_enum WHERE enumtypid = type
        UNION ALL SELECT attnum || ' ' || xmin FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        UNION ALL SELECT oid || oid::regclass::text FROM pg_class
                  WHERE t.typname = 'regclass' AND relpersistence <> 't' AND relkind <> 't'
        UNION ALL SELECT oid || oid::regtype::text FROM pg_type
                  WHERE t.typname = 'regtype' AND NOT pg_is_other_temp_schema(typnamespace)
        UNION ALL SELECT oid || oid::regprocedure::text FROM pg_proc WHERE t.typname IN ('regproc', 'regprocedure')
        UNION ALL SELECT oid || oid::regoperator::text FROM pg_operator WHERE t.typname IN ('regoper', 'regoperator')
        UNION ALL SELECT oid || oid::regconfig::text FROM pg_ts_config WHERE t.typname = 'regconfig'
        UNION ALL SELECT oid || oid::regdictionary::text FROM pg_ts_dict WHERE t.typname = 'regdictionary'
        UNION ALL SELECT oid || oid::regcollation::text FROM pg_collation WHERE t.typname = 'regcollation'
        UNION ALL SELECT oid || nspname::text FROM pg_namespace WHERE t.typname = 'regnamespace'
        UNION ALL SELECT oid || rolname::text FROM pg_roles WHERE t.typname = 'regrole'
    ) all_of (spelling))
SELECT json_build_object(
    'oid', c.id::int8,
    'kind', c.relkind::text,
    'is_logged', c.relpersistence = 'p',
    'identity', c.relreplident::text,
    'user', current_user,
    'database', current_database(),
    'may_use_schema', has_schema_privilege(c.relnamespace, 'USAGE'),
    'may_read', has_table_privilege(c.id, 'SELECT'),
    'may_create', has_database_privilege(current_database(), 'CREATE'),
    'is_owner', pg_has_role(c.relowner, 'USAGE'),
    'has_row_security', row_security_active(c.id),
    'search_path', current_schemas(false),
    'partitions', ARRAY(
        SELECT json_build_object(
            'oid', p.oid::int8,
            'name', p.oid::regclass::text,
            'is_logged', p.relpersistence = 'p',
            'identity', p.relreplident::text)
        FROM partitions JOIN pg_class p ON p.oid = partitions.id WHERE p.relkind <> 'p' ORDER BY p.oid),
    -- PostgreSQL publishes neither the rows that come and go with a partition, nor the truncate of one.
    'partitions_version', (
        SELECT coalesce(sum(hashtextextended(concat_ws(' ', p.oid, attached, p.relfilenode, p.relreplident), 0)), 0)::text
        FROM partitions JOIN pg_class p ON p.oid = partitions.id),
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname,
            'number', a.attnum,
            'type_oid', a.atttypid::int8,
            'type_modifier', a.atttypmod,
            'not_null', a.attnotnull,
            'generated', a.attgenerated::text,
            'base_type', format_type(base.type, base.modifier),
            'cast_type', format_type(base.type, -1),
            'is_built_in', base.is_built_in,
            'has_money', has_money,
            'version', a.xmin::text,
            'type_version', type_version)
        FROM pg_attribute a
        JOIN (SELECT number, bool_or(type = 'money'::regtype), sum(hashtextextended(spelling, 0))::text
              FROM spellings GROUP BY number) s (number, has_money, type_version) ON number = a.attnum,
        LATERAL (
            WITH RECURSIVE chain (type, modifier) AS (
                SELECT a.atttypid, a.atttypmod
                UNION ALL
                SELECT t.typbasetype, t.typtypmod FROM chain JOIN pg_type t ON t.oid = type AND t.typtype = 'd')
            SELECT type, modifier, t.typnamespace = 'pg_catalog'::regnamespace
            FROM chain JOIN pg_type t ON t.oid = type WHERE t.typtype <> 'd'
        ) base (type, modifier, is_built_in)
        WHERE a.attrelid = c.id ORDER BY a.attnum),
    'primary_key', (
        SELECT json_build_object(
            'oid', k.oid::int8,
            'name', conname,
            'columns', conkey,
            'is_deferrable', condeferrable,
            -- Strategies 2 and 5 of a B-tree.
            'operators', ARRAY(
                SELECT json_build_array(n.nspname, o.oprname) FROM pg_index i
                JOIN pg_opclass class ON class.oid = ANY (i.indclass::oid[])
                JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
                JOIN pg_operator o ON o.oid = amopopr JOIN pg_namespace n ON n.oid = o.oprnamespace
                WHERE i.indexrelid = conindid AND amopstrategy IN (2, 5)))
        FROM pg_constraint k WHERE conrelid = c.id AND contype = 'p'),
    'foreign_keys', ARRAY(
        SELECT to_json(conkey)
        FROM pg_constraint WHERE conrelid = c.id AND contype = 'f' AND conparentid = 0 ORDER BY conkey),
    'publication', (
        SELECT json_build_object(
            'version', p.oid || ' ' || p.xmin,
            'first_shape', obj_description(p.oid, 'pg_publication'),
            'has_every_action', p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
                                AND (p.pubviaroot OR c.relkind <> 'p'),
            'membership', (
                SELECT r.oid::int8 FROM pg_publication_rel r
                WHERE r.prpubid = p.oid AND r.prrelid = c.id
                  AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL))
        FROM pg_publication p WHERE p.pubname = $3)
)::text
FROM own c
