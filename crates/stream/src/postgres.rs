//! Connects to a source or a sink.

use std::path::Path;

use metasrv_catalog::job::{Connection, ExternalName};
use metasrv_pg::{Profile, Target};
use metasrv_types::quote_identifier;

use crate::error::{Error, Result};

pub type Session = metasrv_pg::Session<Error>;

pub(crate) fn target(connection: &Connection, secrets: Option<&Path>) -> Result<Target> {
    Ok(Target::from_secrets(&connection.url, connection.password_secret.as_deref(), secrets)?)
}

pub(crate) async fn connect(connection: &Connection, secrets: Option<&Path>, profile: &Profile) -> Result<Session> {
    let target = target(connection, secrets)?;
    target.connect(profile).await.map_err(|error| {
        let error = Error::from(error);
        Error { cause: format!("cannot connect to {}: {}", target.address(), error.cause), ..error }
    })
}

/// `schema.table`, fit for SQL and for messages.
pub fn quoted(table: &ExternalName) -> String {
    format!("{}.{}", quote_identifier(&table.schema), quote_identifier(&table.name))
}
