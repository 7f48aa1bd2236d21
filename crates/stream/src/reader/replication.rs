//! The stream of a replication slot. A task of its own reads ahead a little, and keeps answering the source while
//! nobody takes what it has read.

use std::path::Path;

use metasrv_catalog::job::{ChangeEvent, Connection, Lsn, ReplicaIdentity};
use metasrv_pg::{Endpoint, Failed, Version};
use pgwire_replication::{PgWireError, ReplicationClient, ReplicationConfig};

use super::pgoutput::{Decoder, Projection};
use crate::error::LOGIN_FIX;
use crate::limits::{LOG_BUFFER_MESSAGES, SLOT_FEEDBACK_INTERVAL};
use crate::{Error, ErrorKind, Obstacle, Result, postgres};

pub struct ChangeStream {
    client: ReplicationClient,
    decoder: Decoder,
    _endpoint: Endpoint,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Received {
    /// With the size of its message.
    Event(ChangeEvent, usize),
    /// Every transaction that committed before this has been sent.
    Reached(Lsn),
    /// An update that left a large value as it was, and whose old row was not logged whole.
    Incomplete,
    /// The OID of a partition, ahead of its first change. The change itself comes as the partitioned table's.
    OtherRelation(u32, ReplicaIdentity),
}

impl ChangeStream {
    /// Streams the transactions that commit at `start` or later, and acknowledges those before. The slot's
    /// publication bears its name.
    pub async fn start(
        connection: &Connection,
        secrets: Option<&Path>,
        version: Version,
        slot: &str,
        start: Lsn,
        projection: Projection,
    ) -> Result<Self> {
        let target = postgres::target(connection, secrets)?;
        target.replicate(version, |endpoint| Self::start_at(endpoint, slot, start, projection.clone())).await
    }

    async fn start_at(
        endpoint: Endpoint,
        slot: &str,
        start: Lsn,
        projection: Projection,
    ) -> Result<Self, Failed<Error>> {
        let Endpoint { host, port, user, password, database, application_name, options, .. } = &endpoint;
        let config = ReplicationConfig::new(host, user, password, database, slot, slot)
            .with_port(*port)
            .with_options(options)
            .with_application_name(application_name)
            .with_start_lsn(pgwire_replication::Lsn(start.0))
            .with_status_interval(SLOT_FEEDBACK_INTERVAL)
            .with_wakeup_interval(SLOT_FEEDBACK_INTERVAL)
            .with_buffer_size(LOG_BUFFER_MESSAGES);
        let failed = |error: PgWireError| {
            let is_login = matches!(&error, PgWireError::Server(text) if text.contains("(SQLSTATE 28"));
            if is_login { Failed::Login(error.into()) } else { Failed::Other(error.into()) }
        };
        let client = ReplicationClient::connect(config).await.map_err(failed)?;
        let mut stream = Self { client, decoder: Decoder::new(projection), _endpoint: endpoint };
        stream.client.wait_started().await.map_err(failed)?;
        Ok(stream)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Received> {
        self.receive().await.map_err(|error| match error.kind {
            ErrorKind::Refused => Error { obstacle: Some(Obstacle::Log), ..error },
            _ => error,
        })
    }

    async fn receive(&mut self) -> Result<Received> {
        loop {
            let message = self.client.recv().await?.ok_or_else(|| Error::passing("the source ended replication"))?;
            if let Some(received) = self.decoder.decode(message)? {
                return Ok(received);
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
            PgWireError::MessageTooLarge { .. } => Self::refused(error.to_string(), "Make the row smaller"),
            PgWireError::Auth(_) => Self::refused(format!("replication failed: {error}"), LOGIN_FIX),
            _ => Self::passing(format!("replication failed: {error}")),
        }
    }
}
