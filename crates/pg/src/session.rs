//! One connection, with its settings pinned, to a server that is fit for use.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::str::FromStr;

use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use crate::limits::{CONNECT_TIMEOUT, GOODBYE_TIMEOUT, OLDEST_VERSION};
use crate::{CallerError, Error, Locale, Profile, Target, Version, pooler, settings};

/// PostgreSQL's text form of each value of a row.
pub type TextRow = Vec<Option<String>>;

/// Changes nothing beyond its own transaction, since the session may yet turn out to be shared. The last column is the
/// application's name if it came with the login. A pooler logs in by itself, and sets the name afterwards.
const GREETING: &str = "
    SELECT pg_catalog.set_config(name, '0', true)
      FROM (VALUES ('statement_timeout'), ('transaction_timeout')) timeouts (name)
     WHERE pg_catalog.current_setting(name, true) IS NOT NULL;
    SELECT pg_catalog.current_setting('server_version_num')::int / 10000,
           (SELECT setting FROM pg_catalog.pg_settings WHERE name = 'application_name' AND source = 'client')";

const WRITABLE: &str = "SELECT pg_catalog.pg_is_in_recovery(), pg_catalog.current_setting('transaction_read_only')";

/// Dropping it closes the connection, even if a query is unanswered. `E` is the caller's [error type](CallerError).
pub struct Session<E> {
    pub client: Client,
    version: Version,
    locale: Locale,
    driver: AbortHandle,
    _alive: oneshot::Sender<()>,
    error: PhantomData<fn() -> E>,
}

impl Target {
    /// Refuses a server that is too old, that takes no writes, or whose sessions a pooler shares out.
    pub async fn connect<E>(&self, profile: &Profile) -> Result<Session<E>, Error> {
        let connected = timeout(CONNECT_TIMEOUT, Box::pin(self.set_up(profile))).await;
        connected.map_err(|_| Error::unavailable("PostgreSQL does not answer"))?
    }

    async fn set_up<E>(&self, profile: &Profile) -> Result<Session<E>, Error> {
        let mut session = self.log_in().await?;
        let [version, name] = cells(session.try_rows(GREETING).await?.pop().unwrap_or_default());
        session.version = Version(version.parse().unwrap_or_default());
        if session.version < OLDEST_VERSION {
            let fix = format!("Upgrade it to version {} or later", OLDEST_VERSION.0);
            return Err(Error::refused(format!("the server is PostgreSQL {version}"), fix));
        }
        if name.is_empty() || self.config.get_application_name() != Some(&name) {
            pooler::require_own_processes(&session, &self.log_in().await?).await?;
        }
        session.client.batch_execute(&settings::statements(session.version, profile)).await?;
        session.require_writable().await?;
        session.locale = Locale::read(&session).await?;
        Ok(session)
    }

    async fn log_in<E>(&self) -> Result<Session<E>, Error> {
        let (client, connection) = self.ssl.connect(&self.config).await?;
        let (alive, dropped) = oneshot::channel();
        let abandoned = async {
            dropped.await.ok();
            sleep(GOODBYE_TIMEOUT).await;
        };
        let driver = tokio::spawn(async {
            tokio::select! {
                _ = connection => {}
                () = abandoned => {}
            }
        });
        let (version, locale, driver) = (Version(0), Locale::default(), driver.abort_handle());
        Ok(Session { client, version, locale, driver, _alive: alive, error: PhantomData })
    }
}

impl<E> Session<E> {
    pub fn version(&self) -> Version {
        self.version
    }

    pub fn locale(&self) -> &Locale {
        &self.locale
    }

    /// Checked at every connect. A server can also be made read-only under a session.
    pub async fn require_writable(&self) -> Result<(), Error> {
        let [is_standby, is_read_only] = cells(self.try_rows(WRITABLE).await?.pop().unwrap_or_default());
        if is_standby == "t" {
            Err(Error::refused("the server is a read-only standby", "Give the url of its primary"))
        } else if is_read_only == "on" {
            Err(Error::refused("the database is read-only", "Turn default_transaction_read_only off"))
        } else {
            Ok(())
        }
    }

    /// [`Self::rows`], for a caller that words the error itself.
    pub async fn try_rows(&self, sql: &str) -> Result<Vec<TextRow>, tokio_postgres::Error> {
        let row = |message| if let SimpleQueryMessage::Row(row) = message { Some(text_row(&row)) } else { None };
        self.client.simple_query(sql).await?.into_iter().filter_map(row).collect()
    }

    /// Closes the socket at once, without a goodbye.
    pub(crate) fn abort(self) {
        self.driver.abort();
    }
}

/// These send statements as text, several to a round trip.
impl<E: CallerError> Session<E> {
    /// The rows of every statement in `sql`.
    pub async fn rows(&self, sql: &str) -> Result<Vec<TextRow>, E> {
        Ok(self.try_rows(sql).await?)
    }

    /// Rows of `N` columns, with nulls as empty strings.
    pub async fn table<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>, E> {
        Ok(self.try_rows(sql).await?.into_iter().map(cells).collect())
    }

    /// The first cell, if there is one and it is not null.
    pub async fn text(&self, sql: &str) -> Result<Option<String>, E> {
        Ok(self.try_rows(sql).await?.into_iter().flatten().next().flatten())
    }

    pub async fn number<T: FromStr>(&self, sql: &str) -> Result<T, E> {
        let number = self.text(sql).await?.and_then(|text| text.parse().ok());
        let fix = "Undo what was changed there by hand";
        number.ok_or_else(|| Error::refused(format!("PostgreSQL gave no number for: {sql}"), fix).into())
    }
}

pub fn text_row(row: &SimpleQueryRow) -> Result<TextRow, tokio_postgres::Error> {
    (0..row.len()).map(|position| Ok(row.try_get(position)?.map(str::to_owned))).collect()
}

/// With nulls as empty strings.
pub fn cells<const N: usize>(row: TextRow) -> [String; N] {
    let mut cells = row.into_iter();
    std::array::from_fn(|_| cells.next().flatten().unwrap_or_default())
}

impl<E> Deref for Session<E> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl<E> DerefMut for Session<E> {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl<E> fmt::Debug for Session<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("version", &self.version).finish_non_exhaustive()
    }
}
