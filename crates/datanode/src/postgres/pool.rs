//! A bounded pool of connections, which replaces those that break, and what PostgreSQL's errors mean to a caller.

use std::error::Error as _;
use std::ops::Deref;
use std::str::FromStr;

use metasrv_stream::postgres::{ConnectError, Ssl};
use metasrv_types::quote_literal;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::config::Host;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};

use crate::engine::TextRow;
use crate::error::{Error, UsageSnafu};
use crate::fault::{Fault, Result};
use crate::limits::{
    POSTGRES_CONNECT_TIMEOUT, POSTGRES_CONNECTIONS, POSTGRES_DDL_LOCK_TIMEOUT, POSTGRES_IDLE_TRANSACTION_TIMEOUT,
    POSTGRES_POOL_WAIT,
};

/// Text forms, quoting and names must not depend on how the server or the role is configured.
pub(super) const TEXT_SETTINGS: [&str; 9] = [
    "DateStyle = 'ISO, MDY'",
    "IntervalStyle = postgres",
    "TimeZone = 'UTC'",
    "lc_monetary = 'C'",
    "extra_float_digits = 3",
    "bytea_output = hex",
    "standard_conforming_strings = on",
    "quote_all_identifiers = off",
    "search_path = public, pg_temp",
];

pub(super) struct Pool {
    config: Config,
    ssl: Ssl,
    idle: Mutex<Vec<Session>>,
    permits: Semaphore,
}

impl Pool {
    pub fn new(url: &str) -> Result<Self, Error> {
        let usage = |message: String| Error::Usage { message };
        let (url, ssl) = Ssl::take_from(url, |variable| std::env::var(variable).ok()).map_err(usage)?;
        // The parser's errors quote the URL, and an unescaped password spills into the host.
        let is_sound = |host: &Host| !matches!(host, Host::Tcp(name) if name.contains('@'));
        let Some(mut config) = Config::from_str(&url).ok().filter(|config| config.get_hosts().iter().all(is_sound))
        else {
            let message = "the engine is not a valid URL. Write postgres://USER:PASSWORD@HOST:PORT/DATABASE, and \
                           percent-encode any punctuation in the password";
            return UsageSnafu { message }.fail();
        };
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("metasrv datanode");
        }
        config
            .keepalives_idle(POSTGRES_IDLE_TRANSACTION_TIMEOUT / 3)
            .tcp_user_timeout(POSTGRES_IDLE_TRANSACTION_TIMEOUT);
        Ok(Self { config, ssl, idle: Mutex::default(), permits: Semaphore::new(POSTGRES_CONNECTIONS) })
    }

    /// Names the database without the credentials.
    pub fn describe(&self) -> String {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(path)) => path.display().to_string(),
            None => String::new(),
        };
        let port = self.config.get_ports().first().unwrap_or(&5432);
        format!("PostgreSQL database {} at {host}:{port}", self.config.get_dbname().unwrap_or_default())
    }

    pub async fn lease(&self) -> Result<Lease<'_>> {
        let permit = timeout(POSTGRES_POOL_WAIT, self.permits.acquire()).await;
        let permit = permit.map_err(|_| Fault::busy("all of the node's connections to PostgreSQL are in use"))?;
        let permit = permit.map_err(|_| Fault::unavailable("the node has stopped"))?;
        let idle = {
            let mut idle = self.idle.lock();
            idle.retain(|session| !session.client.is_closed());
            idle.pop()
        };
        let session = match idle {
            Some(session) => session,
            None => self.connect().await?,
        };
        Ok(Lease { pool: self, session: Some(session), is_clean: false, _permit: permit })
    }

    /// A connection outside the pool's count.
    pub async fn connect(&self) -> Result<Session> {
        if self.permits.is_closed() {
            return Err(Fault::unavailable("the node has stopped"));
        }
        let connected = timeout(POSTGRES_CONNECT_TIMEOUT, self.ssl.connect(&self.config)).await;
        let connected = connected.map_err(|_| Fault::unavailable("PostgreSQL does not answer"))?;
        let (client, driver) = connected.map_err(|error| match error {
            ConnectError::Postgres(error) => Fault::unavailable(Fault::from(error)),
            ConnectError::Tls(reason) => Fault::unavailable(reason),
        })?;
        let text_settings: String = TEXT_SETTINGS.iter().map(|setting| format!("SET {setting};")).collect();
        let settings = format!(
            "{text_settings} SET client_min_messages = error; SET statement_timeout = 0;
             SET default_transaction_isolation = 'read committed';
             SET lock_timeout = {}; SET idle_in_transaction_session_timeout = {};
             SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
            POSTGRES_DDL_LOCK_TIMEOUT.as_millis(),
            POSTGRES_IDLE_TRANSACTION_TIMEOUT.as_millis(),
        );
        client.batch_execute(&settings).await?;
        Ok(Session { client, driver })
    }

    pub fn close(&self) {
        self.permits.close();
        self.idle.lock().clear();
    }
}

/// One connection. Statements go as text, several to a round trip.
pub(super) struct Session {
    pub client: Client,
    driver: AbortHandle,
}

impl Session {
    /// The rows of every statement in `sql`.
    pub async fn rows(&self, sql: &str) -> Result<Vec<TextRow>> {
        Ok(self.try_rows(sql).await?)
    }

    /// [`Self::rows`], for a caller that words the error itself.
    pub async fn try_rows(&self, sql: &str) -> Result<Vec<TextRow>, tokio_postgres::Error> {
        let row = |message| if let SimpleQueryMessage::Row(row) = message { Some(text_row(&row)) } else { None };
        self.client.simple_query(sql).await?.into_iter().filter_map(row).collect()
    }

    /// Rows of `N` columns, with nulls as empty strings.
    pub async fn table<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>> {
        let row = |row: TextRow| {
            let mut cells = row.into_iter();
            std::array::from_fn(|_| cells.next().flatten().unwrap_or_default())
        };
        Ok(self.rows(sql).await?.into_iter().map(row).collect())
    }

    /// The first cell, if there is one and it is not null.
    pub async fn text(&self, sql: &str) -> Result<Option<String>> {
        Ok(self.rows(sql).await?.into_iter().flatten().next().flatten())
    }

    pub async fn number<T: FromStr>(&self, sql: &str) -> Result<T> {
        let number = self.text(sql).await?.and_then(|text| text.parse().ok());
        number.ok_or_else(|| Fault::failed(format!("PostgreSQL gave no number for: {sql}")))
    }
}

pub(super) fn text_row(row: &SimpleQueryRow) -> Result<TextRow, tokio_postgres::Error> {
    (0..row.len()).map(|position| Ok(row.try_get(position)?.map(str::to_owned))).collect()
}

/// Runs `sql` and takes it back, locks included.
pub(super) fn rehearsal(sql: &str) -> String {
    format!("SAVEPOINT rehearsal; {sql}; ROLLBACK TO rehearsal; RELEASE rehearsal")
}

/// An SQL array of texts.
pub(super) fn array(texts: impl Iterator<Item = impl AsRef<str>>) -> String {
    format!("ARRAY[{}]::text[]", texts.map(|text| quote_literal(text.as_ref())).collect::<Vec<_>>().join(", "))
}

/// A connection on loan. Unless it is [finished](Self::finish) it is closed, which rolls back what it had begun.
pub(super) struct Lease<'a> {
    pool: &'a Pool,
    session: Option<Session>,
    is_clean: bool,
    _permit: SemaphorePermit<'a>,
}

impl Lease<'_> {
    /// Commits after a success, and rolls back after a failure.
    pub async fn finish<T>(&mut self, result: Result<T>) -> Result<T> {
        let ended = self.client.batch_execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        self.is_clean = ended.is_ok();
        let value = result?;
        ended?;
        Ok(value)
    }
}

impl Deref for Lease<'_> {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.session.as_ref().expect("a lease holds its session until it is dropped")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        match self.session.take() {
            // Left alone, the driver would read the rest of an abandoned scan, with its lock held.
            Some(session) if !self.is_clean => session.driver.abort(),
            Some(session) if !self.pool.permits.is_closed() => self.pool.idle.lock().push(session),
            _ => {}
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
        let (state, message) = (error.code(), format!("PostgreSQL: {}", error.message()));
        match state.code().get(..2).unwrap_or_default() {
            _ if *state == SqlState::LOCK_NOT_AVAILABLE => Fault::busy(message),
            _ if DRIFT.contains(state) => Fault::drifted(message),
            _ if *state == SqlState::INSUFFICIENT_PRIVILEGE => Fault::failed(message),
            _ if matches!(*state, SqlState::DISK_FULL | SqlState::CONFIGURATION_LIMIT_EXCEEDED) => Fault::Full(message),
            // Deadlocks and failures to serialize.
            "40" => Fault::busy(message),
            // Connections, a standby or an ended transaction, resources, shutdowns, I/O.
            "08" | "25" | "53" | "57" | "58" => Fault::unavailable(message),
            // Values, constraints, definitions, limits.
            "22" | "23" | "42" | "54" => Fault::misfit(None, error.message()),
            _ => Fault::failed(error.detail().map_or(message.clone(), |detail| format!("{message} ({detail})"))),
        }
    }
}
