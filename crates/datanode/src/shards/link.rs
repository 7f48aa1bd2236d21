//! Connections to sites, and what their errors mean.
//!
//! A file runs with the settings of its role and database, as under psql, and not with those that other sessions pin.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use metasrv_catalog::fleet::{Cause, Stop};
use metasrv_catalog::job::Connection;
use metasrv_pg::{Profile, Session, Target};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::Statement;
use tokio_postgres::error::{DbError, Severity, SqlState};

use super::Site;
use crate::limits::{SHARD_IDLE_TIME, SHARD_NODE_SILENCE, SHARD_SEQUEL_TIME};

pub(super) type Result<T, E = Halt> = std::result::Result<T, E>;

const PROFILE: Profile =
    Profile { lock_timeout: SHARD_NODE_SILENCE, idle_transaction_timeout: SHARD_NODE_SILENCE, settings: &[] };

/// The pinned settings that stay in force around a file, since they protect the shard and change no result.
const GREETING: &str = "
    SELECT pg_backend_pid(), (SELECT reset_val FROM pg_settings WHERE name = 'search_path'),
           string_agg(format('SET %s = %L;', name, current_setting(name)), '')
      FROM unnest(ARRAY['standard_conforming_strings', 'synchronous_commit', 'lock_timeout', 'idle_session_timeout',
                        'idle_in_transaction_session_timeout', 'tcp_keepalives_idle', 'tcp_keepalives_interval',
                        'tcp_user_timeout']) name";
/// Ends a long statement whose datanode has died. Not every platform has it.
const NOTICE_HANG_UP: &str = "SET client_connection_check_interval = '500ms';";
const OWN_SETTINGS: &str = "SET search_path = pg_catalog, pg_temp; SET statement_timeout = 0;";

pub(super) struct Link {
    session: Session<Halt>,
    pub process: i32,
    /// The role's own.
    pub search_path: String,
    /// Takes back all that a file has set, and puts the settings for metasrv's own statements in force.
    pub reset: String,
    pub stamp: OnceCell<Statement>,
    pub objects: OnceCell<Statement>,
    /// A file has prepared or deallocated statements, so no other file gets the session.
    pub is_spoiled: AtomicBool,
    /// The procedure whose file has more parts to run in this session.
    pub kept_for: Mutex<Option<String>>,
}

impl Deref for Link {
    type Target = Session<Halt>;

    fn deref(&self) -> &Session<Halt> {
        &self.session
    }
}

/// One idle connection for each site, with the time until which it is kept.
#[derive(Clone)]
pub(super) struct Links {
    secrets: Option<Arc<PathBuf>>,
    idle: Arc<Mutex<BTreeMap<Site, (Link, Instant)>>>,
}

impl Links {
    pub fn new(secrets: Option<PathBuf>) -> Self {
        Self { secrets: secrets.map(Arc::new), idle: Arc::default() }
    }

    pub async fn connect(&self, Connection { url, password_secret }: &Connection) -> Result<Session<Halt>> {
        let secrets = self.secrets.as_deref().map(PathBuf::as_path);
        let target = Target::from_secrets(url, password_secret.as_deref(), secrets)?;
        target.connect(&PROFILE).await.map_err(|error| {
            let cause = Halt::from(error).0.message;
            Halt::new(Cause::Unreachable, format!("cannot connect to {}: {cause}", target.address()))
        })
    }

    pub async fn take(&self, site: &Site) -> Result<Link> {
        let idle = self.idle.lock().remove(site);
        if let Some((link, _)) = idle.filter(|(link, _)| !link.is_closed()) {
            return Ok(link);
        }
        let session = self.connect(&site.connection).await?;
        let (greeting, hang_up) = tokio::join!(session.table(GREETING), session.batch_execute(NOTICE_HANG_UP));
        let [process, search_path, kept] = greeting?.pop().unwrap_or_default();
        let hang_up = if hang_up.is_ok() { NOTICE_HANG_UP } else { "" };
        let reset = format!("SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; {kept}{hang_up}{OWN_SETTINGS}");
        session.batch_execute(&reset).await?;
        let (process, (stamp, objects, is_spoiled, kept_for)) = (process.parse().unwrap_or(0), Default::default());
        Ok(Link { session, process, search_path, reset, stamp, objects, is_spoiled, kept_for })
    }

    /// After an order, which has ended its transaction.
    pub async fn release(&self, site: &Site, link: Link) {
        let is_kept = link.kept_for.lock().is_some();
        let rest = if is_kept { "" } else { "CLOSE ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES;" };
        let is_reusable = is_kept || !link.is_spoiled.load(Relaxed);
        if link.batch_execute(&format!("{rest} SELECT pg_advisory_unlock_all()")).await.is_ok() && is_reusable {
            self.put_back(site, link);
        }
    }

    pub fn put_back(&self, site: &Site, link: Link) {
        let is_kept = link.kept_for.lock().is_some();
        let until = Instant::now() + if is_kept { SHARD_SEQUEL_TIME } else { SHARD_IDLE_TIME };
        let mut idle = self.idle.lock();
        if is_kept || !idle.contains_key(site) {
            idle.insert(site.clone(), (link, until));
        }
        let (idle, site) = (self.idle.clone(), site.clone());
        tokio::spawn(async move {
            sleep_until(until).await;
            let mut idle = idle.lock();
            if idle.get(&site).is_some_and(|(_, kept_until)| *kept_until <= until) {
                idle.remove(&site);
            }
        });
    }
}

pub(super) struct Halt(pub Box<Stop>);

impl Halt {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self(Box::new(Stop::new(cause, message)))
    }
}

impl From<metasrv_pg::Error> for Halt {
    fn from(error: metasrv_pg::Error) -> Self {
        match error {
            metasrv_pg::Error::Postgres { source } => source.into(),
            other => Self::new(Cause::Unreachable, other.to_string()),
        }
    }
}

impl From<tokio_postgres::Error> for Halt {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = std::error::Error::source(&error);
            let is_broken = error.is_closed() || cause.is_some_and(|cause| cause.is::<std::io::Error>());
            let message = cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
            return Self::new(if is_broken { Cause::Unreachable } else { Cause::Failed }, message);
        };
        let contended =
            [SqlState::LOCK_NOT_AVAILABLE, SqlState::T_R_DEADLOCK_DETECTED, SqlState::T_R_SERIALIZATION_FAILURE];
        let cause = match refusal.parsed_severity() {
            Some(Severity::Fatal | Severity::Panic) => Cause::Unreachable,
            _ if contended.contains(refusal.code()) => Cause::Blocked,
            _ => Cause::Failed,
        };
        Self::new(cause, describe(refusal))
    }
}

fn describe(error: &DbError) -> String {
    let mut message = format!("{} (SQLSTATE {})", error.message(), error.code().code());
    // A whole row may hold anything.
    let detail = error.detail().filter(|detail| !detail.starts_with("Failing row"));
    for sentence in detail.into_iter().chain(error.hint()) {
        message.extend([". ", sentence.trim_end_matches('.')]);
    }
    message
}
