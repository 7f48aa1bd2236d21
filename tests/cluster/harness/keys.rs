//! The certificates and tokens of a cluster that has mutual TLS and roles on.

use metasrv_client::{Connector, TlsOptions, Token};
use metasrv_testing::{Authority, Issued};
use tempfile::TempDir;

const HOLDERS: [(&str, &str); 6] = [
    ("ann", "admin"),
    ("meta", "admin"),
    ("will", "read-write"),
    ("rita", "read-only"),
    ("prom", "metrics"),
    ("nodes", "node"),
];

/// Each of `HOLDERS` has a token. The servers present `meta`'s, and the datanodes `nodes`'s.
pub struct Keys {
    pub authority: Authority,
    /// What every process shows.
    pub identity: Issued,
    folder: TempDir,
}

impl Keys {
    /// What every token starts with.
    pub const SECRET: &str = "hunter2-hunter2-";

    pub fn generate() -> Self {
        let authority = Authority::new("cluster");
        let keys = Self { identity: authority.issue("member"), authority, folder: tempfile::tempdir().unwrap() };
        keys.write("auth", &HOLDERS.map(|(name, role)| format!("{name} {role} {}\n", Self::token(name))).concat());
        for (name, _) in HOLDERS {
            keys.write(name, &format!("{}\n", Self::token(name)));
        }
        keys
    }

    pub fn token(name: &str) -> String {
        format!("{}{name}", Self::SECRET)
    }

    /// The path of `auth`, or of a holder's token.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.path("next"), text).unwrap();
        std::fs::rename(self.path("next"), self.path(name)).unwrap();
        self.path(name)
    }

    pub fn tls_flags(&self) -> Vec<String> {
        let Issued { cert, key } = &self.identity;
        ["--tls-ca", &self.authority.ca, "--tls-cert", cert, "--tls-key", key].map(Into::into).into()
    }

    pub fn client_flags(&self, holder: &str) -> Vec<String> {
        [self.tls_flags(), vec!["--token-file".into(), self.path(holder)]].concat()
    }

    pub fn service_flags(&self, holder: &str) -> Vec<String> {
        let guard = ["--auth-file", &self.path("auth"), "--tls-client-ca", &self.authority.ca].map(Into::into);
        [self.client_flags(holder), guard.into()].concat()
    }

    /// For the Rust client.
    pub fn connector(&self, holder: Option<&str>) -> Connector {
        let tls = TlsOptions::new(&self.authority.ca).identity(&self.identity.cert, &self.identity.key);
        let token = holder.map(|name| Token::new(&Self::token(name)).unwrap());
        Connector::default().with_tls(tls.load().unwrap()).with_token(token)
    }
}
