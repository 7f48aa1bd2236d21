//! A job's publication, which bears the name of its slot.

use metasrv_pg::Version;
use tokio_postgres::types::Type;

use super::{Feed, TableFacts};
use crate::Result;
use crate::postgres::Session;

pub(super) const PUBLISHES_GENERATED: Version = Version(18);

const EVERY_ACTION: &str = "publish = 'insert, update, delete, truncate'";
/// From version 18, a publication that leaves a generated column out blocks the table's updates and deletes.
const GENERATED_TOO: &str = "publish_generated_columns = stored";

/// Makes the publication, or makes it send the table's every change again.
pub(super) async fn publish(client: &Session, feed: Feed<'_>, facts: &TableFacts) -> Result<()> {
    let (name, table) = (feed.slot()?, &facts.name);
    let mut options = format!("{EVERY_ACTION}, publish_via_partition_root = true");
    if client.version() >= PUBLISHES_GENERATED {
        options += &format!(", {GENERATED_TOO}");
    }
    let statement = match facts.publication {
        None => format!("CREATE PUBLICATION {name} FOR TABLE ONLY {table} WITH ({options})"),
        Some(_) if facts.membership(feed).is_ok() => return Ok(()),
        Some(_) => format!("ALTER PUBLICATION {name} SET TABLE ONLY {table}; ALTER PUBLICATION {name} SET ({options})"),
    };
    facts.check_publishable()?;
    Ok(client.batch_execute(&statement).await?)
}

/// PostgreSQL refuses the application's updates and deletes on a published table whose old rows it cannot log. While
/// that is so, this has the publication send nothing. It goes by the publication, since the table may have been renamed.
pub(crate) async fn keep_harmless(client: &Session, name: &str) -> Result<()> {
    const QUERY: &str = "
        WITH RECURSIVE published (id) AS (
            SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1
            UNION ALL
            SELECT inhrelid FROM published JOIN pg_inherits ON inhparent = id
              JOIN pg_class c ON c.oid = inhrelid AND c.relispartition)
        SELECT pubupdate OR pubdelete, pubinsert OR pubtruncate, coalesce(to_jsonb(p) ->> 'pubgencols' <> 's', false),
               EXISTS (SELECT FROM published JOIN pg_class c ON c.oid = id AND relkind = 'r' WHERE CASE relreplident
                   WHEN 'f' THEN EXISTS (SELECT FROM pg_attribute
                                          WHERE attrelid = id AND attgenerated = 'v' AND NOT attisdropped)
                   ELSE NOT EXISTS (SELECT FROM pg_index WHERE indrelid = id AND indisvalid AND indimmediate
                       AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) END)
          FROM pg_publication p WHERE pubname = $1";
    let Some(row) = client.query_typed_opt(QUERY, &[(&name, Type::TEXT)]).await? else { return Ok(()) };
    let (sends_old_rows, sends_others, lacks_generated, would_block) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
    let option = match (would_block, sends_old_rows, sends_others, lacks_generated) {
        (true, true, ..) => "publish = ''",
        (false, false, false, _) => EVERY_ACTION,
        (.., true) => GENERATED_TOO,
        _ => return Ok(()),
    };
    tracing::warn!("setting {option} on publication {name}");
    Ok(client.batch_execute(&format!("ALTER PUBLICATION {name} SET ({option})")).await?)
}

pub(super) async fn exists(client: &Session, name: &str) -> Result<bool> {
    let query = "SELECT FROM pg_publication WHERE pubname = $1";
    Ok(client.query_typed_opt(query, &[(&name, Type::TEXT)]).await?.is_some())
}
