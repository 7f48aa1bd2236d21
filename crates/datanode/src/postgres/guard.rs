//! Keeps every writer but the datanode out of a region's table.
//!
//! A row that is written straight into PostgreSQL passes no partition rule and no foreign key, reaches no sink, and is
//! missed by a move. So each table has a trigger that refuses the statement. It guards against mistakes only, since the
//! table's owner can remove it, which then shows as drift.

use metasrv_types::RegionId;

use super::pool::Session;
use super::site::{Relation, Site};
use crate::fault::Result;
use crate::limits::POSTGRES_ROWS_LOCK_TIMEOUT;

pub(super) const TRIGGER: &str = "metasrv_guard";

/// The setting by which the trigger knows the datanode's sessions.
pub(super) const PASS: (&str, &str) = ("metasrv.writer", "datanode");

/// The trigger's condition spares the datanode the call of the function.
pub(super) fn create(site: &Site, relation: Relation) -> String {
    let (table, namespace, (setting, value)) = (site.qualified(relation), site.namespace, PASS);
    format!(
        "CREATE OR REPLACE TRIGGER {TRIGGER} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table}
             WHEN (current_setting('{setting}', true) IS DISTINCT FROM '{value}')
             EXECUTE FUNCTION {namespace}.refuse_direct_write();
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {TRIGGER}"
    )
}

/// Does nothing if the node's schema has the function.
pub(super) async fn create_function(session: &Session, namespace: &str) -> Result<()> {
    let function = format!("{namespace}.refuse_direct_write()");
    if session.text(&format!("SELECT to_regprocedure('{function}')")).await?.is_none() {
        let sql = format!(
            "CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 RAISE insufficient_privilege USING
                     MESSAGE = format('table %s.%s is a region, which only its metasrv datanode may write to',
                                      TG_TABLE_SCHEMA, TG_TABLE_NAME),
                     HINT = 'Write with metasrv rows put, or with metasrv sql.';
             END $$"
        );
        session.rows(&sql).await?;
    }
    Ok(())
}

fn exists(table_oid: &str) -> String {
    format!("EXISTS (SELECT FROM pg_trigger WHERE tgrelid = {table_oid} AND tgname = '{TRIGGER}' AND tgenabled = 'A')")
}

pub(super) async fn is_in_place(site: &Site<'_>) -> Result<bool> {
    Ok(site.session.text(&format!("SELECT 1 WHERE {}", exists(&site.oid()))).await?.is_some())
}

/// Guards the tables that lack the trigger, as those of format 1 do. One that cannot be guarded now shows as drifted.
pub(super) async fn install(session: Session, namespace: &str) -> Result<()> {
    create_function(&session, namespace).await?;
    // A trigger that is lost in a crash is made again at the next start.
    let sql = format!(
        "SET synchronous_commit = off; SET lock_timeout = {};
         SELECT substr(relname, 2) FROM pg_class c
          WHERE relnamespace = '{namespace}'::regnamespace AND relkind = 'r' AND relname ~ '^r[0-9]+$' AND NOT {}",
        POSTGRES_ROWS_LOCK_TIMEOUT.as_millis(),
        exists("c.oid")
    );
    for region in session.table(&sql).await?.into_iter().filter_map(|[id]| id.parse().ok().map(RegionId)) {
        let site = Site::new(&session, namespace, region);
        if let Err(fault) = site.run(&create(&site, Relation::Rows)).await {
            tracing::warn!(region = region.0, "cannot guard its table against direct writes: {fault}");
        }
    }
    Ok(())
}
