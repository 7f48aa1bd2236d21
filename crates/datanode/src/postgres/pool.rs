//! The engine's connections, and what PostgreSQL's errors mean to its callers.

use std::error::Error as _;
use std::ops::Deref;

use metasrv_pg::{Profile, Target};
use metasrv_types::{NodeId, quote_literal};
use tokio_postgres::error::{DbError, SqlState};

use super::guard;
use super::ownership::Claim;
use crate::error::Error;
use crate::fault::{Fault, Result};
use crate::limits::{
    POSTGRES_CONNECTIONS, POSTGRES_DDL_LOCK_TIMEOUT, POSTGRES_IDLE_TRANSACTION_TIMEOUT, POSTGRES_POOL_WAIT,
};

pub(super) type Session = metasrv_pg::Session<Fault>;
pub(super) type Lease<'a> = metasrv_pg::Lease<'a, Fault>;

/// An engine also evaluates users' expressions, which must mean the same on every shard.
const PROFILE: Profile = Profile {
    lock_timeout: POSTGRES_DDL_LOCK_TIMEOUT,
    idle_transaction_timeout: POSTGRES_IDLE_TRANSACTION_TIMEOUT,
    settings: &[
        ("search_path", "public, pg_temp"),
        ("timezone_abbreviations", "Default"),
        ("lc_numeric", "C"),
        ("lc_time", "C"),
        ("xmlbinary", "base64"),
        ("default_text_search_config", "pg_catalog.english"),
        ("default_table_access_method", "heap"),
        ("plpgsql.extra_errors", "none"),
        ("client_min_messages", "error"),
        guard::PASS,
    ],
};

/// The sessions of this process, which end if another takes the node over.
pub(super) struct Pool {
    sessions: metasrv_pg::Pool<Fault>,
    claim: Claim,
}

impl Pool {
    pub fn new(url: &str, node: NodeId) -> Result<Self, Error> {
        let usage = |error| Error::Usage { message: format!("cannot use the engine: {error}") };
        let (target, claim) = (Target::from_environment(url, "metasrv datanode").map_err(usage)?, Claim::new(node));
        let sessions =
            metasrv_pg::Pool::new(target, PROFILE, claim.prelude(), POSTGRES_CONNECTIONS, POSTGRES_POOL_WAIT);
        Ok(Self { sessions, claim })
    }

    /// Names the database without the credentials.
    pub fn describe(&self) -> String {
        format!("PostgreSQL database {} at {}", self.target().database(), self.target().address())
    }

    /// The node is this process's for as long as the returned session is open and in use.
    pub async fn take_ownership(&self) -> Result<Session> {
        let session = self.connect_without_prelude().await?;
        self.claim.take(&session).await?;
        Ok(session)
    }
}

impl Deref for Pool {
    type Target = metasrv_pg::Pool<Fault>;

    fn deref(&self) -> &Self::Target {
        &self.sessions
    }
}

/// Runs `sql` and takes it back, locks included.
pub(super) fn rehearsal(sql: &str) -> String {
    format!("SAVEPOINT rehearsal; {sql}; ROLLBACK TO rehearsal; RELEASE rehearsal")
}

/// An SQL array of texts.
pub(super) fn array(texts: impl Iterator<Item = impl AsRef<str>>) -> String {
    format!("ARRAY[{}]::text[]", texts.map(|text| quote_literal(text.as_ref())).collect::<Vec<_>>().join(", "))
}

impl From<metasrv_pg::Error> for Fault {
    fn from(error: metasrv_pg::Error) -> Self {
        match error {
            metasrv_pg::Error::Exhausted => Self::busy(error),
            metasrv_pg::Error::Postgres { source } => Self::unavailable(Self::from(source)),
            other => Self::unavailable(other),
        }
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), error.source()) {
            (Some(refusal), _) => refusal.into(),
            (None, Some(cause)) => Self::unavailable(format!("PostgreSQL: {error}: {cause}")),
            (None, None) => Self::unavailable(format!("PostgreSQL: {error}")),
        }
    }
}

impl From<&DbError> for Fault {
    fn from(error: &DbError) -> Self {
        /// The shard is not as metasrv left it.
        const DRIFT: [SqlState; 5] = [
            SqlState::UNDEFINED_TABLE,
            SqlState::UNDEFINED_COLUMN,
            SqlState::DUPLICATE_TABLE,
            SqlState::DUPLICATE_OBJECT,
            SqlState::INVALID_COLUMN_REFERENCE,
        ];
        let (state, cause) = (error.code(), metasrv_types::postgres_message(error.code().code(), error.message()));
        let message = format!("PostgreSQL: {cause}");
        match state.code().get(..2).unwrap_or_default() {
            _ if *state == SqlState::LOCK_NOT_AVAILABLE => Fault::busy(message),
            _ if DRIFT.contains(state) => Fault::drifted(message),
            _ if *state == SqlState::INSUFFICIENT_PRIVILEGE => Fault::failed(message),
            _ if matches!(*state, SqlState::DISK_FULL | SqlState::CONFIGURATION_LIMIT_EXCEEDED) => {
                Fault::Full(format!("{message}. {}", crate::space::way_to_space!()))
            }
            // Deadlocks and failures to serialize.
            "40" => Fault::busy(message),
            // Connections, a standby or an ended transaction, resources, shutdowns, I/O.
            "08" | "25" | "53" | "57" | "58" => Fault::unavailable(message),
            // Values, constraints, definitions, limits.
            "22" | "23" | "42" | "54" => Fault::misfit(None, cause),
            // A function's own detail may quote a row.
            "P0" => Fault::failed(message),
            _ => Fault::failed(error.detail().map_or(message.clone(), |detail| format!("{message} ({detail})"))),
        }
    }
}
