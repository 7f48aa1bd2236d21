//! Connections to the store's database, each with the statements that it has prepared.

use std::collections::HashMap;
use std::error::Error as _;
use std::time::Duration;

use metasrv_pg::{Profile, Session, Target};
use parking_lot::Mutex;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Row, Statement};

use crate::backend::newer_format;
use crate::limits::CALL_TIMEOUT;
use crate::limits::postgres::{IDLE_CONNECTIONS, SNAPSHOT_IDLE};
use crate::{Error, Result};

const FORMAT: i64 = 1;
const PROFILE: Profile = Profile {
    lock_timeout: CALL_TIMEOUT,
    idle_transaction_timeout: SNAPSHOT_IDLE,
    // Every statement is best served by an index, also while the statistics still show an empty table.
    settings: &[
        ("search_path", "pg_catalog,metasrv_store"),
        ("enable_seqscan", "off"),
        ("enable_bitmapscan", "off"),
        ("enable_hashjoin", "off"),
        ("enable_mergejoin", "off"),
        ("plan_cache_mode", "force_generic_plan"),
        ("jit", "off"),
    ],
};

pub(super) type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

pub(super) struct Link {
    session: Session<metasrv_pg::Error>,
    statements: HashMap<&'static str, Statement>,
}

impl Link {
    pub async fn query(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        if !self.statements.contains_key(sql) {
            self.statements.insert(sql, self.session.prepare(sql).await.map_err(unavailable)?);
        }
        self.session.query(&self.statements[sql], parameters).await.map_err(unavailable)
    }
}

/// A link is taken for one call. One whose call fails or is dropped is closed.
pub(super) struct Links {
    target: Target,
    idle: Mutex<Vec<Link>>,
}

impl Links {
    pub fn new(url: &str) -> Result<Self> {
        let unusable = |error| Error::Unusable { store: "postgres://".into(), reason: describe(&error) };
        Ok(Self { target: Target::from_environment(url, "metasrv store").map_err(unusable)?, idle: Mutex::default() })
    }

    /// Reports what only an operator can mend. Later the same errors may be those of a failover, and are waited out.
    pub async fn check(&self, patience: Duration) -> Result<()> {
        let is_lasting = |error: &metasrv_pg::Error| match error {
            metasrv_pg::Error::Postgres { source } => {
                source.code().is_some_and(|code| ["28", "3D", "42"].contains(&&code.code()[..2]))
            }
            error => matches!(error, metasrv_pg::Error::Refused { .. }),
        };
        match tokio::time::timeout(patience, self.connect()).await {
            Ok(Ok(link)) => link.map(|link| self.give_back(link)),
            Ok(Err(error)) if is_lasting(&error) => Err(self.unusable(describe(&error))),
            _ => Ok(()),
        }
    }

    pub async fn take(&self) -> Result<Link> {
        let idle = {
            let mut idle = self.idle.lock();
            idle.retain(|link| !link.session.is_closed());
            idle.pop()
        };
        match idle {
            Some(link) => Ok(link),
            None => self.connect().await.map_err(|error| Error::unavailable(describe(&error)))?,
        }
    }

    pub fn give_back(&self, link: Link) {
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_CONNECTIONS {
            idle.push(link);
        }
    }

    /// One statement, in a transaction of its own.
    pub async fn query(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let mut link = self.take().await?;
        // The idle ones lead to the same server.
        let rows = link.query(sql, parameters).await.inspect_err(|_| self.idle.lock().clear())?;
        self.give_back(link);
        Ok(rows)
    }

    async fn connect(&self) -> Result<Result<Link>, metasrv_pg::Error> {
        let session = self.target.connect::<metasrv_pg::Error>(&PROFILE).await?;
        session.batch_execute(include_str!("schema.sql")).await?;
        Ok(match session.number("SELECT format FROM election").await? {
            ..=FORMAT => Ok(Link { session, statements: HashMap::new() }),
            newer => Err(self.unusable(newer_format(newer, FORMAT))),
        })
    }

    fn unusable(&self, reason: String) -> Error {
        Error::Unusable { store: format!("postgres://{}/{}", self.target.address(), self.target.database()), reason }
    }
}

fn unavailable(source: tokio_postgres::Error) -> Error {
    Error::unavailable(describe(&source.into()))
}

/// The driver's own message says only what kind of error it is.
fn describe(error: &metasrv_pg::Error) -> String {
    match error {
        metasrv_pg::Error::Postgres { source } => match (source.as_db_error(), source.source()) {
            (Some(answer), _) => answer.message().to_owned(),
            (None, Some(cause)) => format!("{source}: {cause}"),
            (None, None) => source.to_string(),
        },
        error => error.to_string(),
    }
}
