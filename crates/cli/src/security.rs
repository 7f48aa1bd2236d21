//! The flags for TLS and tokens, and the rule that nothing is served off loopback without authentication, and no
//! token leaves the machine in clear text.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgMatches, Args};
use metasrv_client::{Connector, TlsOptions, Token};
use metasrv_guard::{Guard, Role, Security};
use metasrv_kv::Store;

use crate::error::{Error, Result};
use crate::output::{note, shell_word};

// What any command shows to others, and whom it trusts.
#[derive(Args)]
#[command(next_help_heading = "TLS and token")]
pub(crate) struct Credentials {
    /// Connect over TLS, trusting the authorities in this PEM file
    #[arg(long, global = true, env = "METASRV_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// This process's certificate; a server or datanode also serves TLS with it
    #[arg(long, global = true, env = "METASRV_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, global = true, env = "METASRV_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The name to expect in the others' certificates [default: the host of each address]
    #[arg(long, global = true, env = "METASRV_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
    /// A file with the token that this process presents
    #[arg(long, global = true, env = "METASRV_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The token itself; prefer the variable, since other users can see a command line
    #[arg(long, global = true, env = "METASRV_TOKEN", hide_env_values = true, allow_hyphen_values = true)]
    token: Option<String>,
    /// On a network that you trust: listen off loopback with no authentication, and send or take tokens without TLS
    #[arg(long, global = true, env = "METASRV_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
}

// Whom a server or a datanode lets in.
#[derive(Args)]
#[command(next_help_heading = "Access")]
pub(crate) struct GuardArgs {
    /// Demand one of the tokens in this file, which has NAME ROLE TOKEN on each line
    #[arg(long, env = "METASRV_AUTH_FILE", value_name = "FILE")]
    auth_file: Option<PathBuf>,
    /// Demand a client certificate that was signed by an authority in this PEM file
    #[arg(long, env = "METASRV_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Names under which --http is reached, beside addresses and localhost; needed only without TLS and tokens
    #[arg(long, env = "METASRV_HTTP_HOST", value_name = "NAMES", value_parser = host_names)]
    http_host: Option<String>,
}

fn host_names(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let names = text.replace(' ', "");
    if names.split(',').all(is_name) {
        Ok(names)
    } else {
        Err("expected host names without ports, separated by commas")
    }
}

impl Credentials {
    /// `--token` and `--token-file` are one setting: a flag wins over a variable, and a variable over the file.
    pub(crate) fn keep_stronger_token(&mut self, matches: &ArgMatches) {
        self.token.take_if(|token| token.is_empty());
        let (token, file) = (matches.value_source("token"), matches.value_source("token_file"));
        if token < file {
            self.token = None;
        } else if token > file && self.token.is_some() {
            self.token_file = None;
        }
    }

    pub(crate) fn connector(&self) -> Result<Connector> {
        let token = match (&self.token, &self.token_file) {
            (Some(_), Some(_)) => return Err(Error::usage("give --token or --token-file, not both")),
            (Some(token), None) => Some(Token::new(token)?),
            (None, file) => file.as_ref().map(Token::from_file).transpose()?,
        };
        let (connector, identity) = (Connector::default().with_token(token).insecure(self.insecure), self.identity()?);
        let Some(ca) = &self.tls_ca else {
            if identity.is_some() || self.tls_server_name.is_some() {
                return Err(Error::usage("TLS needs --tls-ca: the authority that signed the cluster's certificates"));
            }
            return Ok(connector);
        };
        let mut tls = TlsOptions::new(ca);
        if let Some((cert, key)) = identity {
            tls = tls.identity(cert, key);
        }
        if let Some(name) = &self.tls_server_name {
            tls = tls.server_name(name);
        }
        Ok(connector.with_tls(tls.load()?))
    }

    pub(crate) fn check_store(&self, url: &str) -> Result {
        if !self.insecure && Store::exposes_password(url) {
            return Err(Error::usage(
                "--store would send its password to another machine in clear text. Add ?cacert=FILE to it, or on a \
                 network that you trust give --insecure",
            ));
        }
        Ok(())
    }

    /// The flags that a suggested command needs, each after a blank. A token is never among them.
    pub(crate) fn flags(&self) -> String {
        let name = self.tls_server_name.as_ref().map(PathBuf::from);
        let settings = [
            ("tls-ca", &self.tls_ca),
            ("tls-cert", &self.tls_cert),
            ("tls-key", &self.tls_key),
            ("tls-server-name", &name),
            ("token-file", &self.token_file),
        ];
        let insecure = (self.insecure && std::env::var_os("METASRV_INSECURE").is_none()).then(|| " --insecure".into());
        settings.into_iter().filter_map(|(flag, value)| spell(flag, value.as_ref()?)).chain(insecure).collect()
    }

    fn identity(&self) -> Result<Option<(&PathBuf, &PathBuf)>> {
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err(Error::usage("--tls-cert and --tls-key must be given together"));
        }
        Ok(self.tls_cert.as_ref().zip(self.tls_key.as_ref()))
    }
}

/// A flag with its value, unless its variable says the same.
fn spell(flag: &str, value: &std::path::Path) -> Option<String> {
    let implied = std::env::var_os(format!("METASRV_{}", flag.to_uppercase().replace('-', "_")));
    (implied.as_deref() != Some(value.as_os_str()))
        .then(|| format!(" --{flag} {}", shell_word(&value.display().to_string())))
}

impl GuardArgs {
    /// For `server` and `datanode`.
    pub(crate) fn for_member(&self, own: &Credentials, grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Security> {
        let security = self.security(own, grpc, http)?;
        if self.auth_file.is_some() && own.token.is_none() && own.token_file.is_none() {
            return Err(Error::usage(
                "--auth-file needs --token-file, with the token that this process presents to the others: an admin \
                 token for a server, a node token for a datanode",
            ));
        }
        Ok(security)
    }

    /// For the server of `dev`, and for its datanodes. They call each other with tokens that never leave the process.
    pub(crate) fn for_dev(
        &self,
        own: &Credentials,
        grpc: SocketAddr,
        http: Option<SocketAddr>,
    ) -> Result<(Security, Security)> {
        let Security { mut guard, connector } = self.security(own, grpc, http)?;
        let mut issue = |name: &str, role| self.auth_file.as_ref().map(|_| guard.issue(name, role));
        let (server, node) = (issue("server", Role::Admin), issue("datanode", Role::Node));
        let with =
            |token: Option<Token>| Security { guard: guard.clone(), connector: connector.clone().with_token(token) };
        Ok((with(server), with(node)))
    }

    /// The flags that a client of this process needs, each after a blank.
    pub(crate) fn client_flags(&self, own: &Credentials) -> String {
        let ca = own.tls_ca.as_ref().and_then(|ca| spell("tls-ca", ca));
        let name = own.tls_server_name.as_ref().and_then(|name| spell("tls-server-name", name.as_ref()));
        let identity = self.tls_client_ca.as_ref().map(|_| " --tls-cert FILE --tls-key FILE".to_owned());
        let token = self.auth_file.as_ref().map(|_| " --token-file FILE".to_owned());
        let insecure = (own.insecure && token.is_some() && own.tls_ca.is_none()).then(|| " --insecure".to_owned());
        [ca, name, identity, token, insecure].into_iter().flatten().collect()
    }

    fn security(&self, own: &Credentials, grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Security> {
        let names: Vec<_> = self.http_host.iter().flat_map(|names| names.split(',')).map(str::to_owned).collect();
        let (connector, mut guard) = (own.connector()?, Guard::default().with_host_names(&names));
        match own.identity()? {
            Some((cert, key)) => guard = guard.with_tls(cert, key, self.tls_client_ca.as_deref())?,
            None if own.tls_ca.is_some() || self.tls_client_ca.is_some() => {
                return Err(Error::usage("to serve TLS, give --tls-ca, --tls-cert and --tls-key together"));
            }
            None => {}
        }
        if let Some(file) = &self.auth_file {
            guard = guard.with_tokens(file)?;
        }
        match self.exposure(own.tls_cert.is_some(), grpc, http) {
            Some((risk, _)) if own.insecure => note(format_args!("warning: {risk}")),
            Some((risk, remedy)) => {
                return Err(Error::usage(format!("{risk}. Give {remedy}, or on a network that you trust --insecure")));
            }
            None => {}
        }
        Ok(Security { guard, connector })
    }

    /// What other machines could do to these listeners, and the flags that would prevent it.
    fn exposure(&self, has_tls: bool, grpc: SocketAddr, http: Option<SocketAddr>) -> Option<(String, &'static str)> {
        let mut listeners = [("--listen", grpc)].into_iter().chain(http.map(|http| ("--http", http)));
        let (flag, address) = listeners.find(|(_, address)| !address.ip().to_canonical().is_loopback())?;
        let (risk, remedy) = match (self.auth_file.is_some() || self.tls_client_ca.is_some(), has_tls) {
            (true, true) => return None,
            (true, false) => ("without TLS, so tokens travel in clear text", "--tls-ca, --tls-cert and --tls-key"),
            (false, _) => ("with no authentication", "TLS with --auth-file or --tls-client-ca"),
        };
        Some((format!("{flag} {address} is open to other machines {risk}"), remedy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_off_loopback_needs_authentication_and_tls() {
        let args = |auth: bool, mutual: bool| GuardArgs {
            auth_file: auth.then(PathBuf::new),
            tls_client_ca: mutual.then(PathBuf::new),
            http_host: None,
        };
        let (open, home) = (args(false, false), "127.0.0.1:1".parse().unwrap());
        for address in ["127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert_eq!(open.exposure(false, address.parse().unwrap(), Some(home)), None);
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"] {
            let address = address.parse().unwrap();
            assert!(open.exposure(true, home, Some(address)).unwrap().0.starts_with("--http"));
            let risk = |args: GuardArgs, has_tls| args.exposure(has_tls, address, None).map(|(risk, _)| risk);
            assert!(risk(args(false, false), true).unwrap().contains("no authentication"));
            assert!(risk(args(true, false), false).unwrap().contains("in clear text"));
            assert_eq!(risk(args(true, false), true), None);
            assert_eq!(risk(args(false, true), true), None);
        }
    }
}
