//! TLS to PostgreSQL, with the meanings that libpq gives to `sslmode`, `sslrootcert`, `sslcert` and `sslkey`.

use std::error::Error as _;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use metasrv_net::internal::{ClientFiles, File, Identity};
use percent_encoding::percent_decode_str;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::ClientConfig;

use crate::Error;

const SETTINGS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];
/// The `sslrootcert` that stands for the operating system's authorities.
const SYSTEM: &str = "system";
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
pub(crate) const NO_TLS: &str = "the server does not offer TLS, which sslmode demands";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The TLS settings of a URL. The files are read for each connection.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ssl {
    mode: Mode,
    roots: Option<String>,
    identity: Option<(String, String)>,
}

/// How far an attempt got, which decides whether to try the other way, and whose error to report.
pub enum Failed<E> {
    /// TLS could not be agreed on.
    Handshake(E),
    /// The server refused the login, perhaps for how it came.
    Login(E),
    Other(E),
}

/// Carries a client's messages for as long as it is polled.
type Driver = Pin<Box<dyn Future<Output = Result<(), tokio_postgres::Error>> + Send>>;

/// The files of one attempt over TLS, and what was read from them.
pub(crate) struct Handshake {
    pub files: ClientFiles,
    pub config: ClientConfig,
}

impl Ssl {
    /// Returns the URL without these settings, which tokio-postgres does not know. `variable` looks up the ones that it
    /// lacks, by names such as `PGSSLMODE`.
    pub fn take_from(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<(String, Self), String> {
        let mut values = SETTINGS.map(|setting| variable(&format!("PG{}", setting.to_uppercase())));
        // A password may hold a `?`.
        let host = url.find('@').unwrap_or(0);
        let (base, query) = url.split_at(url[host..].find('?').map_or(url.len(), |offset| host + offset));
        let mut others = Vec::new();
        for parameter in query.trim_start_matches('?').split('&').filter(|parameter| !parameter.is_empty()) {
            let (key, value) = parameter.split_once('=').unwrap_or_default();
            match SETTINGS.iter().position(|setting| setting.eq_ignore_ascii_case(key)) {
                Some(index) => {
                    let value = percent_decode_str(value).decode_utf8();
                    values[index] =
                        Some(value.map_err(|_| format!("the escapes in {key} do not form UTF-8"))?.into_owned());
                }
                None => others.push(parameter),
            }
        }
        let [mode, roots, cert, key] = values.map(|value| value.filter(|value| !value.is_empty()));
        let is_system = roots.as_deref() == Some(SYSTEM);
        let mode = match mode.map(|mode| mode.to_ascii_lowercase()).as_deref() {
            None if is_system => Mode::VerifyFull,
            Some("disable") => Mode::Disable,
            Some("allow") => Mode::Allow,
            Some("prefer") | None => Mode::Prefer,
            Some("require") => Mode::Require,
            Some("verify-ca") => Mode::VerifyCa,
            Some("verify-full") => Mode::VerifyFull,
            Some(_) => return Err("sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()),
        };
        if is_system && mode != Mode::VerifyFull {
            return Err("sslrootcert=system needs sslmode=verify-full".into());
        } else if mode >= Mode::VerifyCa && roots.is_none() {
            return Err("this sslmode needs sslrootcert=FILE, or sslrootcert=system".into());
        } else if cert.is_some() != key.is_some() {
            return Err("sslcert and sslkey must be given together".into());
        }
        let url = if others.is_empty() { base.to_owned() } else { format!("{base}?{}", others.join("&")) };
        Ok((url, Self { mode, roots, identity: cert.zip(key) }))
    }

    /// Replaces each file's name with the path that `find` gives for its setting and that name.
    pub fn locate<E>(self, find: impl Fn(&str, &str) -> Result<PathBuf, E>) -> Result<Self, E> {
        let find = |setting: &str, name: String| find(setting, &name).map(|path| path.display().to_string());
        let roots = self.roots.map(|name| if name == SYSTEM { Ok(name) } else { find("sslrootcert", name) });
        let identity = match self.identity {
            Some((cert, key)) => Some((find("sslcert", cert)?, find("sslkey", key)?)),
            None => None,
        };
        Ok(Self { mode: self.mode, roots: roots.transpose()?, identity })
    }

    pub async fn connect(&self, config: &Config) -> Result<(Client, Driver), Error> {
        self.attempt(config, |tls| connect_once(config.clone(), tls)).await
    }

    /// Calls `connect` with TLS or without, and under `allow` and `prefer` also the other way if that may help.
    pub async fn attempt<T, E: From<Error>, F>(
        &self,
        config: &Config,
        connect: impl Fn(Option<Handshake>) -> F,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, Failed<E>>>,
    {
        let hosts = config.get_hosts();
        let is_local = !hosts.is_empty() && hosts.iter().all(|host| matches!(host, Host::Unix(_)));
        let ways: &[bool] = match self.mode {
            _ if is_local => &[false],
            Mode::Disable => &[false],
            Mode::Allow => &[false, true],
            Mode::Prefer => &[true, false],
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => &[true],
        };
        let mut failure = None;
        for &with_tls in ways {
            let tls = with_tls.then(|| self.handshake()).transpose()?;
            failure = match (connect(tls).await, failure) {
                (Ok(connected), _) => return Ok(connected),
                (Err(Failed::Other(error)), _) => return Err(error),
                // A server that wants TLS refuses the plain attempt for that alone, which hides a wrong password.
                (Err(Failed::Login(_)), Some(earlier @ Failed::Login(_))) if !with_tls => Some(earlier),
                (Err(Failed::Handshake(_)), Some(earlier)) => Some(earlier),
                (Err(failed), _) => Some(failed),
            };
        }
        let (Failed::Handshake(error) | Failed::Login(error) | Failed::Other(error)) =
            failure.expect("every mode has a way");
        Err(error)
    }

    fn handshake(&self) -> Result<Handshake, Error> {
        let ca = self.roots.as_deref().map(|name| match name {
            SYSTEM => File::new("sslrootcert=system", system_bundle()),
            path => File::new("sslrootcert", path),
        });
        let identity = self.identity.as_ref();
        let identity =
            identity.map(|(cert, key)| Identity { cert: File::new("sslcert", cert), key: File::new("sslkey", key) });
        let checks_name = self.mode == Mode::VerifyFull;
        let files = ClientFiles { ca, identity, checks_name, identity_settings: "sslcert and sslkey" };
        let config = files.config(b"postgresql").map_err(Error::tls)?;
        Ok(Handshake { files, config })
    }
}

fn system_bundle() -> PathBuf {
    let usual = || SYSTEM_BUNDLES.into_iter().find(|path| Path::new(path).exists()).unwrap_or(SYSTEM_BUNDLES[0]).into();
    std::env::var_os("SSL_CERT_FILE").map_or_else(usual, PathBuf::from)
}

async fn connect_once(mut config: Config, tls: Option<Handshake>) -> Result<(Client, Driver), Failed<Error>> {
    let failed = |error: tokio_postgres::Error| match error.code() {
        Some(state) if state.code().starts_with("28") => Failed::Login(error.into()),
        _ => Failed::Other(error.into()),
    };
    let Some(Handshake { files, config: tls }) = tls else {
        let (client, connection) = config.ssl_mode(SslMode::Disable).connect(NoTls).await.map_err(failed)?;
        return Ok((client, Box::pin(connection)));
    };
    let connected = config.ssl_mode(SslMode::Require).connect(MakeRustlsConnect::new(tls)).await;
    let (client, connection) = connected.map_err(|error| {
        let reason = error.source().and_then(|cause| match cause.downcast_ref::<io::Error>() {
            Some(cause) => files.explain(cause).map(|error| error.to_string()),
            None => cause.to_string().contains("does not support TLS").then(|| NO_TLS.to_owned()),
        });
        reason.map_or_else(|| failed(error), |reason| Failed::Handshake(Error::tls(reason)))
    })?;
    Ok((client, Box::pin(connection)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_are_taken_out_of_the_url_and_win_over_variables() {
        let variable = |name: &str| ["PGSSLMODE", "PGSSLKEY"].contains(&name).then(|| "disable".to_owned());
        let url = "postgres://u:a?b@h/d?sslmode=Verify-CA&port=1&sslrootcert=my%20ca&sslcert=c&user=v";
        let (rest, ssl) = Ssl::take_from(url, variable).unwrap();
        assert_eq!(rest, "postgres://u:a?b@h/d?port=1&user=v");
        let identity = Some(("c".into(), "disable".into()));
        assert_eq!(ssl, Ssl { mode: Mode::VerifyCa, roots: Some("my ca".into()), identity });
        assert_eq!(Ssl::take_from("postgres://h?sslrootcert=system", |_| None).unwrap().1.mode, Mode::VerifyFull);
    }

    #[test]
    fn settings_that_do_not_fit_together_are_refused() {
        for query in ["sslmode=on", "sslmode=verify-full", "sslmode=require&sslrootcert=system", "sslcert=c"] {
            assert!(Ssl::take_from(&format!("postgres://h?{query}"), |_| None).is_err(), "{query}");
        }
    }
}
