-- Every object of a shard, as rank, name, parent, and the SQL that creates it. $1 is the shard's schema, or empty for the
-- whole database. Digests of these rows are stored, so a change here makes every fleet look drifted.
--
-- Shards may differ in their owners, in their own schema's name and in where their sequences start, so none of that
-- shows. The shard's own schema comes first in the search path, which leaves its names unqualified.
WITH home AS MATERIALIZED (
    SELECT name, quote_ident(name) AS quoted, set_config('search_path', quote_ident(name) || ', pg_catalog', true),
           '(?<![\w"])' || regexp_replace(quote_ident(name), '(\W)', '\\\1', 'g') || '\.' AS prefix
      FROM coalesce(nullif($1::text, ''), 'public') name
), schemas AS MATERIALIZED (
    SELECT n.oid, n.nspname, n.nspowner, n.nspacl, n.nspname = home.name AS is_home
      FROM home, pg_namespace n
     WHERE n.nspname = ANY (CASE WHEN $1 <> '' THEN ARRAY[home.name::name] ELSE ARRAY(
               SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$|metasrv(_[0-9]+)?$)') END)
       AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_namespace'::regclass AND objid = n.oid AND deptype = 'e')
), members AS MATERIALIZED (
    SELECT d.classid, d.objid
      FROM schemas JOIN pg_depend d ON d.refclassid = 'pg_namespace'::regclass AND d.refobjid = schemas.oid
     WHERE d.deptype = 'n' AND d.classid <> 'pg_extension'::regclass AND NOT EXISTS (
               SELECT FROM pg_depend o
                WHERE o.classid = d.classid AND o.objid = d.objid AND o.objsubid = 0 AND o.deptype IN ('e', 'i'))
), relations AS MATERIALIZED (
    SELECT c.oid, c.relkind, c.relowner, c.relacl, c.relispartition, c.relpartbound, c.relrowsecurity,
           c.relforcerowsecurity, c.relreplident, name, kind, lower(kind) || ' ' || name AS label,
           CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED ' ELSE '' END AS unlogged,
           (SELECT ' WITH (' || string_agg(o, ', ' ORDER BY o COLLATE "C") || ')' FROM unnest(c.reloptions) o) AS options
      FROM members JOIN pg_class c ON classid = 'pg_class'::regclass AND c.oid = objid,
           LATERAL (SELECT c.oid::regclass::text AS name,
                           CASE c.relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE'
                                          WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END AS kind OFFSET 0) named
), columns AS MATERIALIZED (
    SELECT r.oid, r.name AS relation, r.label AS parent, a.attnum, a.attislocal, a.attnotnull, a.attidentity, a.attacl,
           r.relowner, quote_ident(a.attname) AS name, CASE WHEN a.attgenerated = '' THEN expression END AS preset,
           concat(quote_ident(a.attname), ' ', format_type(a.atttypid, a.atttypmod),
                  CASE WHEN a.attcollation <> (SELECT typcollation FROM pg_type WHERE oid = a.atttypid)
                       THEN ' COLLATE ' || a.attcollation::regcollation END,
                  CASE a.attgenerated WHEN 's' THEN format(' GENERATED ALWAYS AS (%s) STORED', expression)
                                      WHEN 'v' THEN format(' GENERATED ALWAYS AS (%s)', expression) END) AS declaration
      FROM relations r JOIN pg_attribute a ON a.attrelid = r.oid AND a.attnum > 0 AND NOT a.attisdropped
      LEFT JOIN LATERAL (SELECT pg_get_expr(adbin, adrelid) AS expression FROM pg_attrdef
                          WHERE a.atthasdef AND adrelid = r.oid AND adnum = a.attnum OFFSET 0) d ON true
     WHERE r.relkind IN ('r', 'p', 'f')
), routines AS MATERIALIZED (
    SELECT p.oid, p.prokind, p.proowner, p.proacl, p.oid::regprocedure::text AS name,
           CASE p.prokind WHEN 'p' THEN 'procedure ' WHEN 'a' THEN 'aggregate ' ELSE 'function ' END
               || p.oid::regprocedure::text AS label
      FROM members JOIN pg_proc p ON classid = 'pg_proc'::regclass AND p.oid = objid
), types AS MATERIALIZED (
    SELECT t.*, t.oid::regtype::text AS name FROM members JOIN pg_type t ON classid = 'pg_type'::regclass AND t.oid = objid
), indexes AS MATERIALIZED (
    SELECT i.indexrelid AS oid, i.indexrelid::regclass::text AS name, i.indisvalid, r.label AS parent
      FROM relations r JOIN pg_index i ON i.indrelid = r.oid
     WHERE NOT EXISTS (SELECT FROM pg_depend
                        WHERE classid = 'pg_class'::regclass AND objid = i.indexrelid AND deptype IN ('i', 'P'))
), things (label, parent, catalog, oid, part, commented_as, granted_as, granted_part, owner, acl, is_public) AS MATERIALIZED (
    -- What may have grants or a comment. Everyone may use a routine or a type until that is revoked.
    SELECT label, label, 'pg_class'::regclass, oid, 0, kind || ' ' || name,
           CASE relkind WHEN 'S' THEN 'SEQUENCE ' ELSE 'TABLE ' END || name, '', relowner, relacl, false FROM relations
    UNION ALL
    SELECT format('column %s.%s', relation, name), parent, 'pg_class', oid, attnum, format('COLUMN %s.%s', relation, name),
           'TABLE ' || relation, format(' (%s)', name), relowner, attacl, false FROM columns
    UNION ALL
    SELECT label, label, 'pg_proc', oid, 0, 'ROUTINE ' || name, 'ROUTINE ' || name, '', proowner, proacl, true FROM routines
    UNION ALL
    SELECT 'type ' || name, 'type ' || name, 'pg_type', oid, 0, 'TYPE ' || name, 'TYPE ' || name, '', typowner, typacl, true
      FROM types
    UNION ALL
    SELECT 'index ' || name, parent, 'pg_class', oid, 0, 'INDEX ' || name, NULL, '', 0, NULL, false FROM indexes
    UNION ALL
    -- Who may use `public` differs between versions.
    SELECT 'schema ' || quote_ident(nspname), 'schema ' || quote_ident(nspname), NULL, oid, 0, NULL,
           'SCHEMA ' || quote_ident(nspname), '', nspowner,
           ARRAY(SELECT item FROM unnest(nspacl) item WHERE NOT is_home OR item::text !~ '^=') || acldefault('n', nspowner), false
      FROM schemas WHERE $1 = ''
)
SELECT 0, 'schema ' || quote_ident(nspname), NULL::text, 'CREATE SCHEMA ' || quote_ident(nspname) FROM schemas WHERE NOT is_home
UNION ALL
SELECT 1, 'extension ' || quote_ident(extname), NULL,
       format('CREATE EXTENSION %I SCHEMA %s VERSION %L', extname, extnamespace::regnamespace, extversion)
  FROM pg_extension WHERE $1 = '' AND extname <> 'plpgsql'
UNION ALL
SELECT 2, 'type ' || name, NULL, CASE t.typtype
       WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s)', name,
           (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid))
       WHEN 'c' THEN format('CREATE TYPE %s AS (%s)', name,
           (SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
              FROM pg_attribute WHERE attrelid = t.typrelid AND NOT attisdropped))
       WHEN 'd' THEN concat('CREATE DOMAIN ', name, ' AS ', format_type(typbasetype, typtypmod),
           ' DEFAULT ' || pg_get_expr(typdefaultbin, 0), CASE WHEN typnotnull THEN ' NOT NULL' END,
           (SELECT string_agg(format('; ALTER DOMAIN %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid, true)),
                              '' ORDER BY conname)
              FROM pg_constraint c WHERE contypid = t.oid AND contype = 'c'))
       WHEN 'r' THEN (SELECT format('CREATE TYPE %s AS RANGE (subtype = %s)', name, rngsubtype::regtype)
                        FROM pg_range WHERE rngtypid = t.oid)
       ELSE '' END
  FROM types t
UNION ALL
SELECT 2, label, NULL, format('CREATE SEQUENCE %s AS %s INCREMENT %s MINVALUE %s MAXVALUE %s CACHE %s %sCYCLE', name,
       seqtypid::regtype, seqincrement, seqmin, seqmax, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END)
  FROM relations JOIN pg_sequence ON relkind = 'S' AND seqrelid = oid
UNION ALL
SELECT 2, label, NULL, CASE prokind WHEN 'a' THEN '' ELSE
       replace(regexp_replace(pg_get_functiondef(oid), home.prefix, '@schema@.', 'g'),
               E'\n SET search_path TO ' || quote_literal(home.name), E'\n SET search_path TO @schema@') END
  FROM routines, home
UNION ALL
SELECT 3, label, NULL, concat('CREATE ', unlogged, kind, ' ', name,
       CASE WHEN relispartition THEN format(' PARTITION OF %s %s', parents, pg_get_expr(relpartbound, oid))
            ELSE concat(' (', declarations, ')', ' INHERITS (' || parents || ')') END,
       CASE relkind WHEN 'p' THEN ' PARTITION BY ' || pg_get_partkeydef(oid) END, options,
       CASE WHEN relrowsecurity THEN format('; ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name) END,
       CASE WHEN relforcerowsecurity THEN format('; ALTER TABLE %s FORCE ROW LEVEL SECURITY', name) END,
       CASE relreplident WHEN 'f' THEN format('; ALTER TABLE %s REPLICA IDENTITY FULL', name)
                         WHEN 'n' THEN format('; ALTER TABLE %s REPLICA IDENTITY NOTHING', name) END)
  FROM relations r
  FULL JOIN (SELECT oid, string_agg(declaration, ', ' ORDER BY attnum) FILTER (WHERE attislocal) AS declarations
               FROM columns GROUP BY oid) c USING (oid)
  LEFT JOIN LATERAL (SELECT string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) AS parents
                       FROM pg_inherits WHERE inhrelid = r.oid) p ON true
 WHERE coalesce(relkind, 'r') IN ('r', 'p', 'f')
UNION ALL
SELECT 4, format('column %s.%s', relation, name), parent, concat_ws('; ',
       CASE WHEN attislocal THEN format('ALTER TABLE %s ADD COLUMN IF NOT EXISTS %s', relation, declaration) END,
       altered || 'SET DEFAULT ' || preset, CASE WHEN attnotnull THEN altered || 'SET NOT NULL' END,
       CASE WHEN attidentity <> '' THEN (
           SELECT format('%sADD GENERATED %s AS IDENTITY (INCREMENT %s MINVALUE %s MAXVALUE %s CACHE %s)', altered,
                         CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, seqincrement, seqmin, seqmax, seqcache)
             FROM pg_depend JOIN pg_sequence ON classid = 'pg_class'::regclass AND seqrelid = objid
            WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid AND refobjsubid = attnum AND deptype = 'i') END)
  FROM columns c, format('ALTER TABLE %s ALTER %s ', relation, name) altered
UNION ALL
SELECT 5, 'owner of ' || label, label, format('ALTER SEQUENCE %s OWNED BY %s.%I', name, refobjid::regclass, attname)
  FROM relations r JOIN pg_depend ON relkind = 'S' AND classid = 'pg_class'::regclass AND objid = r.oid AND deptype = 'a'
  JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
UNION ALL
SELECT 5, label, NULL, concat(CASE relkind WHEN 'v' THEN 'CREATE OR REPLACE ' ELSE 'CREATE ' END, kind, ' ', name, options,
       ' AS ', pg_get_viewdef(oid))
  FROM relations WHERE relkind IN ('v', 'm')
UNION ALL
SELECT CASE contype WHEN 'f' THEN 7 ELSE 6 END, format('constraint %I on %s', conname, name), label,
       format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid, true))
  FROM relations r JOIN pg_constraint c ON conrelid = r.oid WHERE contype NOT IN ('n', 't') AND conislocal AND conparentid = 0
UNION ALL
SELECT 6, 'index ' || name, parent,
       replace(pg_get_indexdef(oid, 0, true), ' ON ONLY ', ' ON ') || CASE WHEN indisvalid THEN '' ELSE ' -- invalid' END
  FROM indexes
UNION ALL
SELECT 8, format('trigger %I on %s', tgname, name), label, concat(pg_get_triggerdef(t.oid, true),
       format('; ALTER TABLE %s ', name) || CASE tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'
           WHEN 'A' THEN 'ENABLE ALWAYS' END || format(' TRIGGER %I', tgname))
  FROM relations r JOIN pg_trigger t ON tgrelid = r.oid WHERE NOT tgisinternal AND tgparentid = 0
UNION ALL
SELECT 8, format('rule %I on %s', rulename, name), label, pg_get_ruledef(w.oid, true)
  FROM relations r JOIN pg_rewrite w ON ev_class = r.oid WHERE rulename <> '_RETURN'
UNION ALL
SELECT 8, format('policy %I on %s', polname, name), label, concat(format('CREATE POLICY %I ON %s', polname, name),
       CASE WHEN NOT polpermissive THEN ' AS RESTRICTIVE' END, ' FOR ',
       CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
       ' TO ', (SELECT string_agg(who, ', ' ORDER BY who COLLATE "C")
                  FROM unnest(polroles) id, LATERAL (SELECT CASE id WHEN 0 THEN 'PUBLIC' WHEN relowner THEN 'CURRENT_USER'
                                                                    ELSE id::regrole::text END AS who) named),
       ' USING (' || pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
  FROM relations r JOIN pg_policy ON polrelid = r.oid
UNION ALL
-- MAINTAIN is part of ALL only from version 17.
SELECT 9, format('grant on %s to %s', label, who), parent,
       string_agg(DISTINCT format('GRANT %s%s ON %s TO %s%s', privilege_type, granted_part, granted_as, who,
                                  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END) COLLATE "C", '; ')
  FROM things, aclexplode(acl), home,
       LATERAL (SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' WHEN $1 <> '' AND grantee::regrole::text = home.quoted THEN '@schema@'
                            ELSE grantee::regrole::text END AS who) named
 WHERE grantee <> owner AND NOT (is_public AND grantee = 0) AND privilege_type <> 'MAINTAIN'
 GROUP BY label, parent, who
UNION ALL
SELECT 9, format('revoke on %s from PUBLIC', label), parent, format('REVOKE ALL ON %s FROM PUBLIC', granted_as)
  FROM things WHERE is_public AND acl IS NOT NULL AND NOT EXISTS (SELECT FROM aclexplode(acl) WHERE grantee = 0)
UNION ALL
SELECT 9, 'comment on ' || label, parent, format('COMMENT ON %s IS %L', commented_as, description)
  FROM things JOIN pg_description ON objoid = oid AND classoid = catalog AND objsubid = part
UNION ALL
SELECT 10, format('default grant on %s%s to %s', lower(kind), lower(scope), who), NULL,
       format('ALTER DEFAULT PRIVILEGES%s GRANT %s ON %s TO %s', scope,
              string_agg(privilege_type, ', ' ORDER BY privilege_type COLLATE "C"), kind, who)
  FROM pg_default_acl LEFT JOIN schemas ON schemas.oid = defaclnamespace, aclexplode(defaclacl),
       LATERAL (SELECT CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'ROUTINES'
                                          WHEN 'T' THEN 'TYPES' ELSE 'SCHEMAS' END AS kind,
                       coalesce(' IN SCHEMA ' || CASE WHEN is_home THEN '@schema@' ELSE quote_ident(nspname) END, '') AS scope,
                       CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS who) named
 WHERE defaclrole = (SELECT oid FROM pg_roles WHERE rolname = current_user) AND grantee <> defaclrole
   AND privilege_type <> 'MAINTAIN' AND (schemas.oid IS NOT NULL OR defaclnamespace = 0 AND $1 = '')
 GROUP BY kind, scope, who
UNION ALL
-- The rarer kinds, such as operators and collations, are compared by name alone.
SELECT 2, o.type || ' ' || regexp_replace(o.identity, home.prefix, '', 'g'), NULL, ''
  FROM home, (SELECT * FROM members
               WHERE classid NOT IN ('pg_class'::regclass, 'pg_proc'::regclass, 'pg_type'::regclass) OFFSET 0) rare,
       pg_identify_object(classid, objid, 0) o
