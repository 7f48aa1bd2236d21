//! The stream of a replication slot. A task of its own reads ahead a little, and keeps answering the source while
//! nobody takes what it has read.

use std::path::Path;

use metasrv_catalog::job::{ChangeEvent, Connection, Lsn};
use pgwire_replication::{PgWireError, ReplicationClient, ReplicationConfig, ReplicationEvent};
use tokio::time::timeout;
use tokio_postgres::Config;

use super::pgoutput::{Decoder, Projection};
use crate::error::LOGIN_FIX;
use crate::limits::{LOG_BUFFER_MESSAGES, POSTGRES_CONNECT_TIMEOUT, SLOT_FEEDBACK_INTERVAL};
use crate::postgres::{Failed, Target, Tunnel};
use crate::{Error, Result, postgres};

pub struct ChangeStream {
    client: ReplicationClient,
    decoder: Decoder,
    _tunnel: Option<Tunnel>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Received {
    /// With the size of its message.
    Event(ChangeEvent, usize),
    /// Every transaction that committed before this has been sent.
    Reached(Lsn),
}

impl ChangeStream {
    /// Streams the transactions that commit at `start` or later, and acknowledges those before. The slot's
    /// publication bears its name.
    pub async fn start(
        connection: &Connection,
        secrets: Option<&Path>,
        slot: &str,
        start: Lsn,
        projection: Projection,
    ) -> Result<Self> {
        let Target { config, ssl } = postgres::config(connection, secrets)?;
        let starting = ssl.attempt(&config, |tls| {
            let (config, projection) = (&config, projection.clone());
            async move {
                let tunnel = match tls {
                    Some(tls) => Some(Tunnel::open(postgres::address(config), tls).await?),
                    None => None,
                };
                Self::start_through(tunnel, config, slot, start, projection).await
            }
        });
        let started = timeout(POSTGRES_CONNECT_TIMEOUT, starting).await;
        started.map_err(|_| Error::passing("the source does not start to replicate"))?
    }

    async fn start_through(
        tunnel: Option<Tunnel>,
        config: &Config,
        slot: &str,
        start: Lsn,
        projection: Projection,
    ) -> Result<Self, Failed<Error>> {
        let (host, port) = tunnel.as_ref().map_or_else(|| postgres::address(config), Tunnel::address);
        let user = config.get_user().unwrap_or_default();
        let password = str::from_utf8(config.get_password().unwrap_or_default())
            .map_err(|_| Failed::Other(Error::refused("the password is not UTF-8", "Change it at the source")))?;
        let settings = postgres::SETTINGS.map(|(name, value)| format!(" -c {name}={value}")).concat();
        let config = ReplicationConfig::new(host, user, password, config.get_dbname().unwrap_or(user), slot, slot)
            .with_port(port)
            .with_options(config.get_options().unwrap_or_default().to_owned() + &settings)
            .with_application_name(config.get_application_name().unwrap_or_default())
            .with_start_lsn(pgwire_replication::Lsn(start.0))
            .with_status_interval(SLOT_FEEDBACK_INTERVAL)
            .with_wakeup_interval(SLOT_FEEDBACK_INTERVAL)
            .with_buffer_size(LOG_BUFFER_MESSAGES);
        let failed = |error: PgWireError| {
            let is_login = matches!(&error, PgWireError::Server(text) if text.contains("(SQLSTATE 28"));
            if is_login { Failed::Login(error.into()) } else { Failed::Other(error.into()) }
        };
        let client = ReplicationClient::connect(config).await.map_err(failed)?;
        let mut stream = Self { client, decoder: Decoder::new(projection), _tunnel: tunnel };
        stream.client.wait_started().await.map_err(failed)?;
        Ok(stream)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Received> {
        loop {
            let message = self.client.recv().await?.ok_or_else(|| Error::passing("the source ended replication"))?;
            let bytes = match &message {
                ReplicationEvent::KeepAlive { wal_end, .. } => return Ok(Received::Reached(Lsn(wal_end.0))),
                ReplicationEvent::XLogData { data, .. } | ReplicationEvent::Message { content: data, .. } => data.len(),
                _ => 0,
            };
            if let Some(event) = self.decoder.decode(message)? {
                return Ok(Received::Event(event, bytes));
            }
        }
    }

    /// Lets the source forget the transactions that committed before `lsn`.
    pub fn acknowledge(&self, lsn: Lsn) {
        self.client.update_applied_lsn(pgwire_replication::Lsn(lsn.0));
    }
}

/// Closing the socket frees the slot at once, and leaves no task waiting on a source that does not answer.
impl Drop for ChangeStream {
    fn drop(&mut self) {
        self.client.abort();
    }
}

impl From<PgWireError> for Error {
    fn from(error: PgWireError) -> Self {
        match error {
            PgWireError::Server(text) => match text.trim_end_matches(')').rsplit_once(" (SQLSTATE ") {
                Some((message, code)) => Self::of_postgres(code, message),
                None => Self::of_postgres("", &text),
            },
            PgWireError::Auth(_) => Self::refused(format!("replication failed: {error}"), LOGIN_FIX),
            _ => Self::passing(format!("replication failed: {error}")),
        }
    }
}
