//! Refuses a pooler that lends one server process to several clients, as PgBouncer does in transaction mode.
//!
//! Settings, advisory locks and prepared statements belong to that process. Behind such a pooler they would leak to
//! other clients, and be missing from the next transaction. Nothing here leaves a trace in the process.

use crate::limits::POOLER_ROUNDS;
use crate::{Error, Session, TextRow};

/// No pooler tells its mode, so this looks at how it behaves. A pooler that lends the process used last gives two
/// connections the same one. A pooler that takes turns gives one connection several.
pub(crate) async fn require_own_processes<E>(first: &Session<E>, second: &Session<E>) -> Result<(), Error> {
    let own = [process_id(first).await?, process_id(second).await?];
    let mut is_shared = own[0] == own[1];
    for _ in 0..POOLER_ROUNDS {
        is_shared = is_shared || process_id(second).await? != own[1] || process_id(first).await? != own[0];
    }
    if is_shared {
        let cause = "a pooler shares its sessions among clients, as PgBouncer does in transaction mode";
        return Err(Error::refused(cause, "Connect to PostgreSQL itself, or through a pool in session mode"));
    }
    Ok(())
}

async fn process_id<E>(session: &Session<E>) -> Result<Vec<TextRow>, Error> {
    Ok(session.try_rows("SELECT pg_catalog.pg_backend_pid()").await?)
}
