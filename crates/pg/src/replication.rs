//! The way in for a replication client, which opens its own socket and speaks its own protocol.

use tokio::time::timeout;

use crate::limits::CONNECT_TIMEOUT;
use crate::tunnel::Tunnel;
use crate::{Error, Failed, Target, Version, settings};

/// What such a client connects with, in plain text. It must outlive the connection, whose TLS it may be carrying.
pub struct Endpoint {
    /// A name, or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    pub application_name: String,
    /// The URL's own, and then the pinned settings.
    pub options: String,
    _tunnel: Option<Tunnel>,
}

impl Target {
    /// Has `start` connect to a server of this version, with TLS or without as `sslmode` says, and perhaps both ways.
    pub async fn replicate<T, E: From<Error>, F>(&self, version: Version, start: impl Fn(Endpoint) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, Failed<E>>>,
    {
        let password = str::from_utf8(self.config.get_password().unwrap_or_default())
            .map_err(|_| Error::refused("the password is not UTF-8", "Change it in PostgreSQL"))?;
        // SCRAM normalizes a password and the other methods do not. The client takes it before it knows the method.
        if let Some(normalized) = stringprep::saslprep(password).ok().filter(|normalized| normalized != password)
            && let Ok(started) = self.replicate_with(&normalized, version, &start).await
        {
            return Ok(started);
        }
        self.replicate_with(password, version, &start).await
    }

    async fn replicate_with<T, E: From<Error>, F>(
        &self,
        password: &str,
        version: Version,
        start: &impl Fn(Endpoint) -> F,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, Failed<E>>>,
    {
        let config = &self.config;
        let starting = self.ssl.attempt(config, |tls| async move {
            let tunnel = match tls {
                Some(tls) => Some(Tunnel::open(self.host_and_port(), tls).await?),
                None => None,
            };
            let (host, port) = tunnel.as_ref().map_or_else(|| self.host_and_port(), Tunnel::address);
            let endpoint = Endpoint {
                host,
                port,
                user: config.get_user().unwrap_or_default().to_owned(),
                password: password.to_owned(),
                database: self.database().to_owned(),
                application_name: config.get_application_name().unwrap_or_default().to_owned(),
                options: config.get_options().unwrap_or_default().to_owned() + &settings::options(version),
                _tunnel: tunnel,
            };
            start(endpoint).await
        });
        let started = timeout(CONNECT_TIMEOUT, starting).await;
        started.map_err(|_| Error::unavailable("PostgreSQL does not start to replicate"))?
    }
}
