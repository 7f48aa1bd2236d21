//! `etcd://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/PREFIX][?cacert=FILE[&cert=FILE&key=FILE]]`.
//! No error repeats the URL, which may hold a password.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use metasrv_net::Tls;
use metasrv_net::internal::{ClientFiles, File, Identity};

use crate::limits::etcd::KEY_PREFIX_BYTES;

const DEFAULT_PORT: u16 = 2379;
const DEFAULT_PREFIX: &str = "metasrv";

pub(crate) struct Url {
    pub login: Option<(String, String)>,
    pub endpoints: Vec<String>,
    /// Begins and ends with a slash.
    pub root: String,
    pub tls: Option<Tls>,
}

impl Url {
    /// Parses what follows `etcd:`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.strip_prefix("//").ok_or("write etcd://HOST:PORT[,HOST:PORT...][/PREFIX]")?;
        let (login, text) = match text.rsplit_once('@') {
            Some((login, rest)) => (Some(parse_login(login)?), rest),
            None => (None, text),
        };
        if text.contains('#') {
            return Err("it has a #. Write it as %23".into());
        }
        let (text, options) = text.split_once('?').unwrap_or((text, ""));
        let (hosts, prefix) = text.split_once('/').unwrap_or((text, ""));
        let endpoints = hosts.split(',').enumerate().map(|(index, host)| {
            parse_endpoint(host.trim()).ok_or(format!("its address number {} is not HOST:PORT", index + 1))
        });
        let prefix = decode(prefix.trim_matches('/'))?;
        if prefix.len() > KEY_PREFIX_BYTES {
            return Err(format!("its prefix is longer than {KEY_PREFIX_BYTES} bytes. Shorten it"));
        }
        let root = format!("/{}/", if prefix.is_empty() { DEFAULT_PREFIX } else { &prefix });
        Ok(Self { login, endpoints: endpoints.collect::<Result<_, _>>()?, root, tls: parse_tls(options)? })
    }

    pub fn exposes_password(&self) -> bool {
        let is_local = |endpoint: &String| match endpoint.parse::<SocketAddr>() {
            Ok(address) => address.ip().to_canonical().is_loopback(),
            Err(_) => endpoint.to_ascii_lowercase().starts_with("localhost:"),
        };
        self.login.is_some() && self.tls.is_none() && !self.endpoints.iter().all(is_local)
    }
}

/// Leaves out the login.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd://{}{}", self.endpoints.join(","), self.root.trim_end_matches('/'))
    }
}

fn parse_login(text: &str) -> Result<(String, String), String> {
    if text.contains('/') {
        return Err("it has a / before an @. In a password write / as %2F, and in a prefix write @ as %40".into());
    }
    let (user, password) = text.split_once(':').ok_or("it has a user but no password. Write USER:PASSWORD@")?;
    Ok((decode(user)?, decode(password)?))
}

/// The options have the names of etcdctl's flags.
fn parse_tls(options: &str) -> Result<Option<Tls>, String> {
    const NAMES: [&str; 3] = ["cacert", "cert", "key"];
    let mut files = [None, None, None];
    for option in options.split('&').filter(|option| !option.is_empty()) {
        let (name, path) = option.split_once('=').unwrap_or_default();
        let index = NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
        let index = index.ok_or("its only options are cacert=FILE, cert=FILE and key=FILE")?;
        files[index] = Some(File::new(NAMES[index], decode(path)?));
    }
    let (ca, identity) = match files {
        [None, None, None] => return Ok(None),
        [Some(ca), None, None] => (ca, None),
        [Some(ca), Some(cert), Some(key)] => (ca, Some(Identity { cert, key })),
        _ => return Err("for TLS write ?cacert=FILE, or ?cacert=FILE&cert=FILE&key=FILE".into()),
    };
    let identity_settings = "cert=FILE and key=FILE in the URL";
    let files = ClientFiles { ca: Some(ca), identity, checks_name: true, identity_settings };
    files.for_grpc().map(Some).map_err(|error| error.to_string())
}

fn parse_endpoint(text: &str) -> Option<String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok().filter(|port| *port > 0)?),
        _ => (text, DEFAULT_PORT),
    };
    let is_valid = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
    };
    is_valid.then(|| format!("{host}:{port}"))
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
    decoded.map(String::from).map_err(|_| "its % escapes do not spell UTF-8 text. Write a plain % as %25".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_parts_are_read_and_the_login_is_not_shown() {
        let url = Url::parse("//me:p@s%2Fs:@a:1, b,[::1],[::1]:4/x/y/").unwrap();
        assert_eq!(url.login, Some(("me".into(), "p@s/s:".into())));
        assert_eq!(url.to_string(), "etcd://a:1,b:2379,[::1]:2379,[::1]:4/x/y");
        assert_eq!(Url::parse("//a:1/").unwrap().root, "/metasrv/");
    }

    #[test]
    fn a_password_is_exposed_by_any_member_off_loopback() {
        let exposes = |text| Url::parse(text).unwrap().exposes_password();
        assert!(exposes("//me:p@127.0.0.1,192.0.2.1") && exposes("//me:p@localhost.example"));
        assert!(!exposes("//me:p@127.0.0.2,[::1],localhost") && !exposes("//192.0.2.1"));
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        let long = format!("//me:secret@a/{}", "x".repeat(KEY_PREFIX_BYTES + 1));
        for text in ["secret", "//", "//me:secret", "//secret@a", "//me:secret/@a", "//a,,b", "//a?secret", &long] {
            let reason = Url::parse(text).err().unwrap_or_else(|| panic!("{text} was accepted"));
            assert!(!reason.contains("secret"), "{reason}");
        }
    }
}
