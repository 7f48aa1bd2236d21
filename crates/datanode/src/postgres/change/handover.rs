//! The settings and grants that others have put on a table, which pass to the table that replaces it in a rewrite.

use metasrv_catalog::region::RegionSchema;
use metasrv_types::quote_literal;

use crate::fault::Result;
use crate::postgres::objects::Table;
use crate::postgres::pool::array;
use crate::postgres::site::Site;

/// Puts what the transaction creates from now on in the tablespace of `relation`, or else in the default one.
pub(super) fn use_tablespace_of(relation: Option<String>) -> String {
    let reset = "SET LOCAL default_tablespace TO DEFAULT";
    relation.map_or(reset.to_owned(), |relation| {
        format!(
            "{reset}; SELECT set_config('default_tablespace', spcname, true)
               FROM pg_class c JOIN pg_tablespace t ON t.oid = reltablespace WHERE c.oid = to_regclass({})",
            quote_literal(&relation)
        )
    })
}

/// ALTER DEFAULT PRIVILEGES may have given a staged table grants that the live one lacks.
pub(super) async fn revoke_default_grants(site: &Site<'_>) -> Result<()> {
    let sql = format!(
        "SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', oid::regclass, {GRANTEE}) FROM pg_class, aclexplode(relacl)
          WHERE relname ~ '^{}' AND relnamespace = '{}'::regnamespace AND grantee <> relowner",
        site.staged(""),
        site.namespace
    );
    site.run_generated(&sql).await
}

const GRANTEE: &str = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END";

/// Statements that give the table, once it is replaced, the settings that it has now. `kept` has the old and the new
/// name of each constraint and index that stays.
pub(super) async fn settings(live: Table<'_>, target: &RegionSchema, kept: &[(String, String)]) -> Result<Vec<String>> {
    let site = live.site;
    let (oid, table, namespace) = (site.oid(), site.table(), site.namespace);
    let columns: Vec<_> = target.columns.iter().filter_map(|new| Some((live.schema.column(new.id)?, new))).collect();
    let sql = format!(
        "WITH live AS (SELECT * FROM pg_class WHERE oid = {oid}),
              columns AS (
                  SELECT a.*, name, same_type::boolean
                    FROM pg_attribute a JOIN unnest({}, {}, {}) kept (old, name, same_type) ON attname = old
                   WHERE attrelid = {oid}),
              objects AS (SELECT * FROM unnest({}, {}) kept (old, name)),
              indexes AS (
                  SELECT i.*, name FROM pg_index i JOIN pg_class ON oid = indexrelid JOIN objects ON relname = old
                   WHERE indrelid = {oid})
         SELECT format('GRANT %s%s ON {table} TO %s%s', privilege_type, columns, {GRANTEE},
                       CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
           FROM (SELECT relacl, '' FROM live
                 UNION ALL SELECT attacl, format(' (%I)', name) FROM columns) acls (acl, columns),
                aclexplode(acl)
          WHERE grantee <> (SELECT relowner FROM live)
         UNION ALL
         SELECT format('COMMENT ON %s IS %L', subject, comment) FROM (
                    SELECT 'TABLE {table}', obj_description({oid}, 'pg_class')
                    UNION ALL SELECT format('COLUMN {table}.%I', name), col_description({oid}, attnum) FROM columns
                    UNION ALL SELECT format('INDEX {namespace}.%I', name), obj_description(indexrelid, 'pg_class')
                                FROM indexes
                    UNION ALL SELECT format('CONSTRAINT %I ON {table}', name), obj_description(oid, 'pg_constraint')
                                FROM pg_constraint JOIN objects ON conname = old WHERE conrelid = {oid}
                ) comments (subject, comment)
          WHERE comment IS NOT NULL
         UNION ALL
         SELECT 'ALTER TABLE {table} ' || action FROM (
                    SELECT format('SET (%s = %L)', option_name, option_value) FROM live, pg_options_to_table(reloptions)
                    UNION ALL SELECT format('SET (toast.%s = %L)', option_name, option_value)
                                FROM pg_class, pg_options_to_table(reloptions)
                               WHERE oid = (SELECT reltoastrelid FROM live)
                    UNION ALL SELECT format('ALTER %I SET (%s = %L)', name, option_name, option_value)
                                FROM columns, pg_options_to_table(attoptions)
                    UNION ALL SELECT format('ALTER %I SET STATISTICS %s', name, attstattarget)
                                FROM columns WHERE attstattarget >= 0
                    UNION ALL SELECT format('ALTER %I SET STORAGE %s', name,
                                            CASE attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL'
                                                            WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END)
                                FROM columns JOIN pg_type t ON t.oid = atttypid
                               WHERE same_type AND attstorage <> typstorage
                    UNION ALL SELECT format('ALTER %I SET COMPRESSION %s', name,
                                            CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END)
                                FROM columns WHERE same_type AND attcompression IN ('l', 'p')
                    UNION ALL SELECT format('CLUSTER ON %I', name) FROM indexes WHERE indisclustered
                    UNION ALL SELECT format('REPLICA IDENTITY USING INDEX %I', name) FROM indexes WHERE indisreplident
                    UNION ALL SELECT 'REPLICA IDENTITY FULL' FROM live WHERE relreplident = 'f'
                    UNION ALL SELECT 'REPLICA IDENTITY NOTHING' FROM live WHERE relreplident = 'n'
                    UNION ALL SELECT 'ENABLE ROW LEVEL SECURITY' FROM live WHERE relrowsecurity
                    UNION ALL SELECT 'FORCE ROW LEVEL SECURITY' FROM live WHERE relforcerowsecurity
                    UNION ALL SELECT format('OWNER TO %s', relowner::regrole)
                                FROM live WHERE pg_get_userbyid(relowner) <> current_user
                ) actions (action)",
        array(columns.iter().map(|(old, _)| &old.name)),
        array(columns.iter().map(|(_, new)| &new.name)),
        array(columns.iter().map(|(old, new)| (old.data_type == new.data_type).to_string())),
        array(kept.iter().map(|(old, _)| old)),
        array(kept.iter().map(|(_, new)| new)),
    );
    Ok(site.session.table(&sql).await?.into_iter().map(|[statement]| statement).collect())
}
