//! Whether a server can feed a job, and take no harm from that.

use metasrv_types::quote_identifier;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::{Error, Result};

/// Returns when the server started. Within one run, its history cannot fork.
pub(crate) async fn check_server(client: &Client) -> Result<String> {
    const QUERY: &str = r#"
        SELECT current_setting('wal_level'), rolname::text, rolsuper OR rolreplication OR EXISTS (
                   SELECT FROM pg_roles hosted WHERE rolname = $1 AND pg_has_role(hosted.oid, 'MEMBER')),
               regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[\s,()"]+')
                   && ARRAY['*', lower(current_setting('application_name'))],
               pg_postmaster_start_time()::text
        FROM pg_roles WHERE rolname = session_user"#;
    // Amazon RDS grants the right through a role.
    let row = client.query_typed_one(QUERY, &[(&"rds_replication", Type::TEXT)]).await?;
    let (wal_level, user): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
    let user = quote_identifier(user);
    if wal_level != "logical" {
        let fix = "Run this at the source, and then restart it: ALTER SYSTEM SET wal_level = logical;";
        return Err(Error::refused(format!("the source has wal_level = {wal_level}"), fix));
    }
    if !row.try_get::<_, bool>(2)? {
        let fix = format!("Run at the source: ALTER ROLE {user} REPLICATION;");
        return Err(Error::refused(format!("user {user} may not replicate"), fix));
    }
    if row.try_get(3)? {
        let cause =
            "the source's synchronous_standby_names would take the job for a standby, and have commits wait for it";
        return Err(Error::refused(cause, "List the real standbys there by name, without *, and reload the source"));
    }
    Ok(row.try_get(4)?)
}
