//! Connects to an outside PostgreSQL server, with the password and TLS files from the node's secrets folder.

mod ssl;
mod tunnel;

use std::path::{Component, Path, PathBuf};

use metasrv_catalog::job::{Connection, ExternalName};
use metasrv_net::internal::read_text;
use metasrv_types::quote_identifier;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_postgres::config::Host;
use tokio_postgres::{Client, Config};

pub(crate) use self::ssl::Failed;
pub use self::ssl::{ConnectError, Ssl};
pub(crate) use self::tunnel::Tunnel;
use crate::error::{Error, Result};
use crate::limits::{MAX_SECRET_BYTES, POSTGRES_CONNECT_TIMEOUT, POSTGRES_SILENCE_TIMEOUT};

/// Text forms and query results must not depend on how the server or the role is configured.
pub(crate) const SETTINGS: [(&str, &str); 9] = [
    ("DateStyle", "ISO,MDY"),
    ("TimeZone", "UTC"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("standard_conforming_strings", "on"),
    ("statement_timeout", "0"),
    // Fails a query rather than let a policy hide rows from it.
    ("row_security", "off"),
];

/// A server, and how to log in to it.
pub(crate) struct Target {
    pub config: Config,
    pub ssl: Ssl,
}

pub async fn connect(connection: &Connection, secrets: Option<&Path>) -> Result<Client> {
    connect_with(&config(connection, secrets)?).await
}

/// `schema.table`, fit for SQL and for messages.
pub fn quoted(table: &ExternalName) -> String {
    format!("{}.{}", quote_identifier(&table.schema), quote_identifier(&table.name))
}

/// Closes a connection when it is dropped. Dropping the client does not, as long as a query is unanswered.
pub(crate) struct Closing(Option<AbortHandle>);

impl Closing {
    /// Leaves it to the client, which says goodbye first.
    pub(crate) fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

pub(crate) async fn connect_with(target: &Target) -> Result<Client> {
    let (client, closing) = connect_closing(target).await?;
    closing.disarm();
    Ok(client)
}

pub(crate) async fn connect_closing(Target { config, ssl }: &Target) -> Result<(Client, Closing)> {
    let connect = async {
        let (client, driver) = ssl.connect(config).await?;
        let closing = Closing(Some(driver));
        client.batch_execute(&SETTINGS.map(|(name, value)| format!("SET {name} = '{value}';")).concat()).await?;
        Ok((client, closing))
    };
    let connected = timeout(POSTGRES_CONNECT_TIMEOUT, connect).await;
    connected.unwrap_or_else(|_| Err(Error::passing("PostgreSQL does not answer"))).map_err(|error| {
        let (host, port) = address(config);
        Error { cause: format!("cannot connect to {host}:{port}: {}", error.cause), ..error }
    })
}

pub(crate) fn config(connection: &Connection, secrets: Option<&Path>) -> Result<Target> {
    let taken = Ssl::take_from(&connection.url, |_| None);
    let (url, ssl) = taken.map_err(|cause| Error::refused(cause, "Correct the url"))?;
    // Whoever writes the url must not be able to borrow other files of the node, such as its own key.
    let ssl = ssl.locate(|setting, name| {
        let fix = format!("Put the file in each datanode's --secrets-dir, and write {setting}=NAME");
        find_secret(name, secrets).map_err(|problem| Error::refused(format!("{setting} {name:?} {problem}"), fix))
    })?;
    // The parser's errors quote the URL, and a password with an unescaped `@` spills into the host.
    let is_sound = |config: &Config| {
        config.get_user().is_some() && config.get_hosts().len() == 1 && !address(config).0.contains('@')
    };
    let Some(mut config) = url.parse().ok().filter(is_sound) else {
        let fix = "Write postgres://USER@HOST:PORT/DATABASE";
        return Err(Error::refused("the url must name a user and one host", fix));
    };
    if let Some(name) = &connection.password_secret {
        config.password(read_secret(name, secrets)?);
    }
    if config.get_application_name().is_none() {
        config.application_name("metasrv");
    }
    config.keepalives_idle(POSTGRES_SILENCE_TIMEOUT / 3).keepalives_interval(POSTGRES_SILENCE_TIMEOUT / 3);
    config.tcp_user_timeout(POSTGRES_SILENCE_TIMEOUT);
    Ok(Target { config, ssl })
}

/// A host name or the folder of a Unix socket, and the port.
pub(crate) fn address(config: &Config) -> (String, u16) {
    let host = match config.get_hosts().first() {
        Some(Host::Tcp(name)) => name.clone(),
        Some(Host::Unix(folder)) => folder.display().to_string(),
        None => String::new(),
    };
    (host, config.get_ports().first().copied().unwrap_or(5432))
}

/// Read on every connection, so that a password can be changed while jobs run.
fn read_secret(name: &str, folder: Option<&Path>) -> Result<String> {
    let refuse = |problem: &str| {
        let fix = "Put the password in a file of that name in each datanode's --secrets-dir";
        Error::refused(format!("secret {name:?} {problem}"), fix)
    };
    let path = find_secret(name, folder).map_err(|problem| refuse(&problem))?;
    let text = std::fs::File::open(path).and_then(|file| read_text(file, MAX_SECRET_BYTES));
    Ok(text.map_err(|error| refuse(&format!("cannot be read: {error}")))?.trim_matches(['\r', '\n']).to_owned())
}

/// The file of this name in the secrets folder, or else the rest of a sentence that says why there is none.
fn find_secret(name: &str, folder: Option<&Path>) -> Result<PathBuf, String> {
    const OUTSIDE: &str = "is outside the secrets folder";
    let unreadable = |error: std::io::Error| format!("cannot be read: {error}");
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(OUTSIDE.into());
    }
    let folder = folder.ok_or("cannot be read: the datanode has no --secrets-dir")?;
    let folder = folder.canonicalize().map_err(unreadable)?;
    // Links are followed, as Kubernetes mounts secrets that way, but only within the folder.
    let path = folder.join(name).canonicalize().map_err(unreadable)?;
    if !path.starts_with(&folder) {
        return Err(OUTSIDE.into());
    }
    if path.is_file() { Ok(path) } else { Err("is not a file".into()) }
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Postgres(error) => error.into(),
            ConnectError::Tls(cause) => {
                Self::refused(cause, "Check sslmode, sslrootcert, sslcert and sslkey in the url")
            }
        }
    }
}
