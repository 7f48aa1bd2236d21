//! Connects to a source or a sink, and reads what its catalog says of types.

use std::path::Path;

use metasrv_catalog::job::{Connection, ExternalName};
use metasrv_pg::{Profile, Target};
use metasrv_types::{DataType, TypeName, quote_identifier};
use tokio_postgres::GenericClient;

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

/// Reads what `format_type` prints for a built-in type, such as `timestamp(3) with time zone[]`.
pub(crate) fn builtin(formatted: &str) -> Option<DataType> {
    let element = formatted.trim_end_matches("[]");
    let (head, rest) = element.split_once('(').unwrap_or((element, ")"));
    let (modifiers, tail) = rest.split_once(')')?;
    let name = TypeName {
        modifiers: modifiers.split_terminator(',').map(|number| number.parse().ok()).collect::<Option<_>>()?,
        array_dimensions: (element != formatted).into(),
        ..TypeName::new(format!("{head}{tail}"))
    };
    name.builtin().ok()?
}

/// PostgreSQL stores `money` as a whole number, and the currency says where its decimal point is. metasrv reads and
/// writes that number as cents, which is right only if the applications' own `lc_monetary` has cents too.
pub(crate) async fn counts_cents(client: &(impl GenericClient + Sync)) -> Result<bool> {
    const QUERY: &str = "
        SELECT pg_catalog.set_config(name, 'C', true) IS NOT NULL AND digits = 2
          FROM (SELECT name, scale((pg_catalog.set_config(name, reset_val, true) IS NOT NULL)::int::money::numeric)
                  FROM pg_settings WHERE name = 'lc_monetary' OFFSET 0) own (name, digits)";
    Ok(client.query_one(QUERY, &[]).await?.try_get(0)?)
}
