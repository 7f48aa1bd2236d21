//! A server, and how to log in to it.

use std::path::Path;

use tokio_postgres::Config;
use tokio_postgres::config::Host;

use crate::Error;
use crate::limits::{KEEPALIVE_PERIOD, SILENCE_TIMEOUT};
use crate::secrets::{find_secret, read_secret};
use crate::ssl::Ssl;

pub struct Target {
    pub(crate) config: Config,
    pub(crate) ssl: Ssl,
}

impl Target {
    /// For a URL that the operator gives to this process. `PGPASSWORD` and the `PGSSL` variables supply what it lacks.
    pub fn from_environment(url: &str, application: &str) -> Result<Self, Error> {
        let (url, ssl) = Ssl::take_from(url, |variable| std::env::var(variable).ok()).map_err(Error::tls)?;
        let Some(mut config) = parse(&url) else {
            let fix =
                "Write postgres://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any punctuation in the password";
            return Err(Error::refused("the url is not valid", fix));
        };
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        Ok(Self::new(config, ssl, application))
    }

    /// For a URL that a user has stored in the catalog. Its password and TLS files are named within the secrets folder,
    /// so that the user cannot borrow the node's own.
    pub fn from_secrets(url: &str, password_secret: Option<&str>, secrets: Option<&Path>) -> Result<Self, Error> {
        let (url, ssl) = Ssl::take_from(url, |_| None).map_err(|cause| Error::refused(cause, "Correct the url"))?;
        let ssl = ssl.locate(|setting, name| {
            let fix = format!("Put the file in each datanode's --secrets-dir, and write {setting}=NAME");
            find_secret(name, secrets).map_err(|problem| Error::refused(format!("{setting} {name:?} {problem}"), fix))
        })?;
        let Some(mut config) = parse(&url).filter(|it| it.get_user().is_some() && it.get_hosts().len() == 1) else {
            let fix = "Write postgres://USER@HOST:PORT/DATABASE";
            return Err(Error::refused("the url must name a user and one host", fix));
        };
        if let Some(name) = password_secret {
            config.password(read_secret(name, secrets)?);
        }
        Ok(Self::new(config, ssl, "metasrv"))
    }

    fn new(mut config: Config, ssl: Ssl, application: &str) -> Self {
        if config.get_application_name().is_none() {
            config.application_name(application);
        }
        config.keepalives_idle(KEEPALIVE_PERIOD).keepalives_interval(KEEPALIVE_PERIOD);
        config.tcp_user_timeout(SILENCE_TIMEOUT);
        Self { config, ssl }
    }

    /// `HOST:PORT`, for messages.
    pub fn address(&self) -> String {
        let (host, port) = self.host_and_port();
        format!("{host}:{port}")
    }

    pub fn database(&self) -> &str {
        self.config.get_dbname().or(self.config.get_user()).unwrap_or_default()
    }

    /// The host is a name, or the folder of a Unix socket.
    pub(crate) fn host_and_port(&self) -> (String, u16) {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => String::new(),
        };
        (host, self.config.get_ports().first().copied().unwrap_or(5432))
    }
}

/// The parser's errors quote the URL, so they are dropped. A password with an unescaped `@` spills into the host.
fn parse(url: &str) -> Option<Config> {
    let is_sound = |host: &Host| match host {
        Host::Tcp(name) => !name.contains('@'),
        Host::Unix(folder) => !folder.to_string_lossy().contains('@'),
    };
    url.parse::<Config>().ok().filter(|config| config.get_hosts().iter().all(is_sound))
}
